"""The rivals are what they claim to be, and the tables say what was found. Nothing is compiled."""

import json
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

# The benchmarks are scripts, which import each other by their bare names.
with mock.patch.object(sys, "path", [str(Path(__file__).parents[1] / "benchmarks"), *sys.path]):
    import best_shot
    import checkpoints
    import gpu
    import programs
    import replay
    import rivals
    import table
    import xla
    from workloads import Case


def builder(*middle):
    def build():
        keras.utils.set_random_seed(0)
        inputs = keras.Input((3, 4))
        h = layers.Dense(4, activation="tanh")(inputs)
        for make in middle:
            h = make()(h)
        h = h + layers.MultiHeadAttention(1, 4)(h, h)
        model = keras.Model(inputs, layers.Dense(2)(layers.Dense(4, activation="tanh")(h)))
        model.compile(keras.optimizers.SGD(0.5), "mse")
        return Case(model, 4)

    return build


def trained(model, *batches):
    for batch in batches:
        model.train_step(tf.nest.map_structure(tf.constant, batch))
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


@pytest.mark.parametrize("placement", ["sqrt", "fine", "balanced", "blocks"])
def test_recompute_grad_makes_the_plain_update(placement):
    plain, (case, facts) = builder()(), rivals.recompute_grad(builder(), placement)
    with mock.patch.object(tf, "recompute_grad", wraps=tf.recompute_grad) as recompute_grad:
        weights = trained(case.model, case.batch())
    assert recompute_grad.called and not facts
    np.testing.assert_allclose(weights, trained(plain.model, plain.batch()), atol=1e-6)


def test_accumulation_makes_the_plain_update():
    plain, (case, facts) = builder()(), rivals.accumulation(builder(), "2")
    x, y = plain.batch()
    assert facts == {"micro_steps": 2} and case.batch()[0].shape == x[:2].shape
    weights = trained(case.model, (x[:2], y[:2]), (x[2:], y[2:]))
    np.testing.assert_allclose(weights, trained(plain.model, (x, y)), atol=1e-6)


def test_other_arithmetic_is_marked():
    normalised, dropped = builder(layers.BatchNormalization), builder(lambda: layers.Dropout(0.5))
    assert "BatchNormalization" in rivals.accumulation(normalised, "2")[1]["inexact"]
    assert "inexact" not in rivals.accumulation(dropped, "2")[1]
    assert "BatchNormalization" in rivals.recompute_grad(normalised, "sqrt")[1]["inexact"]
    assert "Dropout" in rivals.recompute_grad(dropped, "sqrt")[1]["inexact"]
    assert "inexact" not in rivals.recompute_grad(dropped, "blocks")[1]


def test_checkpoints_go_where_little_is_alive():
    assert checkpoints.cheapest_cuts([9, 1] * 3, [0, 9, 1, 9, 1, 9, 1]) == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("whole", "budget", "rows"), [(24, 7, 4), (184, 64, 62), (24, 1, 1), (1, 1, None)]
)
def test_accumulation_takes_the_largest_micro_batch_that_fits(whole, budget, rows):
    plain = {"batch_size": whole, "peak_bytes": whole + 2}
    found = best_shot.largest_micro_batch(lambda n: {"peak_bytes": n + 2, "n": n}, plain, budget)
    assert found.get("n") == rows
    assert found.get("error") == (None if rows else "does not apply")


def test_the_best_setting_is_the_fastest_that_fits_or_else_the_smallest():
    tries = [{"error": ""}, *({"peak_bytes": peak, "time": 9 - peak} for peak in (2, 3, 5))]
    assert [best_shot.best(tries, budget, "time")["peak_bytes"] for budget in (4, 1)] == [3, 2]


def test_the_peak_leaves_out_constants_and_registers():
    kinds = "parameter 0, maybe-live-out", "preallocated-temp", "constant", "thread-local"
    text = "".join(f"allocation {i}: size {10**i}, {kind}:\n" for i, kind in enumerate(kinds))
    assert xla.assigned_bytes(text) == 11


@pytest.fixture
def lowered(monkeypatch):
    """Stands in for TensorFlow and XLA, and lists the steps that they were asked for."""
    names = []

    def lower(job, program):
        names.append(program.stem)
        if job.rival == "RematScope":
            return {"error": "ValueError", "final": True}
        program.write_text(str(len(names)))
        if job.rival == "accumulation":
            return {"micro_steps": 2, "inexact": "Other statistics"}
        return {"batch_size": 2, "blocks": 0, "estimated_slowdown": 1.25}

    def examine(program, card_bytes):
        small = "shrink" in program.name or "accumulation" in program.name
        seconds = {"modelled_seconds": 0.3 if small else 0.2, "shortest_seconds": 0.1}
        return {"peak_bytes": 3e9 if small else 6e9, **seconds}

    monkeypatch.setattr(programs, "lower", lower)
    monkeypatch.setattr(xla, "examine", examine)
    return names


def printed(capsys, folder, *options):
    with mock.patch.object(sys, "argv", ["gpu.py", "denoiser", f"--programs={folder}", *options]):
        assert gpu.main() == 0
    return capsys.readouterr().out.replace(table.ratio(0)[-1], "x")


def test_a_run_resumes_and_makes_only_what_was_deleted(lowered, tmp_path, capsys):
    first = printed(capsys, tmp_path)
    assert "| 6.00 GB, 200.0 ms | **3.00 GB, 1.50x** | 1.25x | 6.00 GB, 1.00x |" in first
    assert "| **3.00 GB, 2.00x** in 2 steps ¹ | fails |\n\n- ¹ Other statistics." in first
    lowered.clear()
    for path in tmp_path.glob("*.shrink-*"):
        path.unlink()
    assert "not made" in printed(capsys, tmp_path, "--make=rivals")
    assert printed(capsys, tmp_path) == first
    assert lowered == ["denoiser.shrink-4GB"]


def test_real_times_are_shown_only_for_the_step_that_was_replayed(lowered, tmp_path, capsys):
    folder, file = tmp_path / "programs", tmp_path / "card.json"
    printed(capsys, folder)
    steps = replay.choose(folder, ["*.plain", "*.shrink-*", "*.xla-*"], fitting=True)
    real = {
        step["name"]: {"digest": step["digest"], "peak_bytes": 1e9, "update_seconds": seconds}
        for step, seconds in zip(steps, (0.1, 0.17), strict=True)
    }
    file.write_text(json.dumps({"card": "H100", "steps": real}))
    assert "1.50x (real: 1.00 GB, 1.70x)" in printed(capsys, folder, f"--real={file}")
    (folder / "denoiser.shrink-4GB.mlir").unlink()
    assert printed(capsys, folder, f"--real={file}").count("real:") == 1
