"""How much memory the CPU's Conv3D gradients fill, which differs from one processor to the next."""

import functools

import numpy as np
import tensorflow as tf

from shrink.worker import NO_GPU, run_in_worker

# A convolution whose unfolded input is a tiny part of its work, so that the probe takes little.
_ROWS, _POSITIONS = 64, 16
_FILTERS = (255, 263)
_ITEM_BYTES = 8  # oneDNN leaves float64 to TensorFlow's own kernel


@functools.cache
def working_set_3d() -> int:
    """The last-level cache's size as Eigen sees it, which may differ from what the system says.

    The allocator gives a buffer the smallest hole that holds it, and pads it to fill one of up to
    twice its size. Two buffers 3% apart would then get the same hole, and disagree. So probes that
    agree are within 3%. Otherwise a process is asked whose allocator does not pad.
    """
    found = _probes()
    if max(found) - min(found) > 2 * _work(max(_FILTERS)):  # sizes round to two samples
        plain = NO_GPU | {"TF_ENABLE_ONEDNN_OPTS": "0"}
        found = run_in_worker(f"{__name__}:_probes", environment=plain)
    return min(found)


def _probes() -> list[int]:
    return [_buffer_bytes(n) // (_POSITIONS * _ITEM_BYTES) * _work(n) for n in _FILTERS]


def _work(filters: int) -> int:
    """The bytes that one sample counts for: its unfolded input, the kernel and its output."""
    return _ITEM_BYTES * (_POSITIONS + filters + _POSITIONS * filters)


def _buffer_bytes(filters: int) -> int:
    with tf.Graph().as_default() as graph, tf.device("/CPU:0"):
        image, outputs = (
            tf.compat.v1.placeholder(tf.float64, (_ROWS, 1, 1, _POSITIONS, channels))
            for channels in (1, filters)
        )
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
        session.run(gradient, feeds, options, record)
    steps = (step for device in record.step_stats.dev_stats for step in device.node_stats)
    (step,) = (step for step in steps if step.node_name == gradient.op.name)
    return int(step.memory_stats.temp_memory_size)
