"""Private APIs stay in shrink/internals, are all tested, and break only what uses them."""

import ast
import functools
import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from shrink import internals
from tests.internals import test_internals

ROOT = Path(__file__).parents[2]
PRIVATE_PACKAGES = {"src", "python", "compiler", "core", "tsl"}


def test_the_tests_of_private_apis_call_every_public_function(monkeypatch, tmp_path_factory):
    """It runs those tests itself, so that it does not depend on which tests were selected."""
    uncalled = set()

    def recorded(function):
        name = f"{function.__module__}.{function.__name__}"
        uncalled.add(name)

        @functools.wraps(function)
        def record(*args, **kwargs):
            uncalled.discard(name)
            return function(*args, **kwargs)

        return record

    for found in pkgutil.walk_packages(internals.__path__, "shrink.internals."):
        module = importlib.import_module(found.name)
        for name, member in inspect.getmembers(module, inspect.isroutine):
            if member.__module__ == module.__name__ and not name.startswith("_"):
                monkeypatch.setattr(module, name, recorded(member))
    assert "shrink.internals.keras_api.cudnn" in uncalled

    for name, test in inspect.getmembers(test_internals, inspect.isfunction):
        if name.startswith("test_"):
            with pytest.MonkeyPatch.context() as patch:
                fixtures = {
                    "model": test_internals.small_model(),
                    "tmp_path": tmp_path_factory.mktemp("internals"),
                    "monkeypatch": patch,
                }
                test(*(fixtures[fixture] for fixture in inspect.signature(test).parameters))
    assert not uncalled


def private_imports(source):
    """Dotted names from imports, from `import_module`, and from attributes such as `keras.src`."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and node.attr in PRIVATE_PACKAGES:
            names.append(ast.unparse(node))
        elif isinstance(node, ast.Call) and "import" in ast.unparse(node.func):
            names += [ast.unparse(argument).lstrip("f").strip("'") for argument in node.args[:1]]

    def is_private(package, *inner):
        is_hidden = any(part.startswith("_") and not part.endswith("__") for part in inner)
        is_library = package in ("keras", "tf_keras", "tensorflow", "tf")
        return is_library and (is_hidden or not PRIVATE_PACKAGES.isdisjoint(inner[:1]))

    return [name for name in names if is_private(*name.split("."))]


@pytest.mark.parametrize(
    "source",
    [
        "import os, tensorflow.python.eager as eager",
        "def later():\n    from keras import src",
        "from tf_keras.src.engine import base_layer",
        "from tensorflow._api import v2",
        "importlib.import_module(f'keras.src.ops.{name}')",
        "keras.src.backend.cast(x)",
    ],
)
def test_a_private_import_is_found_however_it_is_written(source):
    assert private_imports(source)


def test_no_other_module_imports_a_private_api():
    files = [file for folder in ("shrink", "passes") for file in (ROOT / folder).rglob("*.py")]
    found = {file: private_imports(file.read_text()) for file in files}
    assert {file.parent for file in files if found[file]} == {ROOT / "shrink" / "internals"}


MOVED = """
import importlib, sys
import keras, numpy as np, pytest

for name in (
    "keras.src.applications.convnext",  # for old files
    "keras.src.applications.inception_resnet_v2",
    "keras.src.ops.linalg",
    "tensorflow.python.framework.config",  # for the estimator
    "tensorflow.python.framework.op_callbacks",  # for validation
    "tensorflow.python.eager.execute",
):
    package, _, module = name.rpartition(".")
    delattr(sys.modules[package], module)
    sys.modules[name] = None

import shrink

def check(load):
    model = load("tests/formats/2-every_block.keras")
    saved = np.load("tests/formats/2-every_block.npz")
    tolerance = 0.1 * np.abs(saved["after"] - saved["before"]).max()
    model.train_on_batch(saved["x"], saved["y"])
    np.testing.assert_allclose(model.predict_on_batch(saved["x"]), saved["after"], atol=tolerance)

check(keras.saving.load_model)
from shrink.read.model import load
check(load)

from shrink.internals import keras_io, tf_api
for use in (
    lambda: keras_io.application_layer("LayerScale"),
    tf_api.is_deterministic,
    lambda: importlib.import_module("shrink.internals.tf_graphs"),
):
    pytest.raises(ImportError, use)
"""


def test_a_saved_model_opens_and_trains_after_apis_that_it_does_not_need_have_moved():
    done = subprocess.run([sys.executable, "-c", MOVED], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
