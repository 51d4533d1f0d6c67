"""The peak of a workload's training step, from its trace. Nothing is allocated or run."""

import dataclasses
import warnings

import keras

from shrink import card
from shrink.estimator.profiles import Profile, profile_for
from shrink.estimator.simulate import Simulation, simulate
from shrink.estimator.tracer import trace_for
from shrink.garbage import without_collection
from shrink.internals import deferred, keras_api, tf_api, tf_graphs
from shrink.ir.assemble import assemble, tracing_step
from shrink.ir.shapes import batch_specs
from shrink.ir.workload import Workload
from shrink.runtime.memory.allowance import variable_bytes
from shrink.runtime.optimizers import optimizers_of
from shrink.runtime.plan import Schedule, StepKind
from shrink.runtime.scheduling.convolution import for_kernels_that_unfold

# Replicas hold every gradient until all are ready, and pack a copy of them for the all-reduce.
_REPLICA_GRADIENT_COPIES = 2


def profile_of(workload: Workload) -> Profile:
    """Resolves `jit_compile` as Keras does on the workload's device, which may overrule True."""
    on_gpu, layers = workload.device == "gpu", keras_api.all_layers(workload.model)
    wanted = on_gpu if workload.jit_compile == "auto" else bool(workload.jit_compile)
    with keras_api.cudnn(on_gpu):
        able = all(layer.supports_jit and not keras_api.may_use_cudnn(layer) for layer in layers)
    able = able and workload.replicas == 1 and not tf_api.is_deterministic()
    return profile_for(workload.device, jit_compile=wanted and able)


def as_planned(workload: Workload) -> Workload:
    """For a trial. Keras resolves "auto" by the cards of this machine, even by hidden ones.

    A GPU's plan runs on a CPU without XLA, which takes minutes there over loops of convolutions.
    """
    on_its_device = workload.device == "cpu" or card.holds_gpu()
    return dataclasses.replace(workload, jit_compile=on_its_device and profile_of(workload).xla)


def abstract_model(workload: Workload, schedule: Schedule | None = None) -> keras.Model:
    """The compiled model, with optimizer state that takes no memory."""
    with deferred.deferred_weights(), warnings.catch_warnings(action="ignore"):
        model = assemble(workload, schedule)
        if workload.own_step is None:  # else only its step knows which weights it trains
            model.optimizer.build(model.trainable_variables)
    return model


def resident_bytes(workload: Workload, abstract: keras.Model | None = None) -> int:
    """Weights, optimizer state and the batch: what no schedule can save."""
    model = abstract_model(workload) if abstract is None else abstract
    state = [v for optimizer in optimizers_of(model).values() for v in optimizer.variables]
    return sum(map(variable_bytes, [*model.variables, *state])) + batch_bytes(workload)


def batch_bytes(workload: Workload) -> int:
    specs = keras.tree.flatten(batch_specs(workload))
    return int(sum(spec.shape.num_elements() * spec.dtype.size for spec in specs if spec))


@without_collection()
def estimate_step(
    workload: Workload, schedule: Schedule | None = None, kind: StepKind = "train"
) -> Simulation:
    model, profile = abstract_model(workload, schedule), profile_of(workload)
    specs = batch_specs(workload)
    if kind == "predict":
        specs = keras.utils.unpack_x_y_sample_weight(specs)[:1]
    step = getattr(model, f"{kind}_step")
    with (
        tracing_step(model) as optimizers,
        for_kernels_that_unfold(profile.unfolds),
        keras_api.cudnn(profile.device == "gpu", workload.model),
        warnings.catch_warnings(action="ignore"),
    ):
        function = trace_for(profile, step, specs, jit_compile=profile.xla)
    tf_graphs.forget_custom_gradients(function.graph)
    roles = {
        id(keras_api.storage_of(variable).handle): "optimizer"
        for optimizer in optimizers
        for variable in optimizer.variables
    }
    names = {layer.name for layer in keras_api.all_layers(workload.model)[1:]}
    simulation = simulate(function, profile, roles=roles, layers=names)
    if workload.replicas == 1 or kind != "train":
        return simulation
    extra = _REPLICA_GRADIENT_COPIES * sum(map(variable_bytes, model.trainable_weights))
    parts = {**simulation.parts, "gradients": simulation.parts["gradients"] + extra}
    timeline = tuple(total + extra for total in simulation.timeline)
    peak = simulation.peak_bytes + extra
    return dataclasses.replace(simulation, peak_bytes=peak, parts=parts, timeline=timeline)
