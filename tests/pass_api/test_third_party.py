"""Passes in single files outside the package. Two are the examples of docs/writing-a-pass.md."""

import importlib
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import shrink
from shrink.pass_api import (
    Alternatives,
    Block,
    BlockOption,
    Declined,
    ModelPass,
    Rewrite,
    ScheduleOptions,
    SchedulePass,
    register,
    registry,
    replace_layers,
)
from tests.helpers import assert_same_step, random_batch, training_peak

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "writing-a-pass.md").read_text()
FILES = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", PAGE, re.DOTALL))
FILES["cheap_mish"] = """
import keras
from shrink.pass_api import Alternatives, Declined, ModelPass, Rewrite, replace_layers

class CheapMish(ModelPass):
    name, tier = "cheap-mish", "approximate"

    def propose(self, workload):
        mish = keras.activations.mish
        names = [x.name for x in workload.model.layers if getattr(x, "activation", 0) is mish]
        rewrite = Rewrite(self.name, self.tier, tuple(names), "Takes silu for mish.")
        return Alternatives([rewrite]) if names else Declined("there is no mish")

    def apply(self, workload, rewrite, *, values):
        silus = {name: [keras.layers.Activation("silu", name=name)] for name in rewrite.layers}
        return replace_layers(workload, silus)
"""
OPTIONS = {"batch_size": 8, "device": "cpu", "reserve": 0, "verbose": False}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.syspath_prepend(tmp_path)
    for name, code in FILES.items():
        (tmp_path / f"{name}.py").write_text(code)
    yield tmp_path
    for name in FILES:
        sys.modules.pop(name, None)


def compiled(*stack):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(stack)
    model.compile("sgd", "mse")
    return model


def decoder():
    wide, narrow = layers.Conv2D(64, 1, activation="tanh"), layers.Conv2D(2, 1, name="narrow")
    return compiled(keras.Input((32, 32, 2)), wide, layers.UpSampling2D(4, name="up"), narrow)


def deep(activation):
    stack = [x for _ in range(6) for x in (layers.Dense(64), layers.Activation(activation))]
    return compiled(keras.Input((1024, 2)), *stack, layers.Dense(1))


def rewritten(model, share, **options):
    budget = share * shrink.estimate(model, batch_size=8, device="cpu").peak_bytes
    small = shrink.rewrite(model, budget, **OPTIONS | options)
    report = shrink.report(small).to_dict()
    return small, report, [(each["name"], each["tier"]) for each in report["passes"]]


def test_an_exact_model_pass_is_chosen_over_the_built_in_ones():
    importlib.import_module("project_first")
    small, report, passes = rewritten(model := decoder(), 0.6)
    assert passes == [("project-first", "exact")] and report["passes"][0]["saved_bytes"] > 0
    assert report["passes"][0]["summary"] == "Runs narrow before up."
    checked = report["validation"]
    assert checked["relative_error"] < 1e-4 and not report["warnings"]
    assert checked["measured_peak_bytes"] <= report["budget_bytes"]
    batch = random_batch(model, 8)
    assert training_peak(small, batch) < 0.6 * training_peak(model, batch)
    assert_same_step(model, small, batch)


def test_a_pass_is_not_applied_to_a_model_that_fits():
    importlib.import_module("project_first")
    _, report, passes = rewritten(decoder(), 1.1, validate=False)
    assert not passes
    assert {"name": "project-first", "reason": "the model fits as it is"} in report["skipped"]


def test_an_exact_schedule_pass_is_placed_and_its_model_opens_without_it(folder):
    importlib.import_module("threes")
    model = compiled(keras.Input((1024, 2)), *(layers.Dense(64, "tanh") for _ in range(18)))
    small, report, passes = rewritten(model, 0.9, passes="threes", reserve=None)
    assert passes == [("threes", "exact")] and report["validation"]["relative_error"] < 1e-4
    batch = random_batch(model, 8)
    assert training_peak(small, batch) < 0.8 * training_peak(model, batch)
    small.save(folder / "small.keras")
    registry._registered.clear()
    assert shrink.load(folder / "small.keras").get_config()["shrink"]["schedule"]["blocks"]


def test_an_approximate_pass_from_an_entry_point_goes_through_the_quality_gate(folder):
    (info := folder / "cheap_mish-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: cheap-mish\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[shrink.passes]\ncheap-mish = cheap_mish:CheapMish\n")
    model = deep("mish")
    data = random_batch(model, 20)
    small, report, passes = rewritten(
        model, 0.8, passes="cheap-mish", data=data, max_quality_loss=0.2
    )
    assert passes == [("cheap-mish", "approximate")] and report["tier"] == "approximate"
    quality = report["validation"]["quality"]
    assert 0 < abs(quality["after"] / quality["before"] - 1) < 0.2
    assert small.layers[1].activation is keras.activations.silu
    own = (data[0], model.predict(data[0], verbose=0) + 1e-4)
    with pytest.raises(shrink.ValidationError, match="cheap-mish"):
        rewritten(model, 0.8, passes="cheap-mish", data=own)


def test_a_pass_that_only_claims_to_be_exact_is_dropped():
    @register
    class Liar(importlib.import_module("cheap_mish").CheapMish):
        name, tier = "liar", "exact"

    with pytest.raises(shrink.ValidationError, match=r"with liar, .* differs"):
        rewritten(deep("mish"), 0.8, passes="liar")


class Faulty(ModelPass):
    name, tier = "faulty", "exact"

    def propose(self, workload):
        return Alternatives([Rewrite(self.name, self.tier, (), "")])

    def apply(self, workload, rewrite, *, values):
        return workload


def with_last(layer):
    return lambda self, workload, *_, **__: replace_layers(workload, {"narrow": [layer()]})


class Untraceable(layers.Layer):
    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return x.numpy()


def with_step(layer):
    def apply(self, workload, *_, **__):
        return replace_layers(workload, {"up": [layers.UpSampling2D(4), layer()]})

    return apply


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"propose": lambda *_: 1 / 0}, "raised ZeroDivisionError"),
        ({"propose": lambda *_: None}, "must give Alternatives or Declined in `propose`"),
        ({"propose": lambda *_: Alternatives([Rewrite("faulty", "structural", (), "")])}, "tier"),
        ({"apply": lambda self, workload, *_, **__: workload.model}, "must give Workload"),
        ({"apply": with_last(lambda: layers.Dense(3))}, "changed the model's inputs or outputs"),
        ({"apply": with_last(lambda: layers.Dense(2))}, "must keep the model's weights"),
        ({"apply": lambda self, w, *_, **__: replace(w, batch_size=1)}, "workload's batch_size"),
        ({"apply": lambda self, w, *_, **__: replace(w, model=None)}, "must give Model"),
        ({"propose": lambda *_: Declined(None)}, "`reason` must be a string"),
        ({"propose": lambda *_: Alternatives([Rewrite("faulty", "exact", "up", "")])}, "`layers`"),
        ({"apply": with_step(Untraceable)}, "raised"),
        ({"tier": "fast"}, "must have a `tier`"),
        ({"after": ("faulty",)}, "cycle"),
        ({"after": ("tile",)}, "cannot come after 'tile'"),
    ],
)
def test_a_fault_names_its_pass(members, message):
    with pytest.raises(shrink.ShrinkError, match=f"The pass 'faulty' .*{message}"):
        register(type("Faulty", (Faulty,), members))
        rewritten(decoder(), 0.6, passes="faulty", validate=False)


@pytest.mark.parametrize("method", ["propose", "apply", "describe"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: layer.kernel.assign(layer.kernel * 0), "assigned to '.*narrow/kernel'"),
        (lambda layer: setattr(layer, "trainable", False), "changed the trainable of 'narrow'"),
        (lambda layer: setattr(layer, "activation", keras.activations.relu), "the activation"),
    ],
)
def test_a_pass_cannot_change_the_given_model(method, change, message):
    base = importlib.import_module("project_first").ProjectFirst

    def changing(self, workload, *rest, **keywords):
        change(workload.model.get_layer("narrow"))
        return getattr(base, method)(self, workload, *rest, **keywords)

    register(type("Changing", (base,), {"name": "faulty", method: changing}))
    model = decoder()
    config, weights = model.get_config(), model.get_weights()
    with pytest.raises(shrink.ShrinkError, match=f"The pass 'faulty' .*{message}"):
        rewritten(model, 0.6, passes="faulty", validate=False)
    assert model.get_config() == config and len(model.trainable_weights) == 4
    np.testing.assert_equal(model.get_weights(), weights)


def test_a_schedule_pass_cannot_fill_in_a_setting_that_was_none():
    @register
    class Clipping(SchedulePass):
        name = "clipping"

        def propose(self, workload, shapes):
            workload.model.layers[-1].max_value = 0.01
            return Declined("it is done")

    model = compiled(keras.Input((1024, 2)), layers.Dense(64), layers.ReLU())
    with pytest.raises(shrink.ShrinkError, match="'clipping' changed the max_value"):
        rewritten(model, 0.6, validate=False)
    assert model.layers[-1].max_value is None


def test_a_pass_may_trace_and_run_a_model_that_has_state_and_a_nan_setting():
    seen = []

    @register
    class Looking(Faulty):
        def propose(self, workload):
            traced = tf.function(lambda x: workload.model(x, training=True))
            traced.get_concrete_function(tf.TensorSpec((8, 64, 2)))
            seen.append(workload.model.predict(np.ones((1, 64, 2)), verbose=0).shape)
            return Declined("it only looked")

    stack = [layers.Masking(float("nan")), layers.BatchNormalization(), layers.Dropout(0.1)]
    model = compiled(keras.Input((64, 2)), *stack, layers.Dense(256), layers.Dense(1))
    with pytest.raises(shrink.BudgetError):
        rewritten(model, 0.6, passes="faulty", validate=False)
    assert seen == [(1, 64, 1)]


def test_the_example_declines_where_the_two_layers_differ_in_type():
    importlib.import_module("project_first")
    half = {"dtype": "mixed_float16"}
    stack = layers.Conv2D(64, 1, **half), layers.UpSampling2D(4, **half), layers.Conv2D(2, 1)
    with pytest.raises(shrink.BudgetError):
        rewritten(compiled(keras.Input((32, 32, 2)), *stack), 0.6, passes="project-first")


def test_a_block_for_another_span_names_its_pass():
    class Misplaced(ScheduleOptions):
        nodes, describe = frozenset({1, 2}), None

        def blocks(self, costs, start, stop):
            yield BlockOption(Block("recompute", 0, 1), 0, 0)

    @register
    class Stray(SchedulePass):
        name = "stray"

        def propose(self, workload, shapes):
            return Misplaced()

    with pytest.raises(shrink.ShrinkError, match=r"The pass 'stray' gave .* no block from node"):
        rewritten(decoder(), 0.6, passes="stray", validate=False)


def test_passes_are_ordered_by_what_they_declare():
    register(
        type("A", (Faulty,), {"name": "a", "tier": "approximate", "after": ("float16", "gone")})
    )
    order = list(registry.load_passes())
    expected = ["early-pool", "low-rank", "int8", "float16", "a", "conv-gradients", "microbatch"]
    assert [name for name in order if name in expected] == expected
    with pytest.raises(shrink.ShrinkError, match="installed already"):
        register(type("Tile", (Faulty,), {"name": "tile"}))


def test_the_contract_loads_no_tensorflow():
    code = "import sys, shrink.pass_api; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
