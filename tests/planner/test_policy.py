import math

import pytest

from shrink.pass_api.rewrites import Alternatives, Rewrite
from shrink.passes._loops import loop_sizes
from shrink.planner.candidates import Candidate
from shrink.planner.choice import Choice
from shrink.planner.policy import TierPolicy
from shrink.planner.search import Trial, search
from shrink.runtime.plan import Schedule

LOOP = frozenset({"loop"})
SHARES = {"half": ("approximate", [0.5]), "rank": ("structural", [0.8, 0.4, 0.2, 0.1])}


class Numbers:
    """A model of 1,000 bytes. Schedules reach 400 at twice the time, and 300 at five times."""

    def names(self, tier):
        return [name for name, (own, _) in SHARES.items() if own == tier]

    def alternatives(self, stack, name):
        tier, shares = SHARES[name]
        return Alternatives([Rewrite(name, tier, (), "", {"share": share}) for share in shares])

    def has_approximate_schedules(self):
        return False

    def resident_bytes(self, stack):
        return 0

    def schedule(self, stack, approximate, limit):
        share = math.prod(rewrite.settings["share"] for rewrite in stack)
        points = [(share * peak, time) for peak, time in ((1000, 1), (400, 2), (300, 5))]
        peak, time = next((point for point in points if point[0] <= limit), points[-1])
        return Choice(stack, Candidate(Schedule(), peak, time), peak, time, time)


@pytest.mark.parametrize(
    ("limit", "allow", "max_slowdown", "shares", "slowdown"),
    [
        (1000, "structural", 3, [], 1),
        (500, "structural", 3, [], 2),
        (300, "structural", 3, [0.5], 2),
        (300, "structural", 6, [], 5),
        (300, "exact", 3, [], 5),
        (150, "structural", 3, [0.5], 5),
        (100, "structural", 3, [0.2], 2),
        (25, "structural", 3, [0.1, 0.5], 2),
    ],
)
def test_the_gentlest_tier_that_fits_wins(limit, allow, max_slowdown, shares, slowdown):
    choice = TierPolicy(Numbers(), limit, allow, max_slowdown).choose()
    assert [rewrite.settings["share"] for rewrite in choice.stack] == shares
    assert choice.slowdown == slowdown


@pytest.mark.parametrize("allow", ["exact", "approximate", "structural"])
def test_the_smallest_plan_is_where_fitting_ends(allow):
    least = TierPolicy(Numbers(), 0, allow, 3).smallest().peak_bytes
    assert TierPolicy(Numbers(), least, allow, 3).choose().tier == allow
    assert TierPolicy(Numbers(), least - 1, allow, 3).choose() is None


def test_a_tier_whose_harshest_plan_is_hopeless_is_not_searched():
    searched = []

    class Counting(Numbers):
        def schedule(self, stack, approximate, limit):
            searched.append([rewrite.name for rewrite in stack])
            return super().schedule(stack, approximate, limit)

    def may_fit(stack, approximate, limit):
        return Numbers().schedule(stack, approximate, limit).peak_bytes <= limit

    assert TierPolicy(Counting(), 10, "structural", 3, may_fit).choose() is None and not searched
    assert TierPolicy(Counting(), 25, "structural", 3, may_fit).choose().slowdown == 2
    assert searched and all("rank" in names for names in searched)


@pytest.mark.parametrize("limit", [300, 25])
def test_of_alternatives_that_save_alike_the_first_is_taken_until_it_is_refused(limit):
    kinds = ["preferred", "fallback"]

    class WithFallback(Numbers):
        def alternatives(self, stack, name):
            if name != "half":
                return super().alternatives(stack, name)
            rewrites = [Rewrite(name, "approximate", (), kind, {"share": 0.5}) for kind in kinds]
            return Alternatives(rewrites, descending=False, fallbacks=True)

    planner = TierPolicy(WithFallback(), limit, "structural", 3)
    assert planner.choose().stack[-1].summary == "preferred"
    kinds.remove("preferred")
    assert planner.choose().stack[-1].summary == "fallback"


@pytest.mark.parametrize("bias", [0.6, 1, 1.7])
def test_the_search_corrects_wrong_predictions_with_few_estimates(bias):
    candidates = [Candidate(Schedule(), 1000, 1)]
    candidates += [Candidate(Schedule((), n), 10 * n, 100 / n, LOOP) for n in range(1, 50)]
    tried = []

    def estimate(candidate):
        tried.append(candidate)
        factor = bias if candidate.passes else 1
        return Trial(candidate, 100 + candidate.working_bytes * factor, candidate.seconds)

    found = search(candidates, estimate, 100, 300)
    assert 270 <= found.peak_bytes <= 300 and len(tried) <= 5


def test_where_estimates_are_costly_the_search_gives_up_a_little_speed_to_miss_less():
    candidates = [Candidate(Schedule(), 1000, 1)]
    candidates += [Candidate(Schedule((), n), 10 * n, 1.5 - n / 200, LOOP) for n in range(1, 50)]

    def run(costly):
        tried = []

        def estimate(candidate):
            tried.append(candidate)
            peak = 150 + 0.6 * candidate.working_bytes if candidate.passes else 1000
            return Trial(candidate, peak, candidate.seconds)

        return search(candidates, estimate, 0, 350, costly=costly), len(tried)

    (thorough, many), (quick, few) = run(False), run(True)
    assert few < many and quick.peak_bytes <= 350 and quick.seconds <= 1.04 * thorough.seconds


@pytest.mark.parametrize("total", [1, 2, 7, 24, 1148])
def test_loop_sizes_are_smaller_than_the_whole_and_go_down_to_one(total):
    sizes = loop_sizes(total)
    assert all(0 < size < total for size in sizes) and sizes[-1:] == [1] * (total > 1)
