"""The recorded plans that are quick to make. `make golden` checks them all."""

import pytest

from tests.golden import plans

QUICK = [
    "denoiser-gpu-exact",
    "denoiser-gpu-float16",
    "long_signal-gpu-any",
    "long_attention-gpu-exact",
    "big_softmax-gpu-exact",
    "photograph-gpu-exact",
    "text_classifier-gpu-any",
]


def test_every_setting_is_recorded():
    assert {file.stem for file in plans.FOLDER.glob("*.json")} == plans.SETTINGS.keys()


@pytest.mark.parametrize("name", QUICK)
def test_the_plan_is_the_recorded_one(name):
    assert plans.plan(name) == plans.recorded(name)
