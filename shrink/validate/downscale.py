"""The size at which the original and its rewrite can both run on this machine, in seconds."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from shrink import card
from shrink.errors import InputError
from shrink.estimator.profiles import profile_for
from shrink.estimator.simulate import Simulation
from shrink.estimator.step import batch_bytes, profile_of, resident_bytes
from shrink.ir.shapes import output_shapes
from shrink.ir.workload import Workload
from shrink.planner.ownership import flatten
from shrink.read.shapes import with_input_shapes
from shrink.runtime.plan import Block, Schedule

_COMFORTABLE_BYTES = 3e9
_COMFORTABLE_SECONDS = 5
_BRIEF_SECONDS = 0.5  # where samples are resized anyway, and the schedule runs each one whole
_CPU_SCRATCH = 3  # by which the CPU's kernels can multiply a GPU's working memory
_SMALLEST_SIDE = 32


@dataclass(frozen=True)
class TrialSize:
    workload: Workload
    schedule: Schedule
    comparable: bool  # the original can run too
    room: float  # bytes that are left beside its step
    full_size_fits: bool = False  # however long it takes
    notes: list[str] = dataclasses.field(default_factory=list)


def host_room() -> float:
    return float(0.6 * psutil.virtual_memory().available)


def room_here() -> float:
    """For a step in this process, whose CPU allocator may be capped."""
    if (cap := card.cpu_cap_bytes()) is None:
        return host_room()
    left = cap - card.allocated_bytes("CPU:0")
    return float(min(host_room(), 0.6 * left))


def affordable(
    workload: Workload, schedule: Schedule, before: Simulation, peak_after: int, room: float
) -> TrialSize | None:
    """None where not even the rewrite can run in `room` bytes."""
    resident = resident_bytes(workload) - batch_bytes(workload)
    fixed = sum(before.parts[part] for part in ("weights", "optimizer"))
    working = (before.peak_bytes - fixed) * (_CPU_SCRATCH if workload.device == "gpu" else 1)
    cpu = profile_for("cpu", jit_compile=False)
    slower = profile_of(workload).flops_per_second / cpu.flops_per_second
    smallest = workload
    for smallest in _smaller(workload):
        share = _elements(smallest) / _elements(workload)
        is_resized = smallest.input_shapes != workload.input_shapes
        most = (
            _BRIEF_SECONDS if is_resized and not _cuts_samples(schedule) else _COMFORTABLE_SECONDS
        )
        quick = before.seconds * slower * share < most
        if quick and working * share < min(_COMFORTABLE_BYTES, room / 3):
            break
    share = _elements(smallest) / _elements(workload)
    # The comparison holds both steps' gradients.
    needed = 2 * before.parts["weights"] + working * share
    if smallest is not workload:
        schedule = _scaled(schedule, workload, smallest)
    if needed > room and peak_after * share + resident > room:
        return None
    notes = []
    if smallest is not workload:
        shapes = ", ".join(str((smallest.batch_size, *shape)) for shape in smallest.input_shapes)
        notes.append(f"The arithmetic was checked at a reduced size, on a batch of shape {shapes}.")
    full_size_fits = 2 * before.parts["weights"] + working < room
    return TrialSize(smallest, schedule, needed <= room, room - needed, full_size_fits, notes)


def _cuts_samples(schedule: Schedule) -> bool:
    blocks = flatten(schedule.blocks)
    return bool(schedule.head_rows) or any(any(each.tile) or each.length for each in blocks)


def _elements(workload: Workload) -> int:
    return workload.batch_size * sum(map(math.prod, workload.input_shapes))


def _smaller(workload: Workload) -> Iterator[Workload]:
    """Fewer rows first, and then smaller samples where no weight depends on their size."""
    yield workload
    while workload.batch_size > 3 and workload.model.inputs[0].shape[0] is None:
        workload = dataclasses.replace(workload, batch_size=max(3, workload.batch_size // 4))
        yield workload
    while workload.own_step is None and (halved := _halved(workload)):
        workload = halved
        yield workload


def _halved(workload: Workload) -> Workload | None:
    def half(side: int) -> int:  # a multiple of 32 survives the poolings of a U-Net
        return max(side // 2 // _SMALLEST_SIDE * _SMALLEST_SIDE, min(side, _SMALLEST_SIDE))

    shapes = tuple(
        (*map(half, shape[:-1]), shape[-1]) if len(shape) > 1 else tuple(map(half, shape))
        for shape in workload.input_shapes
    )
    if shapes == workload.input_shapes:
        return None
    try:
        model = with_input_shapes(workload.model, shapes)
        outputs = output_shapes(model, shapes)
    except (InputError, ValueError):
        return None
    old_outputs = output_shapes(workload.model, workload.input_shapes)
    targets = tuple(
        (
            tuple(b if size == a else size for size, a, b in zip(shape, old, new, strict=False))
            + shape[len(old) :],
            dtype,
        )
        for (shape, dtype), old, new in zip(
            workload.target_specs or (), old_outputs, outputs, strict=False
        )
    )
    return dataclasses.replace(
        workload, model=model, input_shapes=shapes, target_specs=targets or None, weight_specs=None
    )


def _scaled(schedule: Schedule, full: Workload, reduced: Workload) -> Schedule:
    """The same blocks, with loops that still run several times on the smaller batch."""
    rows = reduced.batch_size / full.batch_size
    side = min(
        new / old for new, old in zip(reduced.input_shapes[0], full.input_shapes[0], strict=True)
    )

    def scale(size: int | None, factor: float) -> int | None:
        return size and math.ceil(size * factor)

    def block(old: Block) -> Block:
        return dataclasses.replace(
            old,
            inner=tuple(map(block, old.inner)),
            rows=scale(old.rows, rows),
            tile=tuple(scale(size, side) for size in old.tile),
            length=scale(old.length, side),
        )

    return dataclasses.replace(
        schedule,
        blocks=tuple(map(block, schedule.blocks)),
        micro_rows=scale(schedule.micro_rows, rows),
        head_rows=scale(schedule.head_rows, rows * side),
    )
