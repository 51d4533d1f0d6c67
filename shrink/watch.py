"""A callback that logs peak memory, and warns when memory keeps growing."""

import gc
import itertools
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import keras
import psutil
import tensorflow as tf

from shrink.card import allocated_bytes
from shrink.runtime.model import plan_of
from shrink.sizes import format_size, parse_size

# Counting Python's objects takes a tenth of a second, so the gap between counts keeps growing.
_FIRST_GAP, _SPACING = 3, 1.25
_INTERVALS = 4  # growth is steady when it goes on through this many
_LEAST_TENSOR_BYTES = 1000  # per step; keeping each step's loss is harmless
_LEAST_UNEXPLAINED_BYTES = 16e6  # per interval; allocators grow a little by themselves


@dataclass(frozen=True)
class _Census:
    """What the process holds after some step."""

    step: int
    graphs: int
    operations: int
    variables: int
    tensor_bytes: Counter[str]  # by shape
    device_bytes: int
    process_bytes: int

    @property
    def all_tensor_bytes(self) -> int:
        return self.tensor_bytes.total()

    def exceeds(self, other: "_Census") -> bool:
        counts = ("graphs", "operations", "variables", "all_tensor_bytes", "device_bytes")
        return any(getattr(self, name) > getattr(other, name) for name in counts)


class MemoryWatch(keras.callbacks.Callback):
    """Logs each epoch's peak against the budget, and warns of steady growth with its likely cause.

    Pass it to `fit`, or call `step()` after each step of your own loop and `end_epoch()` after
    each epoch. `budget` defaults to that of a rewritten model. `peaks` holds each epoch's peak in
    bytes, and `warnings` what it has warned of. It resets TensorFlow's peak counter every epoch.
    """

    def __init__(self, budget: str | int | None = None, *, verbose: bool = True) -> None:
        super().__init__()
        self.budget = None if budget is None else parse_size(budget)
        self.verbose = verbose
        self.peaks: list[int] = []
        self.warnings: list[str] = []
        self._causes: set[str] = set()
        self._steps = 0
        self._next_census = _FIRST_GAP
        self._censuses: list[_Census] = []
        self._process_peak = 0

    def step(self) -> None:
        """Record that one more step has run."""
        self._steps += 1
        self._process_peak = max(self._process_peak, _process_bytes())
        if self._steps < self._next_census:
            return
        self._next_census = max(self._steps + _FIRST_GAP, int(self._steps * _SPACING))
        census = _take_census(self._steps)
        if not self._censuses or census.exceeds(self._censuses[-1]):
            gc.collect()  # slower still, so only where garbage could pass for growth
            census = _take_census(self._steps)
        self._censuses = [*self._censuses[-_INTERVALS:], census]
        if len(self._censuses) > _INTERVALS:
            self._diagnose()

    def end_epoch(self) -> int:
        """Log and return the peak since the last epoch, in bytes."""
        on_device = _device_bytes("peak")
        peak = on_device or max(self._process_peak, _process_bytes())
        self.peaks.append(peak)
        self._reset_peaks()
        budget = self.budget or _planned_budget(self.model)
        line = f"peak {format_size(peak)}"
        if not on_device:
            line += " for the whole process (TensorFlow keeps no count for this device)"
        if budget:
            line += f", budget {format_size(budget)}"
        if self.verbose:
            print(f"\nMemoryWatch: epoch {len(self.peaks)}, {line}")
        if budget and on_device > budget:
            self._warn("budget", f"Memory is over the budget: {line}.")
        return peak

    def on_train_begin(self, logs: Any = None) -> None:
        self._reset_peaks()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.step()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        peak = self.end_epoch()
        if logs is not None:
            logs["peak_bytes"] = peak

    def _reset_peaks(self) -> None:
        self._process_peak = 0
        for device in _counted_devices():
            tf.config.experimental.reset_memory_stats(device)

    def _diagnose(self) -> None:
        if rate := self._growth("graphs"):
            self._warn(
                "retracing",
                f"Memory is growing: retracing adds {rate:.2g} graphs a step. Make each "
                "tf.function once, outside the loop, and pass it tensors rather than Python "
                "numbers. For changing shapes, give it reduce_retracing=True.",
            )
        elif rate := self._growth("operations"):
            self._warn(
                "operations",
                f"Memory is growing: {rate:.0f} operations are added to a graph on every step. "
                "Build each operation (an embedding lookup, say) once, before the loop.",
            )
        elif rate := self._growth("variables"):
            self._warn(
                "variables",
                f"Memory is growing: {rate:.2g} new variables are kept on every step. Make "
                "layers, models and optimizers once, before the loop.",
            )
        elif (rate := self._growth("all_tensor_bytes")) >= _LEAST_TENSOR_BYTES:
            gained = self._censuses[-1].tensor_bytes - self._censuses[0].tensor_bytes
            self._warn(
                "tensors",
                f"Memory is growing: {format_size(rate)} of tensors are kept on every step, most "
                f"of shape {gained.most_common(1)[0][0]}, probably in a list. Keep float(loss) or "
                "tensor.numpy() instead.",
            )
        elif not self._causes - {"budget"}:
            for name, place in (("device_bytes", "device"), ("process_bytes", "host")):
                if rate := self._growth(name, _LEAST_UNEXPLAINED_BYTES):
                    self._warn(
                        place,
                        f"Memory is growing by {format_size(rate)} a step on the {place}. Look "
                        "for a list of arrays, or a data set's cache.",
                    )
                    break

    def _growth(self, name: str, least: float = 1) -> float:
        """The growth per step, or 0 if it has paused or is levelling off."""
        rates = []
        for before, after in itertools.pairwise(self._censuses):
            rise = getattr(after, name) - getattr(before, name)
            if rise < least:
                return 0.0
            rates.append(rise / (after.step - before.step))
        return float(rates[-1]) if rates[-1] >= rates[0] / 3 else 0.0

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self._causes:
            self._causes.add(cause)
            self.warnings.append(message)
            warnings.warn(message, RuntimeWarning, stacklevel=4)


def _planned_budget(model: Any) -> int | None:
    plan = plan_of(model)
    return plan.allowance.budget_bytes if plan and plan.allowance else None


def _take_census(step: int) -> _Census:
    # An instance refers to its class. `gc.get_objects` would also hand over the tuples that
    # other threads are still building, and break them.
    kinds = {kind for base in (tf.Graph, tf.Tensor, tf.Variable) for kind in _family(base)}
    found = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
    graphs = [each for each in found if isinstance(each, tf.Graph)]
    tensor_bytes: Counter[str] = Counter()
    for each in found:
        if isinstance(each, tf.Tensor) and not tf.is_symbolic_tensor(each):
            tensor_bytes[str(each.shape)] += (each.shape.num_elements() or 0) * each.dtype.size
    return _Census(
        step=step,
        graphs=len(graphs),
        operations=sum(graph.version for graph in graphs),
        variables=sum(isinstance(each, tf.Variable) for each in found),
        tensor_bytes=tensor_bytes,
        device_bytes=_device_bytes("current"),
        process_bytes=_process_bytes(),
    )


def _family(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(each for child in children for each in _family(child))]


def _counted_devices() -> list[str]:
    """The cards, or else the CPU if its allocator keeps count."""
    if cards := tf.config.list_logical_devices("GPU"):
        return [card.name for card in cards]
    return ["CPU:0"] if allocated_bytes("CPU:0", "peak") else []


def _device_bytes(figure: Literal["current", "peak"]) -> int:
    return max((allocated_bytes(name, figure) for name in _counted_devices()), default=0)


def _process_bytes() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))  # less the pages of mapped files
