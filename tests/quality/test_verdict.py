import ml_dtypes
import numpy as np
import pytest

from shrink.quality.scoring import Score
from shrink.quality.verdict import decide, drift

ONES = np.ones(4, "float32")


def verdicts(outputs=ONES, expected=ONES, scores=()):
    """In training, and in an export."""
    pair = tuple(Score("loss", value, False) for value in scores) or None
    return [
        decide([outputs], [expected], pair, 0.01, inputs="4 rows", strict=strict)
        for strict in (False, True)
    ]


@pytest.mark.parametrize(
    ("case", "in_training", "in_export"),
    [
        ({"scores": (1, 1.009), "outputs": 2 * ONES}, True, True),
        ({"scores": (1, 1.011)}, False, False),
        ({"scores": (1, np.nan)}, False, False),
        ({"scores": (1, 1.0100005)}, True, False),
        ({"scores": (np.nan, np.nan)}, True, False),
        ({"scores": (np.nan, np.nan), "outputs": np.nan * ONES}, False, False),
        ({"outputs": 1.04 * ONES}, True, True),
        ({"outputs": 1.06 * ONES}, True, False),
        ({"outputs": np.inf * ONES}, False, False),
        ({"outputs": np.nan * ONES}, False, False),
    ],
)
def test_training_and_export_differ_only_in_doubtful_cases(case, in_training, in_export):
    assert [verdict.passed for verdict in verdicts(**case)] == [in_training, in_export]


def test_only_a_score_is_reported_as_quality():
    for verdict in verdicts(scores=(1, 2)):
        assert verdict.quality == {"metric": "loss", "before": 1, "after": 2}
    for verdict in verdicts(1.5 * ONES):
        assert verdict.quality is None and verdict.output_drift == pytest.approx(0.5)
        assert "not measured" in verdict.summary


def test_drift_is_that_of_the_worst_output_whatever_its_type():
    masked, words = np.array([2, -np.inf]), np.array(["a", "b"], object)
    assert drift([ONES, 1.5 * masked], [ONES, masked]) == pytest.approx(0.5)
    assert drift([np.array([1, 2, 3, 900])], [np.array([1, 2, 3, 4])]) == 0.25
    assert drift([words[::-1]], [words]) == 1
    half = ONES.astype(ml_dtypes.bfloat16)
    assert drift([(1.25 * ONES).astype(half.dtype)], [half]) == pytest.approx(0.25)
