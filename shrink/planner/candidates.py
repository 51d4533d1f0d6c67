"""The schedules worth trying for one version of a model, from the options that passes give."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from shrink.pass_api.costs import Chain, LayerProfile, Spans
from shrink.pass_api.passes import running
from shrink.pass_api.schedules import ParetoPoint, StepOption
from shrink.planner.ownership import passes_of
from shrink.planner.placement import Placement, Proposals
from shrink.runtime.plan import Schedule

# Every pass must pay for itself, so that none is applied where another alone would do.
_PASS_SURCHARGE = 1.02


@dataclass(frozen=True)
class Candidate:
    """A schedule with its predicted cost, which only an estimate of its traced step confirms."""

    schedule: Schedule
    working_bytes: float  # beyond what is resident
    seconds: float
    passes: frozenset[str] = frozenset()  # whose options were chosen


def list_candidates(
    profile: LayerProfile, proposals: Proposals, approximate: bool, whole_step: bool = True
) -> list[Candidate]:
    """The first has no option of any pass. The others are all `approximate`, or all exact.

    Without `whole_step`, they only have blocks, which hold in the user's own loop too.
    """
    low, high = (_under_passes(chain, proposals) for chain in (profile.low, profile.high))
    as_it_is, profile = profile, dataclasses.replace(profile, low=low, high=high)
    plain = StepOption(profile.batch_size, len(high.nodes), profile.update_copies)
    steps = [plain]
    for name, options in proposals.items() if whole_step else ():
        with running(name):
            steps = [form for step in steps for form in (step, *options.steps(profile, step))]
    # Forms of the step whose layers cost the same share a solver.
    placement_for = functools.cache(functools.partial(Placement, profile, proposals))

    def candidates(step: StepOption) -> Iterator[Candidate]:
        copies = 1 if step.accumulates else step.update_copies
        placement = placement_for(step.rows, copies, step.pinned)
        spans = placement.costs.spans
        if step.stop and step.with_blocks:
            points = placement.solver.pareto_front(0, step.stop)
        else:
            peak = spans.plain(0, step.stop).peak if step.stop else 0
            points = [ParetoPoint(peak, spans.seconds(0, step.stop), ())]
        for overhead in step.overheads:
            points = overhead(placement.costs, step, points)
        for peak, seconds, blocks in points:
            schedule = dataclasses.replace(step.schedule, blocks=blocks)
            passes = passes_of(schedule)
            yield Candidate(schedule, peak, seconds * _PASS_SURCHARGE ** len(passes), passes)

    (first,) = candidates(dataclasses.replace(plain, with_blocks=False))
    others = [
        _with_constant_fields(candidate, proposals)
        for step in steps
        if step.schedule.is_approximate == approximate
        for candidate in candidates(step)
        if candidate.passes and candidate.seconds <= profile.slowest * first.seconds
    ]
    if alone := frozenset(name for name, options in proposals.items() if options.stands_alone):
        lone = _with_constant_fields(dataclasses.replace(first, passes=alone), proposals)
        return [_without_passes(as_it_is), *([] if approximate else [lone]), *others]
    if not others or any(options.is_baseline for options in proposals.values()):
        return [_with_constant_fields(first, proposals), *others]
    return [first, *others]


def _without_passes(profile: LayerProfile) -> Candidate:
    chain = profile.at(profile.batch_size)
    spans = Spans(chain, [profile.update_copies * node.weight_gradients for node in chain.nodes])
    count = len(chain.nodes)
    return Candidate(Schedule(), spans.plain(0, count).peak, spans.seconds(0, count))


def _under_passes(chain: Chain, proposals: Proposals) -> Chain:
    nodes = chain.nodes
    for name, options in proposals.items():
        with running(name):
            nodes = [options.node_cost(index, cost) for index, cost in enumerate(nodes)]
    return dataclasses.replace(chain, nodes=nodes)


def _with_constant_fields(candidate: Candidate, proposals: Proposals) -> Candidate:
    schedule = candidate.schedule
    for name, options in proposals.items():
        with running(name):
            fields = options.fields_for(candidate.schedule)
        schedule = schedule.changed_by(name, **fields) if fields else schedule
    return dataclasses.replace(candidate, schedule=schedule)
