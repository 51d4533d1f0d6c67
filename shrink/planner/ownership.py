"""Which pass made which part of a schedule, for the report and for finding a pass at fault."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from shrink.runtime.plan import Block, Schedule

Part = TypeVar("Part", Block, Schedule)


def flatten(blocks: tuple[Block, ...]) -> Iterator[Block]:
    for block in blocks:
        yield block
        yield from flatten(block.inner)


def passes_of(schedule: Schedule) -> frozenset[str]:
    return frozenset(schedule.owners).union(*(block.owners for block in flatten(schedule.blocks)))


def only(schedule: Schedule, names: Collection[str]) -> Schedule:
    """The part of `schedule` that these passes made."""

    def kept(blocks: tuple[Block, ...]) -> Iterator[Block]:
        for block in blocks:
            if any(name in names for name in block.owners):
                yield _reset(block, names, inner=tuple(kept(block.inner)))
            else:
                yield from kept(block.inner)

    return _reset(schedule, names, blocks=tuple(kept(schedule.blocks)))


def _reset(part: Part, names: Collection[str], **changes: Any) -> Part:
    """With the fields that other passes than `names` set at their defaults."""
    defaults: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(part)}
    others = [
        field for name, fields in part.owners.items() if name not in names for field in fields
    ]
    owners = {name: fields for name, fields in part.owners.items() if name in names}
    return dataclasses.replace(part, owners=owners, **{f: defaults[f] for f in others}, **changes)
