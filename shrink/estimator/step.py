"""The peak of a workload's training step, from its trace. Nothing is allocated or run."""

import dataclasses
import warnings
from typing import Any

import keras
import tensorflow as tf

from shrink.estimator.profiles import Profile, profile_for
from shrink.estimator.simulate import Simulation, simulate, without_collection
from shrink.graph.assemble import assemble, optimizers_of, sparing_inner_optimizers
from shrink.graph.targets import batch_specs
from shrink.graph.workload import Workload
from shrink.runtime import internals
from shrink.runtime.allowance import variable_bytes
from shrink.runtime.convolution import for_kernels_that_unfold
from shrink.runtime.plan import Schedule

# Replicas hold every gradient until all are ready, and pack a copy of them for the all-reduce.
_REPLICA_GRADIENT_COPIES = 2


def profile_of(workload: Workload) -> Profile:
    """Resolves `jit_compile="auto"` as Keras does on the workload's device."""
    jit = workload.jit_compile
    if jit == "auto":
        layers = internals.all_layers(workload.model)
        jit = workload.device == "gpu" and workload.replicas == 1 and all(map(_compiles, layers))
    return profile_for(workload.device, jit_compile=bool(jit))


def _compiles(layer: keras.Layer) -> bool:
    # On a machine with a GPU, a layer that may use cuDNN turns XLA off.
    cell: Any = getattr(layer, "cell", None)
    may_use_cudnn = (
        getattr(layer, "use_cudnn", False)
        and cell.activation is keras.activations.tanh
        and cell.recurrent_activation is keras.activations.sigmoid
        and cell.use_bias
        and getattr(cell, "reset_after", True)
        and not layer.unroll
    )
    return bool(layer.supports_jit) and not may_use_cudnn


def abstract_model(workload: Workload, schedule: Schedule | None = None) -> keras.Model:
    """The compiled model, with optimizer state that takes no memory."""
    with internals.deferred_weights(), warnings.catch_warnings(action="ignore"):
        model = assemble(workload, schedule)
        if workload.own_step is None:  # else only its step knows which weights it trains
            model.optimizer.build(model.trainable_variables)
    return model


def resident_bytes(workload: Workload) -> int:
    """Weights, optimizer state and the batch: what no schedule can save."""
    model = abstract_model(workload)
    state = [v for optimizer in optimizers_of(model).values() for v in optimizer.variables]
    return sum(map(variable_bytes, [*model.variables, *state])) + batch_bytes(workload)


def batch_bytes(workload: Workload) -> int:
    specs = keras.tree.flatten(batch_specs(workload))
    return int(sum(spec.shape.num_elements() * spec.dtype.size for spec in specs if spec))


@without_collection()
def estimate_step(workload: Workload, schedule: Schedule | None = None) -> Simulation:
    model, profile = abstract_model(workload, schedule), profile_of(workload)
    specs = batch_specs(workload)
    # A function that is new each time keeps TensorFlow from warning about retracing.
    step = tf.function(_Step(model), autograph=False, jit_compile=profile.xla)
    with (
        sparing_inner_optimizers(model),
        internals.deferred_weights(),
        for_kernels_that_unfold(profile.unfolds),
        warnings.catch_warnings(action="ignore"),
    ):
        function = step.get_concrete_function(specs)
    internals.forget_custom_gradients(function.graph)
    roles = {
        id(internals.storage_of(variable).handle): "optimizer"
        for optimizer in optimizers_of(model).values()
        for variable in optimizer.variables
    }
    names = {layer.name for layer in internals.all_layers(workload.model)[1:]}
    simulation = simulate(function, profile, roles=roles, layers=names)
    if workload.replicas == 1:
        return simulation
    extra = _REPLICA_GRADIENT_COPIES * sum(map(variable_bytes, model.trainable_weights))
    parts = {**simulation.parts, "gradients": simulation.parts["gradients"] + extra}
    timeline = tuple(total + extra for total in simulation.timeline)
    peak = simulation.peak_bytes + extra
    return dataclasses.replace(simulation, peak_bytes=peak, parts=parts, timeline=timeline)


@dataclasses.dataclass(eq=False)
class _Step:
    model: keras.Model

    def __call__(self, batch: object) -> object:
        return self.model.train_step(batch)
