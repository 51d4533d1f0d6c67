"""These tests need keras-hub. `make test` sets SHRINK_TEST_HUB, so that there they cannot skip."""

import os
from importlib.util import find_spec

if not (os.environ.get("SHRINK_TEST_HUB") or find_spec("keras_hub")):
    collect_ignore_glob = ["test_*.py"]
