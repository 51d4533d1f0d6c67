"""Runs a function tile by tile, forwards and backwards, with the whole's exact result.

A normalization needs the mean and variance of the whole. They are extra inputs of a tile, and each
level of normalization takes one pass over the tiles to gather them. Backwards, each level takes one
more pass to gather their gradients. With those, each of the n elements x that share a mean receives
(d_mean + 2 d_variance (x - mean)) / n on top of its ordinary gradient.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import keras
import tensorflow as tf

from shrink.errors import ShrinkError
from shrink.internals import tf_api
from shrink.runtime.residuals.saved import Results, block_run, saved
from shrink.runtime.snapshot import (
    Bundle,
    Snapshot,
    after_softmaxes,
    barrier,
    gradients_of,
    ops_made,
)
from shrink.runtime.tiling.grid import Piece, Placement, fold, put, window, zeros_after
from shrink.runtime.tiling.statistics import Moments, Statistic
from shrink.runtime.tiling.windows import Division, size_of

_DRAWS_PER_TILE = 4096  # how far apart the tiles' seeds are

# Given a tile, its inputs and its parts of the moments known so far, returns the outputs (unless a
# moment is missing) and the input of each normalization that it reached.
Body = Callable[
    [Piece, list[Any], Mapping[Statistic, Moments]], tuple[list[Any], dict[Statistic, tf.Tensor]]
]


@dataclass
class Piecewise:
    """One call of `body` over tiles, which is differentiable and keeps only its inputs.

    A tile may be a micro-batch, a spatial window or a chunk of a sequence: `divisions` says which
    axes are cut. The backward pass runs each tile again.
    """

    body: Body
    divisions: Mapping[int, Division]
    input_placements: Sequence[Placement]
    # Tiles of an output are added together along the axes on which it has no place.
    output_placements: Sequence[Placement]
    variables: Sequence[keras.Variable]
    levels: Sequence[Sequence[Statistic]] = ()
    # Overlapping tiles share their seeds: their layers draw by position.
    seeds_differ: bool = True
    moments: dict[Statistic, Moments] = field(default_factory=dict)

    def __call__(
        self, inputs: Sequence[Any], forward: Callable[[], Any] | None = None
    ) -> list[Any]:
        """With `forward`, which gives the outputs at once, only the gradients come in tiles."""
        self._given, self._snapshot = Bundle(inputs), Snapshot(self.variables)
        self._count = math.prod(division.count for division in self.divisions.values())
        self._weights = self._snapshot.watched()
        parts = self._given.parts
        self._wanted = [index for index, part in enumerate(parts) if tf_api.is_watched(part)]
        self._elements: dict[Statistic, tf.Tensor] = {}
        self._saved: Results = {}  # by the forward loop, with the tiles along a new first axis
        with tf_api.unrecorded():
            for level in self.levels:
                self._gather_moments(level)
            if forward:
                results = Bundle(forward())
                outputs = results.parts
            else:
                results, outputs = self._forward()
        floats = [output for output in outputs if output.dtype.is_floating]
        sources = [*(parts[index] for index in self._wanted), *self._weights.values()]

        def backward(*incoming: tf.Tensor | None) -> list[tf.Tensor | None]:
            gradients = self._backward(*incoming)
            if tf_api.is_recording():  # by an outer tape
                with tf_api.unrecorded():
                    gradients = [g if g is None else tf.identity(g) for g in gradients]
                read = [*sources, *(g for g in incoming if isinstance(g, tf.Tensor))]
                tf_api.record_gradient([g for g in gradients if g is not None], read, _refuse)
            return gradients

        tf_api.record_gradient(floats, sources, backward)
        return results.rebuild(outputs)

    def _cut(self, number: Any, parts: Sequence[tf.Tensor]) -> tuple[Piece, list[tf.Tensor]]:
        tile = Piece(self.divisions, number)
        placements = _for_parts(self._given, self.input_placements)
        return tile, [tile.take(*pair) for pair in zip(parts, placements, strict=True)]

    def _moments_in(self, tile: Piece) -> dict[Statistic, Moments]:
        return {
            statistic: (statistic.part(tile, mean), statistic.part(tile, variance))
            for statistic, (mean, variance) in self.moments.items()
        }

    def _run(
        self,
        tile: Piece,
        parts: Sequence[tf.Tensor],
        moments: Mapping[Statistic, Moments] | None = None,
        given: Results | None = None,
    ) -> tuple[Bundle, dict[Statistic, tf.Tensor]]:
        moments = moments or self._moments_in(tile)
        self._rebuilt = self._given.rebuild(parts)
        seeds = self._seeds(tile.number if self.seeds_differ else 0)
        with self._snapshot.scope(seeds), block_run(given, nested=False) as self._made:
            outputs, normalized = self.body(tile, self._rebuilt, moments)
        return Bundle(outputs), normalized

    def _seeds(self, number: Any) -> dict[int, tf.Tensor]:
        return {
            key: seed + tf.cast(number, seed.dtype) * tf.constant([0, _DRAWS_PER_TILE], seed.dtype)
            for key, seed in self._snapshot.seeds.items()
        }

    def _gather_moments(self, level: Sequence[Statistic]) -> None:
        def step(number: tf.Tensor, totals: list[Any]) -> list[Any]:
            tile, parts = self._cut(number, self._given.parts)
            _, normalized = self._run(tile, parts)
            return [
                statistic.merge(total, tile, normalized[statistic])
                for statistic, total in zip(level, totals, strict=True)
            ]

        def gather() -> list[tf.Tensor]:
            return list(tf.nest.flatten(fold(self._count, step, [each.zeros() for each in level])))

        # A checkpointed segment around this loop gathers them in its first run only.
        found = saved(tuple(statistic.layer for statistic in level), gather)
        totals = (found[start : start + 3] for start in range(0, len(found), 3))
        for statistic, (elements, mean, squares) in zip(level, totals, strict=True):
            self._elements[statistic] = elements
            self.moments[statistic] = (mean, squares / elements)

    def _forward(self) -> tuple[Bundle, list[tf.Tensor]]:
        # Only the shapes of this first run are used, so the graph optimiser drops it.
        results, _ = self._run(*self._cut(0, self._given.parts))
        self._given.follow_masks(self._rebuilt)
        placements = _for_parts(results, self.output_placements)

        def step(number: tf.Tensor, carried: Any) -> Any:
            tile, parts = self._cut(number, self._given.parts)
            made = self._run(tile, parts)[0].parts
            wholes = [
                tile.add(whole, tile.keep_owned(part, placement), placement)
                for whole, part, placement in zip(carried[0], made, placements, strict=True)
            ]
            return wholes, [
                [
                    put(*pair, [number])
                    for pair in zip(stack, _stacked(self._made[key]), strict=True)
                ]
                for key, stack in zip(keys, carried[1], strict=True)
            ]

        after = [*self._given.parts, *(variance for _, variance in self.moments.values())]
        wholes = [
            zeros_after(part, {axis: extent.size for axis, extent in placement.items()}, after)
            for part, placement in zip(results.parts, placements, strict=True)
        ]
        keys = list(self._made)
        stacks = [
            [zeros_after(part, {0: self._count}, after) for part in _stacked(self._made[key])]
            for key in keys
        ]
        wholes, stacks = fold(self._count, step, (wholes, stacks))
        outputs = [tf.identity(whole) for whole in wholes]
        self._saved = dict(zip(keys, stacks, strict=True))
        self._snapshot.commit(self._seeds(self._count))
        return results, outputs

    def _backward(self, *incoming: tf.Tensor | None) -> list[tf.Tensor | None]:
        held = barrier([*incoming, *self._given.parts])
        gradients, parts = held[: len(incoming)], held[len(incoming) :]
        moment_gradients: dict[Statistic, Moments] = {}
        for level in reversed(self.levels):
            moment_gradients |= self._gather_moment_gradients(
                level, parts, gradients, moment_gradients
            )
        placements = _for_parts(self._given, self.input_placements)
        placements = [placements[index] for index in self._wanted] + [{}] * len(self._weights)
        connected: list[bool] = []

        def step(number: tf.Tensor, totals: list[tf.Tensor]) -> list[tf.Tensor]:
            tile, cut = self._cut(number, parts)
            sources = [*(cut[index] for index in self._wanted), *self._weights.values()]
            found = self._backpropagate(tile, cut, sources, gradients, moment_gradients)
            connected[:] = [gradient is not None for gradient in found]
            return [
                total if gradient is None else tile.add(total, tf.convert_to_tensor(gradient), at)
                for total, gradient, at in zip(totals, found, placements, strict=True)
            ]

        awaited = (*gradients, *tf.nest.flatten(list(moment_gradients.values())))
        after = [gradient for gradient in awaited if isinstance(gradient, tf.Tensor)]
        sources = [*(parts[index] for index in self._wanted), *self._weights.values()]
        totals = fold(self._count, step, [zeros_after(source, after=after) for source in sources])
        return [total if used else None for total, used in zip(totals, connected, strict=True)]

    def _gather_moment_gradients(
        self,
        level: Sequence[Statistic],
        parts: Sequence[tf.Tensor],
        gradients: Sequence[tf.Tensor | None],
        later: Mapping[Statistic, Moments],
    ) -> dict[Statistic, Moments]:
        owners = [statistic for statistic in level for _ in self.moments[statistic]]

        def step(number: tf.Tensor, totals: list[tf.Tensor]) -> list[tf.Tensor]:
            tile, cut = self._cut(number, parts)
            moments = self._moments_in(tile)
            sources = [moment for statistic in level for moment in moments[statistic]]
            found = self._backpropagate(tile, cut, sources, gradients, later, moments)
            return [
                total if gradient is None else total + statistic.whole(tile, gradient)
                for total, gradient, statistic in zip(totals, found, owners, strict=True)
            ]

        zeros = [tf.zeros_like(moment) for statistic in level for moment in self.moments[statistic]]
        totals = fold(self._count, step, zeros)
        return dict(zip(level, zip(totals[::2], totals[1::2], strict=True), strict=True))

    def _backpropagate(
        self,
        tile: Piece,
        parts: Sequence[tf.Tensor],
        sources: list[tf.Tensor],
        gradients: Sequence[tf.Tensor | None],
        moment_gradients: Mapping[Statistic, Moments],
        moments: Mapping[Statistic, Moments] | None = None,
    ) -> list[Any]:
        given = {
            key: [_unstacked(each, tile.number) for each in stack]
            for key, stack in self._saved.items()
        }
        with tf.GradientTape(watch_accessed_variables=False) as tape, ops_made("Softmax") as made:
            tape.watch(sources)
            results, normalized = self._run(tile, parts, moments, given)
            targets = [tf.identity(part) for part in results.parts]
            normalized = {key: tf.identity(normalized[key]) for key in moment_gradients}
        placed = zip(targets, _for_parts(results, self.output_placements), strict=True)
        floats = [(target, at) for target, at in placed if target.dtype.is_floating]
        seeds = [
            (target, tile.keep_owned(tile.take(tf.convert_to_tensor(gradient), at), at))
            for (target, at), gradient in zip(floats, gradients, strict=True)
            if gradient is not None
        ]
        for statistic, received in moment_gradients.items():
            x, mean = normalized[statistic], self.moments[statistic][0]
            gradient = statistic.input_gradient(tile, x, mean, self._elements[statistic], received)
            seeds.append((x, gradient))
        incoming = after_softmaxes(made, [gradient for _, gradient in seeds])
        return list(gradients_of(tape, zip((t for t, _ in seeds), incoming, strict=True), sources))


def _stacked(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [tensor[None] for tensor in tensors]


def _unstacked(stack: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
    sizes = [size_of(stack, axis) for axis in range(1, stack.shape.rank)]
    return tf.squeeze(window(stack, [number, *[0] * len(sizes)], [1, *sizes]), 0)


def _refuse(*_: Any) -> NoReturn:
    """The loops of a backward pass work in place, which a tape would follow wrongly."""
    raise ShrinkError(
        "A gradient of a gradient cannot be taken through micro-batches, tiles or chunks. Take it "
        "in the model's own `train_step`, where shrink sees it, or rewrite with passes='recompute'."
    )


def _for_parts(bundle: Bundle, placements: Sequence[Placement]) -> list[Placement]:
    """Masks and logits lie where their tensor does."""
    return [placements[owner] for owner in bundle.owners]
