"""Holds a rewritten model against the original: gradients, state, logs and predictions.

Each item is judged by its own size. Where the two differ by more than a float32 step usually
does, both steps run again in float64, which tells rounding from a fault.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shrink.errors import first_line, is_out_of_memory
from shrink.internals import keras_api, keras_fit
from shrink.ir.host_weights import copied_to_host
from shrink.runtime.model import overrides
from shrink.runtime.optimizers import optimizers_of
from shrink.validate.probe import Item, Method, Probe, Record

_TOLERANCE = 1e-4
_FLOAT64_NOISE = 1e-10  # of the largest item of a kind. It covers gradients that are truly zero.
# By whether any layer computes in 16 bits: what rounding may cost in all, of an item and of the
# largest of its kind. One ReLU that turns the other way can cost a small batch that much.
_ROUNDING = {False: (5e-2, 1e-6), True: (2e-1, 1e-2)}
_NOISE_FACTOR = 10
_UNCHANGED = _TOLERANCE / 10  # threads add in any order, so a second run is not quite the same
_KEPT_SHARE = 0.1  # of the room, for values that spare the next scale its run in float64
# A large loss wakes a clipped gradient. In 16 bits, the largest that does not overflow is taken.
_SCALES = {False: (1.0, 2.0**16), True: (2.0**12, 2.0**6, 1.0, 2.0**-6)}


@dataclass
class Comparison:
    error: float | None = None  # the largest relative one
    difference: str | None = None  # what is wrong, if anything
    unchecked: list[str] = field(default_factory=list)  # what could not be compared, and why
    original_failed: bool = False


class _Differs(Exception):
    pass


class _NotComparable(Exception):
    pass


def compare(original: keras.Model, result: keras.Model, batch: Any, *, room: float) -> Comparison:
    """`room` is the bytes that a step in float64 may take. Out-of-memory errors pass through."""
    found = Comparison()
    stages: list[Method] = ["fit"]
    if not overrides(original, "train_step") or overrides(original, "test_step"):
        stages.append("evaluate")
    if overrides(original, "call") or overrides(original, "predict_step"):
        stages.append("predict")
    with (
        copied_to_host([*original.variables, *result.variables]),  # once, and not at every read
        tf.device("CPU:0"),
        keras_fit.sparing_loss_and_metrics(original),
    ):
        batch = tf.nest.map_structure(lambda a: a if a is None else tf.convert_to_tensor(a), batch)
        for stage in stages:
            try:
                error = _MethodCheck(original, result, stage, batch, room).error()
                found.error = max(found.error or 0.0, error)
            except _Differs as differs:
                return Comparison(difference=f"in `{stage}`, {differs}")
            except _NotComparable as reason:
                found.original_failed |= stage == "fit" and reason.__cause__ is not None
                # A step of the user's own may be the only one that takes their batches.
                if stage == "fit" or not (reason.__cause__ and overrides(original, "train_step")):
                    found.unchecked.append(f"`{stage}` was not compared: {reason}.")
                if stage == "fit":
                    return found
    return found


def differing_setting(original: keras.Model, result: keras.Model) -> str | None:
    """The first setting of an optimizer that did not carry over."""

    def settings(optimizer: Any) -> dict[str, Any]:
        inner = getattr(optimizer, "inner_optimizer", None)
        own = {"class": type(optimizer).__name__, **keras_fit.plain_settings(optimizer)}
        own.pop("name", None)
        if inner is not None:
            return own | {f"inner {name}": value for name, value in settings(inner).items()}
        return own | {"learning_rate": keras_fit.learning_rate_setting(optimizer)}

    ours = optimizers_of(result)
    for key, optimizer in optimizers_of(original).items():
        found = settings(ours[key]) if key in ours else {}
        for name, value in settings(optimizer).items():
            if found.get(name) != value:
                return f"its {key} has the {name} {found.get(name)!r}, and not {value!r}"
    return None


class _MethodCheck:
    def __init__(
        self, original: keras.Model, result: keras.Model, stage: Method, batch: Any, room: float
    ) -> None:
        self._original, self._stage, self._batch, self._room = original, stage, batch, room
        layers = keras_api.all_layers(original)
        self._is_narrow = any(str(layer.compute_dtype).endswith("float16") for layer in layers)
        self._theirs = _of_original(lambda: Probe(original, stage, batch))
        self._result = result
        # The items that an earlier scale has settled: that scale, and both values.
        self._passed: dict[Item, tuple[float, np.ndarray, np.ndarray]] = {}

    def error(self) -> float:
        errors: list[float] = []
        ours = None
        for scale in _SCALES[self._is_narrow] if self._stage == "fit" else (1.0,):
            expected = _of_original(lambda: self._theirs.run(self._batch, scale))  # noqa: B023
            gradients = [value for item, value in expected.items() if item.kind == "gradient"]
            if not all(np.isfinite(gradient).all() for gradient in gradients):
                continue
            moves = any(item.kind == "state" for item in expected) and not gradients
            is_idle = not (moves or any(gradient.any() for gradient in gradients))
            if self._stage == "fit" and is_idle and self._original.trainable_weights:
                raise _NotComparable("all of the original's gradients are zero on this batch")
            ours = ours or _of_result(lambda: Probe(self._result, self._stage, self._batch))
            errors.append(self._judge(ours, expected, scale))
            if self._is_narrow:
                break
        if not errors:
            raise _NotComparable("the original's gradients are not finite on this batch")
        return max(errors)

    def _judge(self, ours: Probe, expected: Record, scale: float) -> float:
        found = _of_result(lambda: ours.run(self._batch, scale))
        for one, other, whose in ((expected, found, "the original"), (found, expected, "it")):
            # Rounding decides whether a variable moves at all, so an unmoved one counts as zero.
            other.update({i: 0 * v for i, v in one.items() if i.kind == "state" and i not in other})
            if missing := [item for item in one if item not in other]:
                raise _Differs(f"only {whose} has {missing[0]}")
        sizes = {item: _norm(value) for item, value in expected.items()}
        gaps = {item: _gap(found[item], value) for item, value in expected.items()}
        doubtful = [item for item, gap in gaps.items() if not gap <= _TOLERANCE * sizes[item]]
        errors = {
            item: gap / sizes[item] if gap else 0.0 for item, gap in gaps.items() if sizes[item]
        }
        settled = {i for i in doubtful if self._only_scaled(i, expected[i], found[i], scale)}
        errors |= dict.fromkeys(settled, 0.0)  # the earlier scale has their errors
        if doubtful := [item for item in doubtful if item not in settled]:
            errors |= self._arbitrate(doubtful, ours, found, expected, scale)
            if 2 * sum(expected[item].nbytes for item in doubtful) < _KEPT_SHARE * self._room:
                self._passed = {item: (scale, expected[item], found[item]) for item in doubtful}
        return max(errors.values(), default=0.0)

    def _only_scaled(self, item: Item, theirs: np.ndarray, ours: np.ndarray, scale: float) -> bool:
        """Whether both values are those that have passed, times a power of two, which is exact."""
        if item not in self._passed or theirs.dtype.kind != "f":
            return False
        earlier, *values = self._passed[item]
        factor = (scale / earlier) ** {"gradient": 1, "slices": 2}.get(item.kind, 0)
        pairs = zip((theirs, ours), values, strict=True)
        return all(_gap(now, factor * then) <= _UNCHANGED * _norm(now) for now, then in pairs)

    def _arbitrate(
        self, doubtful: list[Item], ours: Probe, found: Record, expected: Record, scale: float
    ) -> dict[Item, float]:
        again = _of_original(lambda: Probe(self._original, self._stage, self._batch))
        repeated = again.run(self._batch, scale)
        for item in doubtful:
            drift = _gap(repeated.get(item, 0 * expected[item]), expected[item])
            if drift > _TOLERANCE * _norm(expected[item]) + 1e-6 * _largest(expected, item):
                raise _NotComparable(f"the original's own step gives {item} anew each time")
        del repeated
        wide = self._in_float64(ours, doubtful, expected, scale)
        nudged = {} if wide else self._theirs.run(_nudged(self._batch), scale)
        share, floor = _ROUNDING[self._is_narrow]
        errors = {}
        for item in doubtful:
            largest, plain = _largest(expected, item), expected[item]
            if wide:
                truth, exact = wide[0][item], wide[1][item]
                size, noise, gap = _norm(truth), _gap(plain, truth), _gap(exact, truth)
                allowed = _TOLERANCE * size + _FLOAT64_NOISE * largest + noise
                rounding = _gap(found[item], truth)
                most = share * size + _NOISE_FACTOR * noise + floor * largest
                is_large = item.kind in ("gradient", "prediction") and not rounding <= most
                if gap <= allowed and is_large:
                    gap, allowed = rounding, most
            else:  # see how far the original's own step moves with rounding
                size, gap = _norm(plain), _gap(found[item], plain)
                noise = _gap(nudged.get(item, plain), plain)
                allowed = share / 10 * size + _NOISE_FACTOR * noise + floor * largest
            if not gap <= allowed:
                by = f" by {gap / size:.1e}" if size and math.isfinite(gap) else ""
                raise _Differs(f"{item} differs from the original's{by}")
            errors[item] = gap / (size + floor * largest) if gap else 0.0
        return errors

    def _in_float64(
        self, ours: Probe, items: list[Item], expected: Record, scale: float
    ) -> list[Record]:
        """The original's and the result's `items`. Empty if they cannot be had."""
        # The weights, their gradients, and those of the first of the two runs.
        if 6 * sum(value.nbytes for value in expected.values()) > self._room:
            return []
        records = []
        for probe in (self._theirs, ours):
            try:
                record = probe.run(self._batch, scale, wide=True)
            except (tf.errors.OpError, MemoryError):
                return []
            records.append({item: record.get(item, 0 * expected[item]) for item in items})
        return records


def _of_original(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:  # the user's code may raise anything
        if is_out_of_memory(error):
            raise
        raise _NotComparable(f"the original fails here ({first_line(error)})") from error


def _of_result(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _Differs(f"it fails where the original does not ({first_line(error)})") from error


def _norm(array: np.ndarray) -> float:
    if array.dtype.kind in "OSU":
        return 1.0
    flat = np.abs(array).ravel()
    blocks = (flat[start : start + 2**20] for start in range(0, flat.size, 2**20))
    finite = (np.nan_to_num(block.astype(np.float64), posinf=0) for block in blocks)
    return math.sqrt(sum(float(block @ block) for block in finite))


def _gap(found: np.ndarray, expected: np.ndarray) -> float:
    """The norm of the difference. What is not a finite number must be the same in both."""
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape:
        return math.inf
    if expected.dtype.kind in "OSU":
        return 0.0 if np.array_equal(found, expected) else math.inf
    floats = [array.dtype for array in (found, expected) if array.dtype.kind in "fc"]
    kind = np.result_type(*floats, "f4")
    found, expected = (array.astype(kind, copy=False) for array in (found, expected))
    if not np.array_equal(np.isfinite(found), np.isfinite(expected)):
        return math.inf
    with np.errstate(invalid="ignore"):
        return _norm(np.asarray(found - expected))


def _largest(record: Record, like: Item) -> float:
    return max(_norm(value) for item, value in record.items() if item.kind == like.kind)


def _nudged(batch: Any) -> Any:
    """Each number moved by one unit in its last place."""

    def nudge(tensor: Any) -> Any:
        is_float = isinstance(tensor, tf.Tensor) and tensor.dtype in (tf.float32, tf.float64)
        return tf.math.nextafter(tensor, 2 * tensor) if is_float else tensor

    return tf.nest.map_structure(nudge, batch)
