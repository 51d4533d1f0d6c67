"""Finds the variables that a failed XLA step has freed.

XLA takes over the memory of each variable that a step updates. If the step then runs out of
memory, TensorFlow frees that memory and leaves the variables pointing at it. They read as garbage,
and freeing one again aborts the process. Nothing marks them, but the allocator now hands out their
addresses. Whatever has run since may have overwritten them, so they are never rescued.
"""

import contextlib
import ctypes
import gc
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from shrink import card
from shrink.errors import InputError, is_out_of_memory
from shrink.internals import deferred, keras_api, tf_api
from shrink.runtime.optimizers import optimizers_of
from shrink.runtime.snapshot import is_seed

_SMALLEST_CHUNK = 256
_LARGEST_STATE = 2**20  # elements. A larger weight that is not trainable is taken to be frozen.
_SMALL_BYTES = 2**20
_MOST_PROBES = 20_000
_LEAST_REACH = 256 * 2**20
_SAFE_SHARE = 8  # a request for this part of the free memory finds a hole. One that fails waits.

# The ids of the buffers that were freed. They are pinned, so no id comes back.
# A variable that is assigned to gets another buffer.
_lost: set[int] = set()


@dataclass(frozen=True, eq=False)
class _Buffer:
    variable: tf.Variable
    tensor: tf.Tensor
    id: int
    start: int
    end: int


def check_weights(model: keras.Model, *, refuse: bool = True) -> None:
    """Look for freed variables. Call it before an allocation could reuse their memory."""
    if card.holds_gpu():
        _find_losses(model)
        if refuse:
            refuse_if_lost(model)


def refuse_if_lost(model: keras.Model) -> None:
    """Raise if a variable of `model` is already known to be freed. This is quick."""
    # Equal scalars share a buffer, from TensorFlow's cache, with those of any other model.
    if _lost and any(b.id in _lost for b in _buffers(v for v in _state(model) if v.ndim)):
        raise InputError(
            "This model's weights are gone. A step ran out of memory under XLA, and TensorFlow "
            "then frees the variables that the step would have updated. Load your last checkpoint "
            "from its file, or into a new model that shares no layer with this one. Then give "
            "shrink that model. There is no need to restart."
        )


@contextlib.contextmanager
def guarded(model: keras.Model) -> Iterator[None]:
    """If a step inside runs out of memory, `model`'s variables can still be assigned or freed."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and card.holds_gpu():
            _find_losses(model, has_failed=True)
        raise


def _find_losses(model: keras.Model, *, has_failed: bool = False) -> None:
    # An optimizer or a head that has been replaced since would abort the process too.
    buffers = _buffers(item for item in gc.get_objects() if issubclass(type(item), keras.Variable))
    unknown = [buffer for buffer in buffers if buffer.id not in _lost]
    updated = [buffer for buffer in _buffers(updated_by(model)) if buffer.id not in _lost]
    is_short = card.allocated_bytes() < sum({b.id: b.end - b.start for b in updated}.values())
    _mark_lost([*_reused(unknown), *_handed_out(unknown)])
    # A step frees its variables all at once, so one is enough.
    if is_short or any(buffer.id in _lost for buffer in updated):
        _mark_lost(updated)
        # Any tensor may have filled a small hole by now, which leaves no trace.
        _pin(buffer for buffer in unknown if buffer.end - buffer.start < _SMALL_BYTES)
        has_failed = True
    sums = _buffers(model.metrics_variables)  # all that a failed `evaluate` frees
    if has_failed or any(buffer.id in _lost for buffer in sums):
        _mark_lost(sums)
        for variable in (buffer.variable for buffer in sums):
            variable.assign(np.zeros(variable.shape, variable.dtype.as_numpy_dtype))


def _state(model: keras.Model) -> list[keras.Variable]:
    layers, sums = keras_api.all_layers(model), set(map(id, model.metrics_variables))
    slots = [v for layer in layers for o in optimizers_of(layer).values() for v in o.variables]
    return [variable for variable in (*model.variables, *slots) if id(variable) not in sums]


def updated_by(model: keras.Model) -> list[keras.Variable]:
    """What a training step of the model updates, as it is now."""
    layers = keras_api.all_layers(model)
    frozen = {
        id(variable)
        for layer in layers
        for variable in keras_api.own_variables(layer)
        if not layer.trainable
        or not (variable.trainable or math.prod(variable.shape) < _LARGEST_STATE)
    }
    return [v for v in _state(model) if id(v) not in frozen or is_seed(v)]


def _buffers(variables: Iterable[keras.Variable]) -> list[_Buffer]:
    """The buffers of those variables that are on the card."""
    found = []
    for storage in map(keras_api.storage_of, filter(deferred.has_value, variables)):
        is_plain = not isinstance(storage, tf.distribute.DistributedValues)  # XLA is off there
        # TensorFlow keeps int32 in the host's memory.
        is_there = is_plain and storage.device.endswith("GPU:0") and storage.dtype != tf.int32
        if is_there and storage.dtype.is_numeric and (size := storage.shape.num_elements()):
            with tf.device(storage.device):  # after a sparse update, a read would copy it
                tf.raw_ops.DisableCopyOnRead(resource=storage.handle)
                tensor = tf.raw_ops.ReadVariableOp(resource=storage.handle, dtype=storage.dtype)
            identity, start = tf_api.buffer_of(tensor)
            end = start + size * storage.dtype.size
            found.append(_Buffer(storage, tensor, identity, start, end))
    return found


def _pin(buffers: Iterable[_Buffer]) -> None:
    """Keep buffers from being freed, even at exit."""
    for buffer in buffers:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffer.tensor))


def _mark_lost(buffers: list[_Buffer]) -> None:
    _pin(buffers)
    _lost.update(buffer.id for buffer in buffers)


def _reused(buffers: list[_Buffer]) -> Iterator[_Buffer]:
    """The buffers whose memory a variable that was made later has been given."""
    reaching: list[_Buffer] = []
    for buffer in sorted(buffers, key=lambda each: each.start):
        reaching = [other for other in reaching if other.end > buffer.start]
        for other in reaching:
            if other.id != buffer.id:
                yield min(buffer, other, key=lambda each: tf_api.serial_number(each.variable))
        reaching.append(buffer)


def _handed_out(buffers: list[_Buffer]) -> Iterator[_Buffer]:
    """The buffers that lie in free memory, found by claiming it, the smallest hole first."""
    held, in_use = sum(buffer.end - buffer.start for buffer in buffers), card.allocated_bytes()
    reach = min(max(2 * held, _LEAST_REACH), (card.own_pool_bytes() - in_use) // _SAFE_SHARE)
    claimed: list[tf.Tensor] = []
    size, end, total = _SMALLEST_CHUNK, 0, 0
    while buffers and total + size <= reach and len(claimed) < _MOST_PROBES:
        with tf.device("GPU:0"):
            claimed.append(tf.raw_ops.Empty(shape=[size // 4], dtype=tf.float32))
        # The allocator hands out all of a hole that is less than twice the request.
        start, taken = tf_api.buffer_of(claimed[-1])[1], card.allocated_bytes() - in_use - total
        taken = min(max(taken, size), 2 * size)  # other threads allocate too
        yield from (each for each in buffers if start < each.end and each.start < start + taken)
        size = 2 * size if start == end else _SMALLEST_CHUNK
        end, total = start + taken, total + taken
