"""An install into a live notebook. Each case runs in a process of its own."""

import importlib.metadata
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from packaging.requirements import Requirement

from shrink.errors import InputError
from shrink.read.model import open_model

ROOT = Path(__file__).parents[1]


def run(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


TRAIN = """
import sys
import keras, numpy as np
before = set(sys.modules)
import shrink

stack = [keras.layers.Dense(256, "relu") for _ in range(3)]
model = keras.Sequential([keras.Input((8,)), *stack, keras.layers.Dense(1)])
model.compile("sgd", "mse")
peak = shrink.estimate(model, batch_size=4096).peak_bytes
small = shrink.rewrite(model, peak // 2, batch_size=4096, reserve=0, verbose=False)
report = shrink.report(small)
assert report.to_dict()["passes"] and report.to_dict()["validation"]["steps"]
assert str(report) and report.to_html()
small.fit(np.ones((8, 8)), np.ones(8), verbose=0, callbacks=[shrink.MemoryWatch(verbose=False)])
small.save(sys.argv[1])
shrink.strip(shrink.load(sys.argv[1]))
# An install may have replaced protobuf's files since Keras loaded its own share of them.
print([name for name in sys.modules.keys() - before if name.startswith("google.protobuf")])
"""


def test_training_imports_nothing_that_an_install_can_break(tmp_path):
    # Workers inherit these, and a caught ImportError would still leave the mark.
    for name in ("onnx", "onnxruntime", "tf2onnx", "tf_keras"):
        mark = f"open({str(tmp_path / name)!r} + '.imported', 'w').close()\nraise ImportError\n"
        (tmp_path / f"{name}.py").write_text(mark)
    late = run(TRAIN, tmp_path / "model.keras", PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}")
    assert not list(tmp_path.glob("*.imported"))
    assert late.strip() == "[]"


EXPORT = """
import google.protobuf, keras, pytest, shrink

model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
with pytest.raises(shrink.ExportError, match="gencode.*Install shrink again"):
    shrink.export_onnx(model, "unwritten.onnx")
google.protobuf.__version__ = "4.0.1"
for call in (
    lambda: shrink.export_onnx(model, "unwritten.onnx"),
    lambda: shrink.rewrite(model, "1GB", mode="infer", verbose=False),
    lambda: shrink.estimate(model, mode="infer"),
):
    with pytest.raises(shrink.ExportError, match=r"protobuf 4\\.0\\.1.*restart the runtime"):
        call()
"""


def test_an_onnx_that_refuses_the_loaded_protobuf_asks_for_a_restart(tmp_path):
    (tmp_path / "onnx.py").write_text(
        "from google.protobuf import runtime_version as v\n"
        "v.ValidateProtobufRuntimeVersion(v.Domain.PUBLIC, v.MAJOR, v.MINOR + 1, 0, '', 'onnx')\n"
    )
    run(EXPORT, PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}")


REFUSALS = """
import pydoc, pytest, shrink

pydoc.render_doc(shrink)
for name in ("rewrite", "estimate", "load", "report", "strip", "export_onnx", "MemoryWatch"):
    call = getattr(shrink, name)
    with pytest.raises(shrink.InputError, match=MESSAGE):
        call("model.keras")
"""


def test_another_back_end_gets_one_error_that_says_how_to_switch():
    # Keras's NumPy back end imports JAX, so the back end is only renamed here.
    start = "import keras\nkeras.config.backend = lambda: 'jax'\n"
    start += "MESSAGE = \"is 'jax'. Restart Python.*KERAS_BACKEND\"\n"
    stock = "with pytest.raises(shrink.InputError, match=MESSAGE):\n"
    stock += "    keras.saving.load_model('tests/formats/2-every_block.keras')\n"
    stock += "import sys\nassert 'shrink.internals.keras_api' not in sys.modules\n"
    run(start + REFUSALS + stock)


def test_before_keras_is_imported_the_back_end_can_be_switched_without_a_restart():
    switch = "import os\nos.environ['KERAS_BACKEND'] = 'tensorflow'\n"
    switch += "assert shrink.load('tests/formats/2-converted.keras').built\n"
    run("MESSAGE = \"is 'torch'. Set os.environ\"\n" + REFUSALS + switch, KERAS_BACKEND="torch")


OLD_FILES = """
import sys
sys.modules["tf_keras"] = None
import numpy as np
from shrink.read.model import open_model

expected = np.load(sys.argv[1])
for path in sys.argv[2:]:
    opened = open_model(path)
    np.testing.assert_allclose(opened.model(expected["x"]), expected["y"], atol=1e-5)
    assert opened.warnings == opened.notes[-1:]
    print(*opened.warnings)
"""


def matching_tf_keras():
    return f'"tf-keras=={tf.__version__.rpartition(".")[0]}.*"'


def test_old_files_open_without_tf_keras_and_say_what_was_left_out(tmp_path):
    stack = [tf_keras.layers.Dense(3, "hard_sigmoid"), tf_keras.layers.BatchNormalization()]
    old, x = tf_keras.Sequential([tf_keras.Input(4), *stack]), np.eye(4, dtype="float32")
    np.savez(tmp_path / "expected.npz", x=x, y=old(x))
    paths = [tmp_path / name for name in ("old.h5", "old.keras", "saved_model")]
    for path in paths:
        old.save(path)
    notes = run(OLD_FILES, tmp_path / "expected.npz", *paths).splitlines()
    assert len(notes) == len(paths)
    assert all("not verified" in note and matching_tf_keras() in note for note in notes)


def test_a_pruned_model_without_its_library_names_what_to_install(tmp_path, monkeypatch):
    old = tf_keras.Sequential([tf_keras.Input(4), tf_keras.layers.Dense(3)])
    old.save(tmp_path / "old.h5")
    dense = old.to_json()
    monkeypatch.setitem(sys.modules, "tf_keras", None)
    with pytest.raises(InputError, match="pip install tensorflow-model-optimization") as caught:
        open_model(pruned(dense, tmp_path), weights=tmp_path / "old.h5")
    assert matching_tf_keras() in str(caught.value)


def pruned(text, folder):
    config = json.loads(text)
    layers = config["config"]["layers"]
    layers[-1] = {"class_name": "PruneLowMagnitude", "config": {"name": "p", "layer": layers[-1]}}
    (folder / "pruned.json").write_text(json.dumps(config))
    return folder / "pruned.json"


def test_no_dependency_of_a_user_needs_a_tensorflow_of_its_own():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = map(Requirement, project["dependencies"])
    for name in (each.name for each in wanted if not each.marker or each.marker.evaluate()):
        needs = map(Requirement, importlib.metadata.requires(name) or ())
        plain = {each.name for each in needs if not each.marker or each.marker.evaluate()}
        assert not plain & {"tensorflow", "tf-keras", "tf_keras"}, name
