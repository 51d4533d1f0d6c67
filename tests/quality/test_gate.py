from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import layers

from shrink.internals import keras_fit
from shrink.ir import edit
from shrink.ir.assemble import assemble
from shrink.pass_api.rewrites import Rewrite
from shrink.passes.float16 import Float16
from shrink.passes.low_rank import LowRank
from shrink.quality import distill
from shrink.quality.gate import hold_out, judge
from shrink.read.data.matching import read_data
from tests.quality.support import applied, noise, workload

LOSS = "sparse_categorical_crossentropy"
CENTRES = noise(24, 64, seed=9)
Y = np.arange(720) % 24
X = CENTRES[Y] + 0.9 * noise(720, 64)


def build(task):
    model = edit.rebuild(task.model, {})
    optimizer = type(task.optimizer).from_config(task.optimizer.get_config())
    model.compile(optimizer, **task.compile_arguments)
    return model


def classifier(**settings):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(96, "relu", name="wide"), layers.BatchNormalization(momentum=0.8)]
    model = keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(24, "softmax")])
    task = workload(model, loss=LOSS, metrics=["accuracy"], batch_size=48, **settings)
    return replace(task, optimizer=keras.optimizers.Adam(0.01))


@pytest.fixture(scope="module")
def trained():
    task = classifier()
    build(task).fit(X[:480], Y[:480], batch_size=48, epochs=5, verbose=0)
    return task


def factored(task, rank):
    rewrite = Rewrite("low-rank", "structural", ("wide",), "", {"ranks": {"wide": rank}})
    return applied(LowRank(), task, rewrite)


def verdict(original, rewritten, train=True, labels=True, limit=0.02):
    def rows(part):
        return read_data((X[part], Y[part]) if labels else X[part], original.model, loss=LOSS)

    data = {"train": rows(slice(480)) if train else None, "held_out": rows(slice(480, None))}
    return judge(original, rewritten, build, max_quality_loss=limit, **data)


def accuracy(task):
    return np.mean(np.argmax(task.model(X[480:]), axis=1) == Y[480:])


def test_a_plan_that_really_hurts_is_refused_even_after_distillation(trained):
    small = factored(trained, 2)
    result = verdict(trained, small)
    assert not result.passed and result.metric == "accuracy"
    assert result.before == pytest.approx(accuracy(trained)) and result.before > 0.95
    assert result.after == pytest.approx(accuracy(small)) and result.relative_loss > 0.2
    assert "flatter" in result.notes[0]


def test_distillation_repairs_a_plan_and_leaves_the_original_as_it_was(trained):
    values = [variable.numpy() for variable in trained.model.variables]
    small = factored(trained, 10)
    assert not verdict(trained, small, train=False, limit=0.05).passed
    result = verdict(trained, small, limit=0.05)
    assert result.passed and "fine-tuned" in result.notes[-1]
    for variable, value in zip(trained.model.variables, values, strict=True):
        np.testing.assert_array_equal(variable, value)
    assert len(trained.model.trainable_weights) == 6
    assert all(layer.trainable for layer in small.model.layers)


class Warmup(keras.optimizers.schedules.LearningRateSchedule):
    """Starts at zero, and has no config."""

    def __call__(self, step):
        return 0.01 * keras.ops.minimum(keras.ops.cast(step, "float32") / 100, 1.0)


@pytest.mark.parametrize("rate", [Warmup(), lambda: 0.01], ids=["schedule", "function"])
def test_distillation_takes_a_learning_rate_that_has_no_config(trained, rate):
    task = replace(trained, optimizer=keras.optimizers.AdamW(rate, beta_1=0.8))
    task.optimizer.exclude_from_weight_decay(var_names=["bias"])
    small, used = factored(task, 12), []

    def recording(workload):
        if workload.optimizer is not task.optimizer:
            used.append(workload.optimizer)
        return assemble(workload)

    before, data = accuracy(small), read_data((X, Y), task.model, loss=LOSS)
    judge(task, small, recording, train=data, held_out=data, max_quality_loss=0.02)
    assert accuracy(small) > before
    rates = [float(keras_fit.learning_rate_setting(used[0])(step)) for step in range(20)]
    assert max(rates) == pytest.approx(0.01) and used[0].beta_1 == 0.8
    dense = task.model.layers[0]
    used[0].build(dense.weights)
    assert [keras_fit.decays(used[0], weight) for weight in dense.weights] == [True, False]
    assert keras_fit.learning_rate_setting(task.optimizer) is rate


def test_distillation_that_makes_things_worse_is_undone(trained, monkeypatch):
    monkeypatch.setattr(distill, "_FEWEST_STEPS", 10)
    monkeypatch.setattr(distill, "_EPOCHS", 1)
    small = replace(factored(trained, 10), optimizer=keras.optimizers.Adam(1e3))
    values = small.model.get_weights()
    assert "did not help" in verdict(trained, small).notes[-1]
    keras.tree.map_structure(np.testing.assert_array_equal, small.model.get_weights(), values)


def test_without_targets_the_original_is_imitated_and_quality_is_not_claimed(trained):
    small = factored(trained, 10)
    plain = verdict(trained, small, train=False, labels=False)
    distilled = verdict(trained, small, labels=False)
    assert distilled.output_drift < plain.output_drift
    assert distilled.metric is None and "not measured" in distilled.notes[0]


def test_without_data_it_reports_how_far_the_outputs_moved(trained):
    nothing = {"train": None, "held_out": None, "max_quality_loss": 0.01}
    slight = judge(trained, applied(Float16(), trained), build, **nothing)
    large = judge(trained, factored(trained, 2), build, **nothing)
    assert 0 < slight.output_drift < 0.01 < large.output_drift
    assert large.passed and large.before is None and "not measured" in large.notes[0]


def test_fresh_models_are_compared_by_brief_training_that_leaves_no_trace():
    fresh = classifier(fresh_weights=True)
    small = factored(fresh, 32)
    values = fresh.model.get_weights(), small.model.get_weights()
    result = verdict(fresh, small)
    assert result.passed and "proves little" in result.notes[0]
    assert all(curve[-1] < curve[0] / 2 for curve in result.curves)
    after = fresh.model.get_weights(), small.model.get_weights()
    keras.tree.map_structure(np.testing.assert_array_equal, after, values)

    small.model.get_layer("wide").bias.assign(np.full(96, -1e3))  # dead units learn nothing
    assert not verdict(fresh, small).passed


def test_held_out_rows_are_a_random_fifth_that_distillation_never_sees(trained):
    numbered = np.arange(100, dtype="float32")[:, None].repeat(64, axis=1)
    train, held = (part.x[0][:, 0] for part in hold_out(read_data(numbered, trained.model)))
    assert len(held) == 20 and sorted([*train, *held]) == list(range(100))
    assert held.min() < 30 and held.max() > 70


def test_a_stateful_model_is_scored_on_any_number_of_rows_and_keeps_its_state():
    recurrent = layers.SimpleRNN(4, stateful=True)
    model = keras.Sequential([keras.Input((3, 2), batch_size=8), recurrent, layers.Dense(1)])
    task = workload(model, data=(noise(11, 3, 2), noise(11, 1)))
    rows = {"train": None, "held_out": task.data, "max_quality_loss": 0.01}
    assert judge(task, applied(Float16(), task), build, **rows).passed
    assert not recurrent.states[0].numpy().any()
