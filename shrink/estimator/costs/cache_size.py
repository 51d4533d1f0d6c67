"""How much memory the CPU's Conv3D gradients fill, which differs from one processor to the next."""

import functools
import math

import numpy as np
import tensorflow as tf

# A convolution whose unfolded input is a tiny part of its work, so that the probe takes little.
_ROWS, _POSITIONS = 64, 16
_FILTERS = (255, 263)
_ATTEMPTS = 64
_ITEM_BYTES = 8  # oneDNN leaves float64 to TensorFlow's own kernel


@functools.cache
def working_set_3d() -> int:
    """The last-level cache's size as Eigen sees it, which may differ from what the system says.

    The allocator gives a buffer the smallest hole that holds it, and pads it to fill one of up to
    twice its size. Two buffers 3% apart would then get the same hole, and disagree. So probes that
    agree are within 3%, and until they do, the hole is plugged.
    """
    plugs: list[int] = []
    least = math.inf
    for _ in range(_ATTEMPTS):
        taken = {filters: _buffer_bytes(filters, plugs) for filters in _FILTERS}
        found = [size // (_POSITIONS * _ITEM_BYTES) * _work(n) for n, size in taken.items()]
        least = min(least, *found)
        if max(found) - min(found) <= 2 * _work(max(_FILTERS)):  # sizes round to two samples
            break
        plugs.append(max(taken.values()))
    return int(least)


def _work(filters: int) -> int:
    """The bytes that one sample counts for: its unfolded input, the kernel and its output."""
    return _ITEM_BYTES * (_POSITIONS + filters + _POSITIONS * filters)


def _buffer_bytes(filters: int, plugs: list[int]) -> int:
    with tf.Graph().as_default() as graph, tf.device("/CPU:0"):
        image, outputs = (
            tf.compat.v1.placeholder(tf.float64, (_ROWS, 1, 1, _POSITIONS, channels))
            for channels in (1, filters)
        )
        held = [tf.raw_ops.Empty(shape=[size], dtype=tf.uint8) for size in plugs]
        with tf.control_dependencies(held):
            gradient = tf.raw_ops.Conv3DBackpropFilterV2(
                input=image,
                filter_sizes=(1, 1, 1, 1, filters),
                out_backprop=outputs,
                strides=[1] * 5,
                padding="VALID",
            )
    v1 = tf.compat.v1
    record, options = v1.RunMetadata(), v1.RunOptions(trace_level=v1.RunOptions.SOFTWARE_TRACE)
    config = v1.ConfigProto(device_count={"GPU": 0}, use_per_session_threads=True)
    with v1.Session(graph=graph, config=config) as session:
        feeds = {tensor: np.zeros(tensor.shape) for tensor in (image, outputs)}
        session.run([gradient, held], feeds, options, record)
    steps = (step for device in record.step_stats.dev_stats for step in device.node_stats)
    (step,) = (step for step in steps if step.node_name == gradient.op.name)
    return int(step.memory_stats.temp_memory_size)
