"""How much memory a step may take now: the budget, less the reserve and what else is held."""

import dataclasses
import gc
from dataclasses import dataclass
from typing import Any

import keras
import psutil

from shrink import card, process_memory
from shrink.automatic import lossy
from shrink.automatic.batches import bytes_on_device
from shrink.automatic.switch import Settings
from shrink.estimator.profiles import default_reserve
from shrink.internals import deferred
from shrink.ir.host_weights import is_on_host
from shrink.runtime.memory.allowance import variable_bytes
from shrink.runtime.plan import StepKind

_SLACK = 0.02  # of the budget. The reserve covers so much.


@dataclass(frozen=True)
class Room:
    budget: int
    reserve: int
    held: int  # by other models, data sets and tensors
    gpu: card.Card | None

    @property
    def limit(self) -> int:
        return self.budget - self.reserve - self.held

    @property
    def slack(self) -> int:
        """A change in what is held that calls for no new plan."""
        return int(min(_SLACK * self.budget, self.reserve))

    def within(self, limit: float) -> "Room":
        return dataclasses.replace(self, held=self.held + max(self.limit - int(limit), 0))


def room_for(model: keras.Model, kind: StepKind, batch: Any, settings: Settings) -> Room:
    gpu = card.in_sight() if card.holds_gpu() else None
    if card.holds_gpu():
        most = card.resolve_budget(None, gpu) if gpu or not settings.budget else settings.budget
    else:
        most = card.cpu_cap_bytes() or psutil.virtual_memory().total
    budget = min(settings.budget or most, most)  # the step runs here, and on no other card
    reserve = settings.options.reserve_bytes
    if reserve is None:
        reserve = default_reserve("gpu" if card.holds_gpu() else "cpu", budget, gpu)
    if kind == "train":
        own = process_memory.own_bytes(model) + lossy.eight_bit_bytes(model)
    else:
        weights = filter(deferred.has_value, model.variables)
        own = sum(variable_bytes(weight) for weight in weights if not is_on_host(weight))
    own += bytes_on_device(batch)
    if not card.holds_gpu():  # a capped CPU pads large tensors, and its reserve allows for that
        own += min(own, reserve) // 2
    room = Room(budget, reserve, 0, gpu)
    if in_use() - own > room.slack:
        gc.collect()  # a model that the script has dropped waits for this
    return dataclasses.replace(room, held=max(in_use() - own, 0))


def in_use() -> int:
    """What this process holds on its device. 0 on a CPU that has no cap."""
    if card.holds_gpu():
        return card.allocated_bytes()
    return card.allocated_bytes("CPU:0") if card.cpu_cap_bytes() else 0
