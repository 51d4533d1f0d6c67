"""Finds the variables that a failed XLA step has freed.

XLA takes over the memory of each variable that a step updates. If the step then runs out of
memory, TensorFlow frees that memory and leaves the variables pointing at it. They read as garbage,
and freeing one again aborts the process. Nothing marks them, but the allocator now hands out their
addresses. Whatever has run since may have overwritten them, so they are never rescued.
"""

import contextlib
import ctypes
import math
from collections.abc import Iterable, Iterator

import keras
import numpy as np
import tensorflow as tf

from shrink import card
from shrink.errors import InputError, is_out_of_memory
from shrink.graph.assemble import optimizers_of
from shrink.runtime import internals
from shrink.runtime.snapshot import is_seed

_SMALLEST_CHUNK = 256
_LARGEST_STATE = 2**20  # elements. A larger weight that is not trainable is taken to be frozen.
_MOST_PROBES = 20_000
_LEAST_REACH = 256 * 2**20
_SAFE_SHARE = 8  # a request for this part of the free memory finds a hole. One that fails waits.

_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# Each freed variable with its address, by its id. Its memory may be in use again by now.
_lost: dict[int, tuple[tf.Variable | None, int]] = {}


def check_weights(model: keras.Model, *, refuse: bool = True) -> None:
    """Call it before anything else is allocated, which could take the freed memory."""
    if not card.holds_gpu():
        return
    trained, sums = _updated_variables(model)
    is_lost = any(_lost.get(id(v), (None, 0))[1] == _address(_memory_of(v)) for v in trained)
    if not is_lost and _pin_if_freed(trained):
        is_lost = True
        _lost.update((id(v), (v, _address(_memory_of(v)))) for v in trained)
    if _pin_if_freed(sums, surely=is_lost):  # all that a failed `evaluate` frees
        for variable in sums:
            variable.assign(np.zeros(variable.shape, variable.dtype.as_numpy_dtype))
    if is_lost and refuse:
        raise InputError(
            "This model's weights are gone. A step ran out of memory under XLA, and TensorFlow "
            "then frees the variables that the step would have updated. Build and compile a new "
            "model, with every layer that it trains, and load your last checkpoint into it, or "
            "load it from its file. Then give shrink that model. There is no need to restart."
        )


@contextlib.contextmanager
def guarded(model: keras.Model) -> Iterator[None]:
    """If training inside runs out of memory, `model`'s variables can still be assigned or freed."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and card.holds_gpu():
            trained, sums = _updated_variables(model)
            _pin_if_freed(trained)
            _pin_if_freed(sums, surely=True)  # they are tiny
        raise


def _updated_variables(model: keras.Model) -> tuple[list[tf.Variable], list[tf.Variable]]:
    """What only a training step updates, and the metrics' sums."""
    layers = internals.all_layers(model)
    trained = [v for layer in layers if layer.trainable for v in internals.own_variables(layer)]
    trained = [v for v in trained if v.trainable or math.prod(v.shape) < _LARGEST_STATE]
    trained += [v for layer in layers for o in optimizers_of(layer).values() for v in o.variables]
    trained += filter(is_seed, model.variables)
    return list(_on_the_card(trained)), list(_on_the_card(model.metrics_variables))


def _pin_if_freed(variables: list[tf.Variable], *, surely: bool = False) -> bool:
    """If one has been freed, keep all their present buffers from being freed, even at exit."""
    values = list(map(_memory_of, variables))
    spans = sorted({(_address(value), _bytes(value)) for value in values})
    if not (surely or (spans and _any_is_free(spans))):
        return False
    for value in values:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return True


def _on_the_card(variables: Iterable[keras.Variable]) -> Iterator[tf.Variable]:
    for variable in filter(internals.has_value, variables):
        storage = internals.storage_of(variable)
        is_plain = not isinstance(storage, tf.distribute.DistributedValues)  # XLA is off there
        # TensorFlow keeps int32 in the host's memory.
        is_there = is_plain and storage.device.endswith("GPU:0") and storage.dtype != tf.int32
        if is_there and storage.dtype.is_numeric and storage.shape.num_elements():
            yield storage


def _memory_of(variable: tf.Variable) -> tf.Tensor:
    """The variable's own buffer. After a sparse update, a read would copy it."""
    with tf.device(variable.device):
        tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
        return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _address(tensor: tf.Tensor) -> int:
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    return int(ctypes.c_uint64.from_address(_pointer_of(capsule, b"dltensor")).value)


def _bytes(tensor: tf.Tensor) -> int:
    return int(tensor.shape.num_elements() * tensor.dtype.size)


def _any_is_free(spans: list[tuple[int, int]]) -> bool:
    """Claims free memory, and looks for an overlap. The allocator gives its smallest hole first.

    A step frees its variables all at once, so one is enough.
    """
    held, in_use = sum(size for _, size in spans), card.allocated_bytes()
    if in_use < held:
        return True
    reach = min(max(2 * held, _LEAST_REACH), (card.own_pool_bytes() - in_use) // _SAFE_SHARE)
    claimed: list[tf.Tensor] = []
    size, end, total = _SMALLEST_CHUNK, 0, 0
    while total + size <= reach and len(claimed) < _MOST_PROBES:
        with tf.device("GPU:0"):
            claimed.append(tf.raw_ops.Empty(shape=[size // 4], dtype=tf.float32))
        # The allocator hands out all of a hole that is less than twice the request.
        start, taken = _address(claimed[-1]), card.allocated_bytes() - in_use - total
        taken = min(max(taken, size), 2 * size)  # other threads allocate too
        if any(start < first + length and first < start + taken for first, length in spans):
            return True
        size = 2 * size if start == end else _SMALLEST_CHUNK
        end, total = start + taken, total + taken
    return False
