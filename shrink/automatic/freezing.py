"""Which layers Keras would take as frozen for a batch.

Keras reads `trainable` when it traces a step, and a later change shows only in its next trace.
GAN loops rely on that. A new plan needs a new trace, which must see what Keras's has seen.
"""

import contextlib
from collections.abc import Iterator

import keras

from shrink.automatic.batches import BatchShape
from shrink.internals import keras_api, keras_fit

# The `trainable` of each layer and each variable of a model.
Flags = tuple[tuple[keras.Layer | keras.Variable, bool], ...]
_Pattern = tuple[tuple[int | None, ...], ...]


class Frozen:
    """The flags at one moment. Equal flags make equal objects."""

    def __init__(self, model: keras.Model) -> None:
        parts = (*keras_api.all_layers(model), *model.weights)
        self._flags: Flags = tuple((part, part.trainable) for part in parts)
        self._key = frozenset(id(part) for part, trainable in self._flags if not trainable)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frozen) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        changed = [(part, then) for part, then in self._flags if part.trainable != then]
        try:
            for part, then in changed:
                _set(part, then)
            yield
        finally:
            for part, then in changed:
                _set(part, not then)


def _set(part: keras.Layer | keras.Variable, trainable: bool) -> None:
    if isinstance(part, keras.Layer):
        keras_api.set_own_trainable(part, trainable)
    else:
        part.trainable = trainable


class KerasTraces:
    """Follows `tf.function`, which traces anew with every size left free that has varied."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._traces: list[tuple[str, _Pattern, Frozen]] = []

    @property
    def latest(self) -> Frozen:
        return self._traces[-1][2] if self._traces else Frozen(self._model)

    def frozen_for(self, shape: BatchShape, *, is_one_trace: bool) -> Frozen:
        """`is_one_trace` is for a step that Keras traces over the iterator, and not a batch."""
        if is_one_trace and self._traces:
            return self.latest
        pattern: _Pattern = shape.shapes
        for layout, known, frozen in self._traces:
            if layout == shape.layout and [*map(len, known)] == [*map(len, shape.shapes)]:
                if _common(known, shape.shapes) == known:
                    return frozen
                pattern = _common(known, pattern)
        self._traces.append((shape.layout, pattern, Frozen(self._model)))
        return self.latest


def _common(first: _Pattern, second: _Pattern) -> _Pattern:
    pairs = (zip(*pair, strict=True) for pair in zip(first, second, strict=True))
    return tuple(tuple(a if a == b else None for a, b in pair) for pair in pairs)


def was_frozen_since_its_trace(model: keras.Model) -> bool:
    """For a model that trained before shrink was turned on: whether it trains other weights now."""
    optimizer = getattr(model, "optimizer", None)
    if model.train_function is None or optimizer is None or not optimizer.built:
        return False
    then, now = keras_fit.optimized_variables(optimizer), model.trainable_weights
    return set(map(id, then)) != set(map(id, now))
