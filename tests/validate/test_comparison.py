"""With the analysis switched off, the comparison with the user's model must catch each fault."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import shrink
from shrink.internals import tf_api
from shrink.ir import assemble
from shrink.read import frontend
from shrink.runtime import snapshot
from shrink.runtime.analysis import objective
from shrink.runtime.scheduling import executor, step
from shrink.validate.compare import compare
from tests import pitfalls
from tests.differential import custom
from tests.pipeline.test_their_model import duel
from tests.pitfalls import batch_for, shrunk


def test_a_random_state_that_moves_on_otherwise_is_no_difference():
    class Drawing(layers.Dropout):
        draws = False

        def call(self, x):
            return x + 0 * keras.random.uniform((), seed=self.seed_generator) if self.draws else x

    dense, drawing = layers.Dense(2), Drawing(0.5)
    drawing.draws = True
    models = [
        keras.Sequential([keras.Input((3,)), dense, last]) for last in (Drawing(0.5), drawing)
    ]
    for model in models:
        model.compile("sgd", "mse")
    found = compare(*models, (np.ones((4, 3), "f"), np.ones((4, 2), "f")), room=1e9)
    assert found.difference is None and not found.unchecked


def loss_outside_the_snapshot(patch):
    honest = step.Step._loss

    def blind(self, *arguments):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(self._snapshot, "scope", lambda _: keras.StatelessScope())
            return honest(self, *arguments)

    patch.setattr(step.Step, "_loss", blind)


def forward_pass_only(patch):
    patch.setattr(tf_api, "has_custom_gradient", lambda op: False)


def writes_carry_gradients(patch):
    patch.setattr(snapshot.Scope, "add_update", keras.StatelessScope.add_update)


def every_metric_adds_up(patch):
    patch.setattr(objective, "_why_not_additive", lambda *_: "")


def positions_count_as_rows(patch):
    patch.setattr(step.Step, "_averaging_positions", lambda *_: contextlib.nullcontext())


def every_row_has_its_slices(patch):
    patch.setattr(
        objective, "_shared_slices", lambda run, *_: (dict.fromkeys(run.slices, False), "")
    )


def default_loss_scale(patch):
    honest = frontend._optimizer
    patch.setattr(frontend, "_optimizer", lambda *given: (honest(*given)[0], None, True))


def stock_predict_step(patch):
    honest = assemble.with_plan

    def forgetful(model, plan):
        result = honest(model, plan)
        result.predict_step = lambda data: result(data[0])
        return result

    patch.setattr(assemble, "with_plan", forgetful)


@pytest.mark.parametrize(
    ("make", "fault", "name", "share", "finding"),
    [
        (pitfalls.loss_reads_a_weight, loss_outside_the_snapshot, "microbatch", 0.5, "gradient"),
        (pitfalls.clipped_gradient, forward_pass_only, "microbatch", 0.5, "gradient"),
        (pitfalls.spectral_norm, writes_carry_gradients, "recompute", 0.75, "gradient"),
        (pitfalls.metric_over_rows, every_metric_adds_up, "microbatch", 0.5, "logged"),
        (pitfalls.wide_softmax, positions_count_as_rows, "chunk", 0.4, "metric 'accuracy'"),
        (pitfalls.position_table, every_row_has_its_slices, "microbatch", 0.5, "sparse gradient"),
        (pitfalls.own_loss_scale, default_loss_scale, "microbatch", 0.5, "initial_scale"),
        (pitfalls.subclassed, stock_predict_step, "microbatch", 0.5, "prediction"),
    ],
)
def test_validation_alone_catches_a_silent_fault(make, fault, name, share, finding, monkeypatch):
    fault(monkeypatch)
    with pytest.raises(shrink.ValidationError, match=finding):
        shrunk(make(), share, passes=name)


@pytest.fixture
def doubled_in_recompute(monkeypatch):
    honest, doubled = executor.recompute, custom.with_gradient(lambda g: 2 * g)
    monkeypatch.setattr(
        executor, "recompute", lambda *given, **more: [*map(doubled, honest(*given, **more))]
    )


@pytest.mark.slow
def test_of_two_passes_in_a_plan_the_one_at_fault_is_blamed(doubled_in_recompute):
    model = pitfalls.chain(*[layers.Dense(8, "tanh") for _ in range(20)], layers.Dense(1))
    options = {"batch_size": 2, "input_shape": (4096, 8), "device": "gpu", "reserve": 0}
    options |= {"passes": "microbatch,recompute", "allow": "exact"}
    with pytest.raises(shrink.BudgetError) as caught:
        shrink.rewrite(model, 1, **options)
    with pytest.raises(
        shrink.ValidationError, match=r"microbatch \+ recompute .*: with recompute,"
    ):
        shrink.rewrite(model, caught.value.smallest_bytes, **options)


def test_a_wrong_scale_does_not_hide_behind_a_models_own_adam(doubled_in_recompute):
    with pytest.raises(shrink.ValidationError, match=r"with recompute, .* gradient"):
        shrunk(model := duel(), 0.75, passes="recompute", data=batch_for(model))


def around(first, function, last):
    return pitfalls.chain(first, custom.Apply(function), last)


def test_a_wrong_small_gradient_does_not_hide_behind_a_large_one():
    first, last = layers.Dense(4, name="faint"), layers.Dense(1)
    original, result = (
        around(first, custom.with_gradient(lambda g, by=by: by * g), last) for by in (1e-6, 1.1e-6)
    )
    assert "faint" in compare(original, result, batch_for(original), room=1e9).difference


def test_float32_rounding_in_the_original_is_not_held_against_the_result():
    first, last = layers.Dense(4), layers.Dense(1)
    original, result = around(first, lambda x: x + 3e5 - 3e5, last), around(first, tf.abs, last)
    result.layers[1].function, batch = tf.identity, batch_for(original)
    assert np.abs(original(batch[0]) - result(batch[0])).max() > 1e-2
    found = compare(original, result, batch, room=1e9)
    assert (found.difference, found.unchecked) == (None, []) and found.error < 1e-9


def test_a_step_that_loss_scaling_would_skip_is_compared_at_a_lower_scale():
    first, last = (layers.Dense(units, dtype="mixed_float16") for units in (4, 1))
    functions = (tf.identity, tf.identity, custom.with_gradient(lambda g: 2 * g))
    original, right, wrong = (around(first, function, last) for function in functions)
    x, y = batch_for(original)
    found = compare(original, right, (x, y + 1e3), room=1e9)
    assert (found.error, found.unchecked) == (0, [])
    assert "gradient" in compare(original, wrong, (x, y + 1e3), room=1e9).difference


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x + ops.sqrt(0 * x), "not finite"),
        (lambda x: x + np.random.default_rng().random(), "anew each time"),
    ],
)
def test_a_step_that_cannot_be_compared_is_no_pass(function, cause):
    model = pitfalls.chain(*pitfalls.hidden(8), custom.Apply(function), layers.Dense(1))
    with pytest.warns(shrink.ShrinkWarning, match=f"not held against your model.*{cause}"):
        small = shrunk(model, 0.8, passes="recompute")
    report = shrink.report(small)
    assert report.to_dict()["validation"]["relative_error"] is None and "WARNING" in str(report)
