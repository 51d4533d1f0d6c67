from dataclasses import replace

import keras
import pytest

from shrink.estimator.step import abstract_model
from shrink.ir.shapes import ShapeInfo
from shrink.ir.workload import Workload
from shrink.passes.lean_update import LeanUpdate
from shrink.runtime.plan import Schedule


def workload(width=600):
    wide = keras.layers.Dense(width, name="wide")
    model = keras.Sequential([keras.Input((600,)), wide, keras.layers.Dense(2)])
    return Workload(
        model,
        keras.optimizers.Adam(),
        {"loss": "mse"},
        4,
        ((600,),),
        "cpu",
        target_specs=(((2,), "float32"),),
    )


def propose(workload):
    return LeanUpdate().propose(workload, ShapeInfo(workload, abstract_model(workload)))


def test_it_names_the_large_layers():
    rewrite = propose(workload()).describe(Schedule(lean_update=True), [])
    assert (rewrite.tier, rewrite.layers) == ("exact", ("wide",))


def test_it_declines_small_and_frozen_weights():
    frozen = workload()
    frozen.model.trainable = False
    for each in (workload(8), frozen):
        assert "large enough" in propose(each).reason


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"loss_scaling": True}, "loss scaling"),
        ({"replicas": 2}, "replicas"),
        ({"optimizer": keras.optimizers.Lion()}, "Lion"),
    ],
)
def test_it_declines_what_needs_whole_gradients(change, cause):
    assert cause in propose(replace(workload(), **change)).reason
