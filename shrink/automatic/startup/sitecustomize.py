"""Python imports this before the script. It then stands aside for the system's own, if any."""

import importlib
import importlib.util
import os
import sys

_FOLDER = os.path.dirname(__file__)

if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    _ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, _ours)
    if importlib.util.find_spec("shrink"):  # the script may start a Python that lacks it
        importlib.import_module("shrink.automatic.launch").start_up()
