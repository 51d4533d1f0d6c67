import keras
import pytest

import shrink
from shrink import card
from shrink.errors import InputError
from shrink.estimator.profiles import default_reserve
from shrink.worker import run_in_worker
from tests import dry_gpu
from tests.test_cli import shrink_json

needs_card = pytest.mark.skipif(not card.has_gpu(), reason="needs an NVIDIA card")


MIB = 2**20


def tensorflows_pool(mebibytes, capability):
    environment = dry_gpu.environment(mebibytes, capability)
    return run_in_worker("shrink.card:own_pool_bytes", environment=environment)


@pytest.mark.parametrize(("name", "capability"), [("GTX 1650", 75), ("GeForce rtx-3060", 86)])
def test_a_named_card_is_given_no_more_than_tensorflow_takes_of_it(name, capability):
    named = card.named(name)
    real = tensorflows_pool(named.total_bytes // MIB, capability)
    assert real - 100 * MIB < card.pool_for(card.resolve_budget(None, named), named) <= real


@pytest.mark.parametrize(("name", "capability"), [("T4", 75), ("GTX 1060", 61)])
def test_a_budget_a_little_above_a_named_card_gets_only_its_pool(name, capability):
    named = card.named(name)
    real = tensorflows_pool(named.total_bytes // MIB, capability)
    assert card.pool_for(int(1.09 * named.total_bytes), named) <= real


def test_without_a_card_the_newest_of_that_size_is_assumed_and_more_is_never_less():
    assert card.pool_for(4 * 10**9, None) <= tensorflows_pool(4 * 10**9 // MIB, 86)
    pools = [card.pool_for(n * 10**8, None) for n in range(10, 200)]
    assert pools == sorted(pools) and 8e9 - pools[70] > 1800 * MIB


def test_a_card_names_the_budget_and_the_device():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    found = shrink.estimate(model, card="RTX 3060").to_dict()
    assert (found["budget_bytes"], found["device"], found["fits"]) == (8 * 2**30, "gpu", True)
    with pytest.raises(InputError, match="RTX 4060"):
        shrink.rewrite(model, card="Voodoo 2")


def test_a_budget_beyond_the_card_in_sight_is_for_another_one():
    here = card.Card("GTX 1650", 4096 * MIB, 7, 2900 * MIB)
    assert card.pool_for(4 * 2**30, here) <= 2900 * MIB < card.pool_for(8 * 10**9, here)
    assert not card.alerts(4 * 2**30, here) and "another card" in card.alerts(8 * 10**9, here)[0]


def test_a_limited_pool_is_used_and_named_and_so_is_a_named_card_that_is_too_small():
    limited, budget = card.Card("T4", 15095 * MIB, 7, 1024 * MIB), 16 * 10**9
    assert 850 * MIB < budget - default_reserve("gpu", budget, limited) < 1024 * MIB
    assert "memory_limit" in card.alerts(budget, limited)[0]
    assert "another card" in card.alerts(budget, card.named("GTX 1650"))[0]


@pytest.mark.skipif(card.has_gpu(), reason="needs a machine without a card")
@pytest.mark.parametrize("budget", [None, "auto"])
def test_with_neither_a_card_nor_a_budget_it_asks_for_one(budget):
    with pytest.raises(InputError, match="Give a size"):
        shrink.rewrite(keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]), budget)


@pytest.mark.gpu
@needs_card
def test_a_plan_is_measured_on_the_card_under_a_cap(tmp_path):
    stack = [keras.layers.Conv2D(64, 3, activation="relu") for _ in range(4)]
    keras.Sequential([keras.Input((256, 256, 1)), *stack]).save(tmp_path / "model.keras")
    report = shrink_json("model.keras", "--budget", "2GB", "--batch-size", "64", cwd=tmp_path)
    assert report["passes"] and report["validation"]["device"] == "gpu"
    assert 0 < report["validation"]["measured_peak_bytes"] < 2e9
