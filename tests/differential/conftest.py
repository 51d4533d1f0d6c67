import gc

import pytest


@pytest.fixture(autouse=True)
def one_collection():
    """Tracing makes many objects, and each collection would walk all of TensorFlow's."""
    gc.freeze()
    gc.disable()
    yield
    gc.collect()
    gc.unfreeze()
    gc.enable()
