from dataclasses import replace

import keras

from shrink.ir.assemble import assemble
from shrink.ir.workload import Workload
from shrink.passes.optimizer_state import OptimizerState
from tests.helpers import address_of, random_batch, training_peak


def workload(width=100, optimizer="adam"):
    wide = keras.layers.Dense(width, name="wide")
    model = keras.Sequential([keras.Input((100,)), wide, keras.layers.Dense(2)])
    return Workload(model, keras.optimizers.get(optimizer), {"loss": "mse"}, 4, ((100,),), "cpu")


def test_it_names_the_layers_whose_moments_shrink_and_changes_only_its_flag():
    before = workload()
    (rewrite,) = OptimizerState().propose(before).rewrites
    assert (rewrite.tier, rewrite.layers) == ("approximate", ("wide",))
    after = OptimizerState().apply(before, rewrite, values=True)
    assert after == replace(before, compact_optimizer=True)


def test_it_declines_small_weights_and_other_optimizers():
    assert "large enough" in OptimizerState().propose(workload(8)).reason
    assert "SGD" in OptimizerState().propose(workload(optimizer="sgd")).reason


def test_a_step_takes_less_memory_and_never_copies_the_weight():
    wide = keras.layers.Dense(2048)
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2048), wide])
    before = Workload(model, keras.optimizers.Adam(), {"loss": "mse"}, 256, ((8,),), "cpu")
    batch = random_batch(model, 256)

    first = address_of(wide.kernel)
    compact = training_peak(assemble(replace(before, compact_optimizer=True)), batch)
    assert address_of(wide.kernel) == first
    assert compact < training_peak(assemble(before), batch)
