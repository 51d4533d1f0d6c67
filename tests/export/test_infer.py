import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import shrink
from shrink.errors import BudgetError, InputError, ValidationError
from shrink.export import session
from shrink.inference import memory
from shrink.inference.attempt import Attempt, AttemptFailure
from shrink.inference.memory import estimate_inference
from shrink.internals import deferred
from tests.helpers import fit_inference

pytestmark = pytest.mark.usefixtures("in_process")


def random(*shape):
    return np.random.default_rng(1).random(shape, "float32")


def names(plan):
    return [change.rewrite.name for change in plan.applied]


@pytest.fixture
def no_overhead(monkeypatch):
    """So that tiny models can be planned for tiny budgets."""
    monkeypatch.setattr(memory, "_SESSION_BYTES", 0)
    monkeypatch.setattr(memory, "_OPERATOR_BYTES", 0)


def wide(stack, *rest):
    return stack((64, 64, 1), layers.Conv2D(64, 3, activation="tanh"), layers.Conv2D(64, 1), *rest)


def test_a_batch_runs_in_micro_batches_within_its_measured_budget(stack, file):
    model = wide(stack, layers.GlobalAveragePooling2D())
    plan = fit_inference(model, file.path, budget=30_000_000, batch_size=40)
    assert names(plan) == ["microbatch"]
    assert plan.tier == "exact"
    assert plan.measured_peak_bytes <= 30e6 < plan.before_peak_bytes
    assert plan.measured_peak_bytes == pytest.approx(plan.after_peak_bytes, rel=0.25)
    assert plan.session_options["enable_cpu_mem_arena"] is False
    assert "no memory" in plan.skipped["float16"]
    file.assert_matches(model, random(plan.applied[0].rewrite.settings["rows"] + 2, 64, 64, 1))


def test_a_plan_that_measures_too_high_is_planned_again(stack, file, monkeypatch):
    measure, rows = session.call, []

    def inflated(function, *args, **kwargs):
        if function != "measure":
            return measure(function, *args, **kwargs)
        rows.append(args[0].read_bytes())
        return session.Measurement(session.CPU, 1.0, 40_000_000 if len(rows) == 1 else 29_000_000)

    monkeypatch.setattr(session, "call", inflated)
    model = wide(stack, layers.GlobalAveragePooling2D())
    plan = fit_inference(model, file.path, budget=30_000_000, batch_size=40)
    assert rows[0] != rows[1] == file.path.read_bytes()
    assert plan.after_peak_bytes < 23e6


def test_a_model_that_fits_is_left_alone(stack, file):
    model = stack((8,), layers.Dense(4))
    plan = fit_inference(model, file.path, budget=10**9, validate=False)
    assert (plan.applied, plan.measured_peak_bytes, plan.model) == ((), None, model)
    assert plan.session_options["enable_cpu_mem_arena"] is True
    assert "Loop" not in file.operators


@pytest.mark.usefixtures("no_overhead")
class TestTinyBudgets:
    def fit(self, model, file, share, shape, batch_size=1, device="cpu", **options):
        plain = estimate_inference(model, batch_size, [shape], device).peak_bytes
        options |= {"batch_size": batch_size, "input_shape": [shape], "device": device}
        budget = int(share * plain)
        plan = fit_inference(model, file.path, budget=budget, reserve=0, validate=False, **options)
        assert plan.after_peak_bytes <= budget
        return plan

    def test_strips_give_the_same_image_at_any_size(self, file):
        image = keras.Input((None, None, 2))
        skip = layers.Conv2D(16, 3, padding="same", activation="relu")(image)
        h = layers.Conv2D(64, 3, padding="same", strides=2)(skip)
        h = layers.Lambda(lambda x: tf.nn.depth_to_space(x, 2))(h)
        h = layers.Conv2DTranspose(16, 3, padding="same")(layers.Concatenate()([skip, h]))
        model = keras.Model(image, layers.Conv2D(1, 3)(h))
        plan = self.fit(model, file, 0.3, (200, 32, 2), allow="exact")
        assert names(plan) == ["tile"]
        assert "Loop" in file.operators
        for height in (200, 314, 4):
            file.assert_matches(model, random(2, height, 10, 2))

    @pytest.mark.parametrize("pooling", [layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D])
    def test_strips_end_in_a_global_pooling(self, stack, file, pooling):
        rest = [layers.MaxPooling1D(3, padding="same"), layers.Conv1D(32, 4, padding="causal")]
        model = stack((1001, 1), layers.Conv1D(64, 5, strides=2), *rest, pooling(), layers.Dense(3))
        plan = self.fit(model, file, 0.2, (1001, 1), batch_size=3, allow="exact")
        assert names(plan) == ["microbatch", "tile"]
        file.assert_matches(model, random(2, 1001, 1))

    def test_strips_leave_group_normalization_whole(self, stack, file):
        norm = layers.GroupNormalization(1)
        model = stack((1001, 2), layers.Conv1D(64, 3), norm, layers.Conv1D(2, 3))
        with pytest.raises(BudgetError):
            self.fit(model, file, 0.3, (1001, 2), allow="exact")

    def test_samples_that_see_each_other_are_not_split(self, stack, file):
        centre = layers.Lambda(lambda x: x - keras.ops.mean(x, axis=0), name="centre")
        model = stack((4,), layers.Dense(500, "relu"), centre, layers.Dense(1))
        with pytest.raises(BudgetError):
            self.fit(model, file, 0.5, (4,), batch_size=256, allow="exact")
        assert "'centre'" in self.fit(model, file, 2, (4,), batch_size=256).skipped["microbatch"]

    def test_weights_give_way_to_int8_before_rank(self, stack, file):
        model = stack((300,), layers.Dense(300))
        plan = self.fit(model, file, 0.4, (300,))
        assert (names(plan), plan.tier) == (["int8"], "approximate")
        assert file.path.with_name("model.onnx.data").exists()
        file.assert_matches(model, random(2, 300), tolerance=0.05)

    def test_low_rank_is_the_last_resort_and_is_gated(self, stack, file):
        model, x = stack((300,), layers.Dense(300)), random(64, 300)
        data = (x, np.asarray(model(x)) + 0.01)
        with pytest.raises(ValidationError, match="low-rank"):
            self.fit(model, file, 0.1, (300,), data=data)
        assert not file.path.exists()
        plan = self.fit(model, file, 0.3, (300,), passes=["low-rank"])
        assert (names(plan), plan.tier) == (["low-rank"], "structural")
        assert "Do not serve" in plan.export.notes[0]
        assert plan.model.count_params() < 0.3 * model.count_params()
        file.assert_matches(plan.model, x)

    def test_precision_is_given_up_before_rank(self, stack, file):
        plan = self.fit(stack((300,), layers.Dense(300)), file, 0.15, (300,))
        assert names(plan) == ["low-rank", "int8"]

    def test_a_plan_that_fails_its_check_gives_way_to_the_next(self, stack, file, monkeypatch):
        run, tried = Attempt.run, []

        def only_int8(attempt, target, room):
            tried.append(target.name)
            return run(attempt, target, room) if target.name == "int8" else AttemptFailure("no.")

        monkeypatch.setattr(Attempt, "run", only_int8)
        plan = self.fit(stack((300,), layers.Dense(300)), file, 2, (300,))
        assert tried == ["float32", "int8"] and names(plan) == ["int8"]

    def test_the_report_says_what_each_pass_saves_and_costs(self, stack):
        model = wide(stack, layers.GlobalAveragePooling2D())
        options = {"mode": "infer", "batch_size": 4, "device": "cpu", "validate": False}
        report = shrink.report(shrink.rewrite(model, "1.5MB", **options)).to_dict()
        microbatch, tile = report["passes"]
        assert microbatch["settings"] == {"rows": 1} and tile["settings"]["stretches"]
        saved = report["before"]["peak_bytes"] - report["after"]["peak_bytes"]
        assert microbatch["saved_bytes"] + tile["saved_bytes"] == pytest.approx(saved, rel=0.05)
        slowdown = microbatch["slowdown"] * tile["slowdown"]
        assert slowdown == pytest.approx(report["after"]["slowdown"], rel=0.01)

    def test_a_gpu_plan_may_use_float16(self, stack, file):
        model = stack((300,), layers.Dense(300))
        plan = self.fit(model, file, 0.6, (300,), device="gpu")
        assert names(plan) == ["float16"]
        file.assert_matches(model, random(2, 300), tolerance=0.01)


def test_the_smallest_budget_is_within_reach_and_no_smaller_one_is(stack, file):
    model, options = wide(stack), {"batch_size": 4, "allow": "exact", "validate": False}
    with pytest.raises(BudgetError, match="smallest budget") as caught:
        fit_inference(model, file.path, budget=10**6, **options)
    with pytest.raises(BudgetError):
        fit_inference(model, file.path, budget=caught.value.smallest_bytes - 10, **options)
    assert not list(file.path.parent.iterdir())
    fit_inference(model, file.path, budget=caught.value.smallest_bytes, **options)
    file.assert_matches(model, random(3, 64, 64, 1))


def test_the_smallest_budget_is_within_reach_where_micro_batches_cost_more(file):
    x = keras.Input((64, 64, 8))
    y = layers.Conv2D(8, 1)(layers.Conv2D(16, 3, padding="same", activation="tanh")(x))
    model, options = keras.Model(x, [y, x, y]), {"batch_size": 4, "validate": False}
    with pytest.raises(BudgetError) as caught:
        fit_inference(model, file.path, budget=1000, allow="exact", **options)
    least = caught.value.smallest_bytes
    plan = fit_inference(model, file.path, budget=least, allow="exact", **options)
    assert names(plan) == ["tile"] and plan.after_peak_bytes <= least


@pytest.mark.parametrize("allow", ["approximate", "structural"])
@pytest.mark.parametrize("kind", ["table", "matrix"])
def test_the_smallest_budget_counts_the_scales_of_thin_int8_weights(kind, allow, file):
    keras.utils.set_random_seed(0)
    if kind == "table":
        first = keras.Input((16,), dtype="int32")
        rest = [layers.Embedding(50_000, 32), layers.GlobalAvgPool1D(), layers.Dense(4)]
    else:
        first, rest = keras.Input((64,)), [layers.Dense(64, "relu"), layers.Dense(10_000)]
    model = keras.Sequential([first, *rest])
    options = {"batch_size": 4, "validate": False, "allow": allow}
    with pytest.raises(BudgetError) as caught:
        fit_inference(model, file.path, budget=1000, **options)
    least = caught.value.smallest_bytes
    plan = fit_inference(model, file.path, budget=least, **options)
    assert plan.tier == allow and plan.after_peak_bytes <= least


def test_a_pass_for_training_is_refused(stack, file):
    with pytest.raises(InputError, match="recompute"):
        fit_inference(stack((8,), layers.Dense(4)), file.path, budget=10**9, passes=["recompute"])


def test_an_estimate_allocates_no_weight_and_names_what_is_alive():
    with deferred.deferred_weights():
        stack = [
            layers.Conv2D(64, 3, name="wide"),
            layers.Flatten(),
            layers.Dense(4096, name="huge"),
        ]
        model = keras.Sequential([keras.Input((54, 54, 3)), *stack])
    estimate = estimate_inference(model, 1000, [(54, 54, 3)], "gpu")
    assert not deferred.has_value(model.layers[-1].kernel)
    assert sum(estimate.parts.values()) == estimate.peak_bytes
    assert estimate.parts["weights"] == 4 * model.count_params()
    assert (estimate.live[0].layer, estimate.live[0].shape) == ("huge", (173_056, 4096))
    assert ("wide", (1000, 52, 52, 64)) in [
        (tensor.layer, tensor.shape) for tensor in estimate.live
    ]
    assert estimate.least_bytes < estimate.parts["weights"] < estimate.least_exact_bytes
    assert estimate.least_exact_bytes < 0.7 * estimate.peak_bytes
