"""How much memory the CPU's Conv3D gradients fill, which differs from one processor to the next."""

import functools

import numpy as np
import tensorflow as tf

# A convolution whose unfolded input is a tiny part of its work, so that the probe takes little.
_ROWS, _POSITIONS = 64, 16
# The allocator may pad a buffer to nearly twice its size, so two distant sizes are tried.
_FILTERS = (255, 639)
_ITEM_BYTES = 8  # oneDNN leaves float64 to TensorFlow's own kernel


@functools.cache
def working_set_3d() -> int:
    """The last-level cache's size as Eigen sees it, which may differ from what the system says."""
    return min(map(_probe, _FILTERS))


def _probe(filters: int) -> int:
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
    samples = step.memory_stats.temp_memory_size // (_POSITIONS * _ITEM_BYTES)
    return int(samples * _ITEM_BYTES * (_POSITIONS + filters + _POSITIONS * filters))
