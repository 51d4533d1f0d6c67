"""Limits the solver to one size of micro-batch, for questions that do not need them all."""

from collections.abc import Callable, Iterable
from typing import Any, cast

from shrink.pass_api.costs import LayerProfile
from shrink.pass_api.passes import running
from shrink.pass_api.schedules import BlockOption, ScheduleOptions, StepCosts, StepOption
from shrink.planner.placement import Proposals


def fewest_rows(profile: LayerProfile, proposals: Proposals, approximate: bool) -> tuple[int, int]:
    """The least that the layers see at once in a step with blocks, and how many sizes there are."""
    steps = [StepOption(profile.batch_size, len(profile.high.nodes), profile.update_copies)]
    for name, options in proposals.items():
        with running(name):
            steps = [form for step in steps for form in (step, *options.steps(profile, step))]
    sizes = {s.rows for s in steps if s.with_blocks and s.schedule.is_approximate == approximate}
    return min(sizes, default=profile.batch_size), len(sizes)


def with_blocks_at(proposals: Proposals, rows: int) -> Proposals:
    """The same options, but with blocks only where the layers see `rows` at once."""
    return {name: cast(ScheduleOptions, _At(options, rows)) for name, options in proposals.items()}


class _At:
    def __init__(self, options: ScheduleOptions, rows: int) -> None:
        self._options, self._rows = options, rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._options, name)

    def blocks(self, costs: StepCosts, start: int, stop: int) -> Iterable[BlockOption]:
        return self._options.blocks(costs, start, stop) if costs.rows == self._rows else ()

    def blocks_around(
        self, costs: StepCosts, start: int, stop: int, inner: Callable[[], Any]
    ) -> Iterable[BlockOption]:
        is_wanted = costs.rows == self._rows
        return self._options.blocks_around(costs, start, stop, inner) if is_wanted else ()
