"""However a random graph is written, it gets the flat graph's savings, and takes its steps."""

import os

import numpy as np
import pytest

import shrink
from tests.differential import written

FIRST, _, LAST = os.environ.get("SHRINK_TEST_CASES", "0-5").partition("-")
OPTIONS = {"batch_size": written.ROWS, "device": "gpu", "jit_compile": False, "reserve": 0}
EXACT = {"allow": "exact", "validate": False, "verbose": False, **OPTIONS}


def peak_of(model):
    return shrink.report(model).to_dict()["after"]["peak_bytes"]


@pytest.mark.filterwarnings("error::shrink.ShrinkWarning", "ignore::UserWarning:keras")
@pytest.mark.parametrize("seed", range(int(FIRST), int(LAST or FIRST) + 1))
def test_a_wrapped_graph_comes_within_15_percent_of_the_flat_one(seed):
    (flat, expected), batch = written.build(seed), written.batch(seed)
    model, weights = written.build(seed, written.FORMS[seed % 3], raw=seed % 2)
    start = [weight.numpy() for weight in expected]
    for weight, value in zip(weights, start, strict=True):
        weight.assign(value)
    before = shrink.estimate(flat, **OPTIONS).peak_bytes
    try:
        reached = peak_of(shrink.rewrite(flat, before // 3, **EXACT))
    except shrink.BudgetError as error:
        reached = error.smallest_bytes
    assert 1.15 * reached < before  # or there would be nothing to reach
    small = shrink.rewrite(model, int(1.15 * reached), data=batch, **EXACT)
    assert shrink.report(small).to_dict()["passes"] and peak_of(small) <= 1.15 * reached

    flat.run_eagerly = True  # which saves tracing it
    flat.train_on_batch(*batch), small.train_on_batch(*batch)
    for found, wanted, old in zip(weights, expected, start, strict=True):
        change, rounding = np.linalg.norm(wanted - old), 1e-6 * (np.linalg.norm(old) + 1)
        assert np.linalg.norm(found - wanted) <= 1e-3 * change + rounding, found.path
