"""ONNX files for inference."""

import importlib
import importlib.metadata
import sys

from shrink.errors import ExportError, first_line


def _import_onnx() -> None:
    """Fail clearly where an install has replaced the protobuf that this process runs on."""
    try:
        importlib.import_module("onnx")
    except Exception as error:
        loaded = sys.modules["google.protobuf"].__version__
        installed = importlib.metadata.version("protobuf")
        if loaded == installed:
            raise ExportError(
                f"onnx cannot be imported ({first_line(error)}). Install shrink again, so that pip "
                f"picks an onnx that suits protobuf {loaded}. Training needs no onnx."
            ) from error
        raise ExportError(
            f"onnx cannot be imported: this process loaded protobuf {loaded}, and {installed} has "
            "been installed since. Save your model and restart the runtime, or run `shrink export` "
            "on the saved file. Training needs no onnx, and works without a restart."
        ) from error


if "google.protobuf" in sys.modules:  # workers that only run a file have none loaded
    _import_onnx()
