"""What a `BudgetError` offers must work."""

import re

import keras
import pytest
from keras import layers

import shrink

QUICK = {"device": "cpu", "reserve": 0, "validate": False, "verbose": False, "allow": "exact"}


def refusal(model, budget, **options):
    with pytest.raises(shrink.BudgetError) as caught:
        shrink.rewrite(model, budget, **QUICK | options)
    return str(caught.value)


def wide():
    return keras.Sequential([keras.Input((600,)), layers.Dense(600), layers.Dense(1)])


@pytest.mark.filterwarnings("ignore::shrink.ShrinkWarning")
@pytest.mark.parametrize(("budget", "tier"), [("4.2MB", "approximate"), ("1MB", "structural")])
def test_the_gentlest_tier_that_fits_is_named(budget, tier):
    options = {"passes": "lean-update,optimizer-state,low-rank"}
    message = refusal(wide(), budget, **options)
    assert re.findall(r'--allow (\w+), or allow="(\w+)"', message) == [(tier, tier)]
    assert "2 of [600, 600]" in message and "alone take" in message
    assert "batch size of" not in message and "card of" not in message
    small = shrink.rewrite(wide(), budget, **QUICK | options | {"allow": tier})
    assert shrink.report(small).to_dict()["tier"] == tier
    assert shrink.report(small).to_dict()["weights"] == "fresh"


def test_the_batch_and_the_card_that_are_named_fit():
    model = keras.Sequential([keras.Input((2**18, 2)), layers.Dense(64, "tanh"), layers.Dense(1)])
    options = {"device": "gpu", "reserve": None, "passes": "conv-gradients", "batch_size": 64}
    message = refusal(model, "4GB", **options)
    assert "conv-gradients: a GPU's own" in message and "--allow" not in message
    rows, size = re.search(r"batch size of (\d+)\n.*card of (\d+) GB", message).groups()
    shrink.rewrite(model, "4GB", **QUICK | options | {"batch_size": int(rows)})
    shrink.rewrite(model, f"{size}GB", **QUICK | options)
    assert not shrink.estimate(model, "4GB", device="gpu", batch_size=2 * int(rows)).fits


def test_nothing_is_offered_where_nothing_would_fit():
    assert "it fits with" not in refusal(wide(), "1kB", passes="optimizer-state")


def test_an_inference_budget_names_a_tier_and_a_batch():
    stack = [layers.Embedding(100_000, 64), layers.GlobalAvgPool1D()]
    model = keras.Sequential([keras.Input((512,), dtype="int32"), *stack])
    message = refusal(model, "45MB", mode="infer", batch_size=4096)
    assert "--allow approximate" in message and re.search(r"batch size of \d+", message)
