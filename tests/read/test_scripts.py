"""A training script where a builder was expected, and whether a builder's weights are trained."""

import io

import keras
import numpy as np
import pytest

from shrink.errors import InputError
from shrink.options import Options
from shrink.progress import progress
from shrink.read.frontend import read_job
from shrink.read.model import open_model

OPENING = """
import argparse, pathlib, keras, numpy as np

def net(length, width=2):
    stack = [keras.layers.Dense(width), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((length, 2)), *stack])
    model.compile("sgd", "mse")
    return model

def data(length):
    return np.ones((32, length, 2), "float32"), np.ones((32, length, 1), "float32")

def mark(_):
    pathlib.Path(__file__).with_name("started").touch()

STARTED = [keras.callbacks.LambdaCallback(on_train_begin=mark)]
"""
MAIN = "\nif __name__ == '__main__':\n  main()"
FIT = "fit(*data(4), callbacks=STARTED)"


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "train.py").write_text(OPENING + body)
        return tmp_path / "train.py"

    return write


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (f"def main():\n  net(4).{FIT}{MAIN}", "unclear what builds"),
        (f"def train():\n  net(4).{FIT}{MAIN}", "returns nothing"),
        (f"def main():\n  net(4).{FIT}\nmain()", "unclear what builds"),
        (f"a, b = net(4), net(4)\nhistory = a.{FIT}", "unclear what builds"),
        (
            "parser = argparse.ArgumentParser()\nparser.add_argument('rows')\n"
            "parser.parse_args()\nnet(4).train_on_batch(*data(4))",
            "SystemExit",
        ),
        ("model = net(8192, 256)\nmodel.fit(*data(8192), callbacks=STARTED)", "needs over 271 MB"),
    ],
)
def test_a_script_that_gives_no_model_points_to_run_before_it_trains(
    script, body, fault, monkeypatch
):
    monkeypatch.setenv("TF_CPU_BFC_MEM_LIMIT_IN_MB", "100")
    path, fit = script(body), keras.Model.fit
    with pytest.raises(InputError, match=rf"(?s)`shrink run \S*train.py`.*{fault}") as caught:
        open_model(path)
    assert "Fix it" not in str(caught.value)
    assert not path.with_name("started").exists() and keras.Model.fit is fit


def test_a_scaler_does_not_make_a_file_a_training_script(script):
    body = "def build():\n  import sklearn_like\n  sklearn_like.Scaler().fit(data(4)[0])"
    with pytest.raises(InputError, match="Fix it") as caught:
        open_model(script(body + "\n  return net(4)"))
    assert "shrink run" not in str(caught.value)


def test_a_program_whose_training_is_in_another_file_is_told_of_run(script):
    with pytest.raises(InputError, match=r"unclear.*If it is a training script, use `shrink run"):
        open_model(script(f"def main():\n  import loops\n  loops.train(net(4)){MAIN}"))


def test_a_script_that_trains_and_leaves_a_model_opens(script):
    log = io.StringIO()
    with progress(True, log):
        opened = open_model(script(f"model = net(4, 2048)\nmodel.{FIT}"))
    assert int(opened.model.optimizer.iterations) == 1 and opened.is_untrained is False
    assert "shrink run" in log.getvalue() and "shrink run" in str(opened.notes)


@pytest.mark.parametrize(
    ("width", "line", "is_untrained"),
    [
        (2, "pass", True),
        (2048, "pass", True),
        (2048, "model(data(4)[0])", True),
        (2048, "model.predict_on_batch(data(4)[0])", True),
        (2048, "model.weights[0].assign(np.ones((2, 2048)))", False),
        (2, "model.train_on_batch(*data(4))", False),
    ],
)
def test_only_a_builder_that_changes_its_weights_gives_trained_ones(
    script, width, line, is_untrained
):
    path = script(f"def build():\n  model = net(4, {width})\n  {line}\n  return model")
    job = read_job(path, Options(device="cpu"))
    assert job.is_untrained is is_untrained and "shrink run" not in str(job.notes)


def test_a_model_from_elsewhere_is_untrained_while_its_biases_are_zero():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    assert read_job(model, Options(device="cpu")).is_untrained
    model.weights[1].assign(np.full(2, 0.1))
    assert not read_job(model, Options(device="cpu")).is_untrained
