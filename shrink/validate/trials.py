"""The brief training runs behind validation. They run in a worker wherever they can."""

import contextlib
import gc
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf

from shrink import card
from shrink.errors import ShrinkError, first_line, is_out_of_memory
from shrink.estimator.step import as_planned
from shrink.internals import deferred, hub
from shrink.ir.assemble import assemble, assemble_plainly, sparing_inner_optimizers
from shrink.ir.shapes import batch_specs
from shrink.ir.workload import Workload
from shrink.process_memory import adopt_optimizer_state
from shrink.quality.training import restored
from shrink.runtime.analysis.tracing import Trace, UntraceableError
from shrink.runtime.memory import donation
from shrink.runtime.memory.allowance import variable_bytes
from shrink.runtime.model import overrides
from shrink.runtime.optimizers import optimizers_of
from shrink.runtime.plan import Schedule
from shrink.validate.compare import Comparison, compare
from shrink.validate.probe import without_randomness
from shrink.validate.serialize import NotSerializable, SerializedWorkload
from shrink.worker import NO_GPU, WorkerError

_MIB = 2**20
_FIRST_REGION_MIB = 2  # that the CPU's allocator claims for its first tensor
# With the asynchronous allocator, which TensorFlow's errors recommend, a limit is no cap.
ON_CARD = {"TF_GPU_ALLOCATOR": "", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_LEARNING_STEPS = 20  # loss scaling may skip the first fifteen

R = TypeVar("R")
Batch = object  # arrays, in the structure that a model's `train_step` takes
TrialFunction = Callable[[Workload, Schedule, Batch], R]


@dataclass(frozen=True)
class Cap:
    """A hard limit on a worker's memory, on the card or on the host."""

    bytes: int  # that TensorFlow's allocator may take
    estimate: int
    on_card: bool

    @property
    def mebibytes(self) -> int:
        # A model that fits a far lower cap fits the budget, which this machine may not have.
        return max(min(self.bytes, 4 * self.estimate + 1024 * _MIB) // _MIB, 2 * _FIRST_REGION_MIB)

    def environment(self) -> dict[str, str]:
        if self.on_card:
            return ON_CARD | {"TF_FORCE_GPU_ALLOW_GROWTH": "false"}
        limit = str(self.mebibytes)
        return {**NO_GPU, "TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": limit}

    def impose(self) -> None:
        if self.on_card:
            limit = tf.config.LogicalDeviceConfiguration(memory_limit=self.mebibytes)
            tf.config.set_logical_device_configuration(
                tf.config.get_visible_devices("GPU")[0], [limit]
            )
        else:  # claim one region at the start, as a GPU's allocator does
            tf.raw_ops.Empty(shape=[self.mebibytes - _FIRST_REGION_MIB, _MIB], dtype=tf.uint8)


@dataclass
class Findings:
    losses: list[float] = field(default_factory=list)
    learns: bool = False
    peak_bytes: int | None = None

    @property
    def finite(self) -> bool:
        return all(map(math.isfinite, self.losses))


def in_worker(
    trial: TrialFunction[R],
    serialized: SerializedWorkload,
    schedule: Schedule,
    batch: Batch,
    cap: Cap | None,
) -> R | None:
    """None if it runs out of memory."""
    tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[:1], "GPU")
    if cap:
        cap.impose()
    else:
        tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        tf.config.list_logical_devices()  # if TensorFlow fails to start, a second try hangs
    except RuntimeError as error:
        raise ShrinkError(f"TensorFlow cannot start on the card: {first_line(error)}") from error
    workload = None
    try:
        workload = as_planned(serialized.open())
        return trial(workload, schedule, batch)
    except Exception as error:
        if is_out_of_memory(error):
            return None
        if workload is not None:
            _check_copy(workload)
        raise


def _check_copy(workload: Workload) -> None:
    """A copy may lack what its code takes from a module. That is no fault of the plan."""
    try:
        with deferred.deferred_weights():
            step = tf.function(assemble_plainly(workload).train_step, autograph=False)
            step.get_concrete_function(batch_specs(workload))
    except Exception as error:  # the user's code may raise anything
        raise NotSerializable(f"a worker cannot run the model ({first_line(error)})") from error


def in_process(
    trial: TrialFunction[R], workload: Workload, schedule: Schedule, batch: Batch
) -> R | None:
    """None if it runs out of memory. Every variable is put back, from a copy on the host."""
    try:
        with restored(_reachable_variables(workload)), sparing_inner_optimizers(workload.subject):
            return trial(as_planned(workload), schedule, batch)
    except (tf.errors.OpError, ValueError, TypeError) as error:
        if not is_out_of_memory(error):
            raise WorkerError(first_line(error)) from error
    finally:
        gc.collect()  # the next trial needs the room that this one's optimizer takes
    return None


def _reachable_variables(workload: Workload) -> list[keras.Variable]:
    """The model's variables, and any others that its step writes."""
    model = assemble_plainly(workload)
    with contextlib.suppress(UntraceableError), sparing_inner_optimizers(model):
        step = Trace(lambda batch: [model.test_step(batch)], batch_specs(workload))
        return [*model.variables, *step.written]
    return list(model.variables)


def memory(
    workload: Workload,
    schedule: Schedule,
    batch: Batch,
    *,
    on_card: bool,
    original: keras.Model | None = None,
) -> Findings:
    """Train, evaluate and predict at the real batch size, and read the allocator's peak.

    The result will share the optimizer's state with `original`, and so does this trial.
    """
    model, device = assemble(workload, schedule), "GPU:0" if card.holds_gpu() else "CPU:0"
    if original is not None:
        adopt_optimizer_state(model, original)
    state = [v for optimizer in optimizers_of(model).values() for v in optimizer.variables]
    others = card.allocated_bytes(device) - sum(map(variable_bytes, [*model.variables, *state]))
    found = Findings()
    with (
        restored(state if original else ()),
        donation.guarded(model),
        hub.without_preprocessing(model),
    ):
        found.losses.append(_step(model, workload, batch))
        if on_card:  # cuDNN's autotuner takes all the room that it finds, but only once
            _evaluate_and_predict(model, workload, schedule, batch)
        with contextlib.suppress(ValueError):
            tf.config.experimental.reset_memory_stats(device)
        found.losses.append(_step(model, workload, batch))
        _evaluate_and_predict(model, workload, schedule, batch)
        peak = card.allocated_bytes(device, "peak")
    found.peak_bytes = peak - max(others, 0) if peak else None
    return found


def _evaluate_and_predict(
    model: keras.Model, workload: Workload, schedule: Schedule, batch: Batch
) -> None:
    if workload.own_step is None:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        model.evaluate(x, y, workload.batch_size, verbose=0, sample_weight=weights)
        rows = 1 if schedule.head_rows else schedule.micro_rows or workload.batch_size
        model.predict_on_batch(keras.tree.map_structure(lambda part: part[:rows], x))


def _step(model: keras.Model, workload: Workload, batch: Batch) -> float:
    quiet = {"shuffle": False, "verbose": 0}
    if workload.step_data is None:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        run = model.fit(x, y, workload.batch_size, sample_weight=weights, **quiet)
    else:
        with tf.device("CPU:0"):
            batches = tf.data.Dataset.from_tensors(batch)
        run = model.fit(batches, **quiet)
    return float(np.mean(run.history.get("loss", next(iter(run.history.values()), [0.0]))[0]))


def learning(workload: Workload, schedule: Schedule, batch: Batch) -> Findings:
    """Train on one repeated batch until its loss falls."""
    model, found = assemble(workload, schedule), Findings()
    if overrides(model, "train_step"):
        return _moving(model, workload, batch)
    with without_randomness(model), donation.guarded(model), hub.without_preprocessing(model):
        for attempt in range(2):
            first = len(found.losses)
            while len(found.losses) < first + _LEARNING_STEPS and found.finite:
                found.losses.append(_step(model, workload, batch))
                found.learns = found.finite and found.losses[-1] < found.losses[first]
                if found.learns and len(found.losses) >= first + 3:
                    return found
            if attempt == 0:  # trained weights can sit where the usual step overshoots
                with contextlib.suppress(TypeError, AttributeError):  # a schedule cannot be set
                    model.optimizer.learning_rate = model.optimizer.learning_rate / 100
    return found


def _moving(model: keras.Model, workload: Workload, batch: Batch) -> Findings:
    """What a step of the user's logs need not fall, as in a GAN. Its weights must still move."""

    def checksums() -> list[int]:
        return [zlib.crc32(weight.numpy().tobytes()) for weight in weights]

    found, weights = Findings(), model.trainable_weights or model.weights
    before = checksums()
    with donation.guarded(model):
        while len(found.losses) < _LEARNING_STEPS and found.finite and not found.learns:
            found.losses.append(_step(model, workload, batch))
            found.learns = found.finite and len(found.losses) >= 3 and checksums() != before
    found.learns = found.learns and all(np.isfinite(weight.numpy()).all() for weight in weights)
    return found


def comparison(workload: Workload, schedule: Schedule, batch: Batch, *, room: float) -> Comparison:
    """For a model that cannot be compared where it lives: against a copy of its layers."""
    return compare(assemble_plainly(workload), assemble(workload, schedule), batch, room=room)
