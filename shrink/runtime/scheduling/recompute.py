"""Gradient checkpointing: layers keep no activations, and run again in the backward pass."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import tf_api
from shrink.runtime.residuals.saved import block_run
from shrink.runtime.snapshot import (
    Bundle,
    Scope,
    Snapshot,
    after_softmaxes,
    auxiliary_losses_in,
    barrier,
    gradients_of,
    ops_made,
    pending_filter_gradients,
)


def recompute(
    function: Callable[[list[Any]], list[Any]],
    inputs: Sequence[Any],
    layers: Sequence[keras.Layer],
    variables: Sequence[keras.Variable],
    *,
    commit: bool = True,
    kept: Collection[Hashable] = (),
) -> list[Any]:
    """`function(inputs)`, which calls `layers`, with only `inputs` kept for the backward pass.

    Both runs start from the same snapshot, so they draw the same random masks. The layers' state
    changes once, or not at all without `commit`. The second run takes over what the first has
    `saved`: small results, and the large ones that are `kept`.
    """
    given, snapshot = Bundle(inputs), Snapshot(variables)
    weights = snapshot.watched()
    frozen = {k: v for k, v in snapshot.values.items() if k not in weights and v.shape.rank > 1}
    wanted = [index for index, part in enumerate(given.parts) if tf_api.is_watched(part)]

    def run(
        tensors: list[Any], replaced: Mapping[int, tf.Tensor]
    ) -> tuple[Bundle, list[tf.Tensor], Scope]:
        with snapshot.scope(replaced) as scope:
            results = Bundle(function(tensors))
        return results, [tf.identity(part) for part in results.parts + scope.losses], scope

    def backward(*incoming: tf.Tensor | None) -> list[Any]:
        # Holding back the inputs and seeds keeps this run from starting early, or from being
        # merged with the first. XLA would also keep what it made of the frozen weights.
        fixed = snapshot.seeds | (frozen if tf_api.tracing_for_xla() else {})
        large = {place: results for place, results in first.items() if place[0] in kept}
        held = [incoming, given.parts, list(fixed.values()), list(large.values())]
        flat = tf.nest.flatten(held)
        gated = barrier([*flat, *pending_filter_gradients()])[: len(flat)]
        incoming, parts, values, results = tf.nest.pack_sequence_as(held, gated)
        fixed = dict(zip(fixed, values, strict=True))
        known = {**first, **dict(zip(large, results, strict=True))}
        sources = [*(parts[index] for index in wanted), *weights.values()]
        with tf.GradientTape(watch_accessed_variables=False) as tape, ops_made("Softmax") as made:
            tape.watch(sources)
            with block_run(known, kept):
                _, again, _ = run(given.rebuild(parts), fixed)
        gradients = after_softmaxes(made, incoming)
        return barrier(gradients_of(tape, zip(_floats(again), gradients, strict=True), sources))

    with tf_api.unrecorded(), block_run(kept=kept) as first:
        tensors = given.rebuild(given.parts)
        results, outputs, scope = run(tensors, {})
    if commit:
        snapshot.commit(snapshot.changes(scope))
    given.follow_masks(tensors)
    sources = [*(given.parts[index] for index in wanted), *weights.values()]
    tf_api.record_gradient(_floats(outputs), sources, backward)
    losses = outputs[len(results.parts) :]
    for (layer, _), loss in zip(auxiliary_losses_in(scope, layers), losses, strict=True):
        keras.Layer.add_loss(layer, loss)
    return results.rebuild(outputs)


def _floats(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [tensor for tensor in tensors if tensor.dtype.is_floating]
