"""Random models, written as people write them, through `rewrite` and against plain Keras."""

import os

import numpy as np
import pytest

import shrink
from tests.differential.cases import ROWS, Case

FIRST, _, LAST = os.environ.get("SHRINK_TEST_CASES", "0-11").partition("-")


def rewritten(case):
    """The gentlest plan for a random share of the peak, or else the smallest."""
    rng, batch = case.rng, next(case.batches())
    validate = rng.random() < 0.1  # planned for a GPU, so that no worker has to start
    device = "gpu" if validate else rng.choice(["cpu", "gpu"])
    options = {"batch_size": ROWS, "data": batch, "device": device, "jit_compile": False}
    found = shrink.estimate(case.model, **options)
    resident = sum(found.parts[part] for part in ("weights", "optimizer", "batch"))
    budget = resident + rng.uniform(0.45, 0.95) * (found.peak_bytes - resident)
    options |= {"allow": "exact", "passes": case.passes, "reserve": 0, "verbose": False}
    try:
        return shrink.rewrite(case.model, int(budget), **options, validate=validate)
    except shrink.BudgetError as error:
        if error.smallest_bytes >= found.peak_bytes:
            pytest.skip("every pass declined")
        return shrink.rewrite(case.model, error.smallest_bytes, **options, validate=False)


def assert_same_logs(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name] == pytest.approx(value, rel=2e-3, abs=1e-5), name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(int(FIRST), int(LAST or FIRST) + 1))
def test_a_rewrite_trains_evaluates_and_predicts_as_plain_keras_does(seed, record_property):
    plain, case = Case(seed).model, Case(seed)
    case.model.set_weights(start := plain.get_weights())
    plain.run_eagerly = True  # which saves tracing it
    small = rewritten(case)
    report = shrink.report(small).to_dict()
    print(case.features, [each["summary"] for each in report["passes"]])
    record_property("passes", ",".join(each["name"] for each in report["passes"]))
    assert isinstance(small, type(case.model)) and report["tier"] == "exact"
    doubts = ("An earlier plan", "The result was not held")
    assert not [text for text in (*report["notes"], *report["warnings"]) if text.startswith(doubts)]

    for batch in case.batches():
        expected, found = (m.train_on_batch(*batch, return_dict=True) for m in (plain, small))
        assert_same_logs(found, expected)
    changes = [after - before for after, before in zip(plain.get_weights(), start, strict=True)]
    for weight, change, before in zip(small.weights, changes, start, strict=True):
        rounding = 1e-6 * (np.linalg.norm(before) + 1)
        gap = np.linalg.norm(weight.numpy() - before - change)
        assert gap <= 3e-3 * np.linalg.norm(change) + rounding, weight.path

    if seed % 2:  # each takes a trace of its own
        assert_same_logs(*(m.test_on_batch(*batch, return_dict=True) for m in (small, plain)))
    else:
        found, expected = (m.predict(batch[0], ROWS, verbose=0) for m in (small, plain))
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-4)
