"""Files that a released shrink saved must open, whole, for ever."""

from pathlib import Path

import numpy as np
import pytest

import shrink
from shrink.runtime.model import plan_of
from shrink.runtime.plan import FORMAT, Plan
from tests.formats import classes  # noqa: F401, which registers them
from tests.passes import decoders  # noqa: F401

FILES = sorted(Path(__file__).parent.glob("*.keras"))


def test_every_version_has_files():
    assert {int(file.name.split("-")[0]) for file in FILES} == set(range(1, FORMAT + 1))


@pytest.mark.filterwarnings("error:.*layer:shrink.ShrinkWarning")  # the plan must still match them
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_saved_model_answers_and_goes_on_training_as_it_did(file):
    model, saved = shrink.load(file), np.load(file.with_suffix(".npz"))
    assert plan_of(model) != Plan() and int(model.optimizer.iterations) > 0
    tolerance = 0.1 * np.abs(saved["after"] - saved["before"]).max()
    np.testing.assert_allclose(model.predict_on_batch(saved["x"]), saved["before"], atol=tolerance)
    model.train_on_batch(saved["x"], saved["y"])
    np.testing.assert_allclose(model.predict_on_batch(saved["x"]), saved["after"], atol=tolerance)


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(ValueError, match="Upgrade shrink"):
        Plan.from_config({**Plan().to_config(), "format": FORMAT + 1})
