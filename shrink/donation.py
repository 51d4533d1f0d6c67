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
# Each freed variable with its address, by the id of its handle.
_lost: dict[int, tuple[tf.Tensor, int]] = {}


def check_weights(model: keras.Model, *, refuse: bool = True) -> None:
    """Call it before anything else is allocated, which could take the freed memory."""
    if _has_lost_variables(model) and refuse:
        raise InputError(
            "This model's weights are gone. A step ran out of memory under XLA, and TensorFlow "
            "then frees the variables that the step would have updated. Build and compile the "
            "model again, with every layer that it trains, or load it from its file or its last "
            "checkpoint. Then give shrink that model. There is no need to restart."
        )


@contextlib.contextmanager
def guarded(model: keras.Model) -> Iterator[None]:
    """If training inside runs out of memory, `model`'s variables can still be assigned or freed."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            _has_lost_variables(model)
        raise


def _has_lost_variables(model: keras.Model) -> bool:
    if not card.holds_gpu():
        return False
    layers = internals.all_layers(model)
    updated = [v for layer in layers if layer.trainable for v in internals.own_variables(layer)]
    updated = [v for v in updated if v.trainable or math.prod(v.shape) < _LARGEST_STATE]
    updated += [v for layer in layers for o in optimizers_of(layer).values() for v in o.variables]
    updated += [*model.metrics_variables, *filter(is_seed, model.variables)]
    values = {id(v.handle): (v, _memory_of(v)) for v in _on_the_card(updated)}
    spans = {key: (_address(t), _bytes(t)) for key, (_, t) in values.items()}
    if any(key in _lost and _lost[key][1] == start for key, (start, _) in spans.items()):
        return True
    if not spans or not _any_is_free(sorted(set(spans.values()))):
        return False
    for key, (variable, value) in values.items():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))  # never freed, not even at exit
        _lost[key] = (variable.handle, spans[key][0])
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


def _in_use() -> int:
    return int(tf.config.experimental.get_memory_info("GPU:0")["current"])


def _any_is_free(spans: list[tuple[int, int]]) -> bool:
    """Claims free memory, and looks for an overlap. The allocator gives its smallest hole first.

    A step frees its variables all at once, so one is enough.
    """
    held, in_use = sum(size for _, size in spans), _in_use()
    if in_use < held:
        return True
    reach = min(max(2 * held, _LEAST_REACH), (card.own_pool_bytes() - in_use) // _SAFE_SHARE)
    claimed: list[tf.Tensor] = []
    size, end, total = _SMALLEST_CHUNK, 0, 0
    while total + size <= reach and len(claimed) < _MOST_PROBES:
        with tf.device("GPU:0"):
            claimed.append(tf.raw_ops.Empty(shape=[size // 4], dtype=tf.float32))
        # The allocator hands out all of a hole that is less than twice the request.
        start, taken = _address(claimed[-1]), _in_use() - in_use - total
        taken = min(max(taken, size), 2 * size)  # other threads allocate too
        if any(start < first + length and first < start + taken for first, length in spans):
            return True
        size = 2 * size if start == end else _SMALLEST_CHUNK
        end, total = start + taken, total + taken
    return False
