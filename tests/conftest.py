import gc
import os
import sys

import pytest

# Set before TensorFlow loads. The GPU's allocator on the CPU makes peaks measurable.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def pytest_collection_finish():
    # One region, as on a GPU. An allocator that grows piecemeal pads tensors by up to half.
    if tf := sys.modules.get("tensorflow"):
        with tf.device("CPU"):
            tf.raw_ops.Empty(shape=[2**10, 2**20], dtype=tf.uint8)


@pytest.fixture(autouse=True, scope="module")
def cheap_collections():
    """Tracing makes many objects, and each full collection would walk all of TensorFlow's."""
    gc.set_threshold(50_000, 10, 10)
    gc.collect()
    gc.freeze()
