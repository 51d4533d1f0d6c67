"""Runs one layer along its sequence axis in chunks: attention, recurrence, frames."""

import functools
import inspect
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from shrink.internals import keras_api
from shrink.runtime.analysis.graph import Node
from shrink.runtime.analysis.stock import is_stock
from shrink.runtime.analysis.traits import Traits
from shrink.runtime.plan import Block
from shrink.runtime.residuals.softmax import attention, is_long
from shrink.runtime.scheduling.recompute import recompute
from shrink.runtime.tiling.grid import Piece, indices, reshape_leading
from shrink.runtime.tiling.piecewise import Piecewise
from shrink.runtime.tiling.windows import Extent, Size, divide, larger, size_of, smaller

_RECURRENT: tuple[type, ...] = (layers.LSTM, layers.GRU, layers.SimpleRNN)
_RECURRENT += (layers.ConvLSTM1D, layers.ConvLSTM2D, layers.ConvLSTM3D)
MOST_STRETCHES = 12  # each chunk of a recurrent layer is traced on its own


@dataclass(frozen=True)
class _Chunked:
    """One call of a layer in a chunk block."""

    length: int
    count: int  # of a recurrent layer's chunks, where the number of steps is free
    variables: Sequence[keras.Variable]
    training: bool | None
    is_lean: bool


def chunk_kind(node: Node) -> str | None:
    """What the node's layer can be cut into: "queries", "steps", "frames", or None."""
    layer = node.operation
    if not is_stock(layer) or getattr(layer, "activity_regularizer", None) is not None:
        return None
    if "call" in vars(layer):
        return None
    if type(layer) is layers.MultiHeadAttention:
        config = layer.get_config()
        plain = not (config.get("use_gate") or config.get("sliding_window"))
        one_axis = tuple(config["attention_axes"]) == (1,) and len(node.outputs) == 1
        return "queries" if plain and one_axis else None
    if type(layer) is layers.Bidirectional:
        halves = (layer.forward_layer, layer.backward_layer)
        args, kwargs = node.arguments
        has_state = len(keras.tree.flatten(args)) > 1 or kwargs.get("initial_state") is not None
        simple = not (layer.return_state or has_state)
        return "steps" if simple and all(map(_is_recurrent, halves)) else None
    if type(layer) is layers.TimeDistributed:
        return "frames"
    return "steps" if _is_recurrent(layer) else None


def may_chunk(node: Node, traits: Traits) -> bool:
    is_pure = traits.replayable and not (traits.auxiliary_loss or traits.gathers)
    return traits.independent and is_pure and chunk_kind(node) is not None


def _is_recurrent(layer: Any) -> bool:
    return type(layer) in _RECURRENT and not layer.stateful and layer.activity_regularizer is None


def run_chunked(
    node: Node,
    values: MutableMapping[int, Any],
    block: Block,
    variables: Sequence[keras.Variable],
    training: bool | None,
    *,
    is_lean: bool,
) -> None:
    layer, mode = node.operation, node.is_training(training)
    how = _Chunked(block.length or 1, block.count or MOST_STRETCHES, variables, mode, is_lean)
    args, kwargs = node.bind(values)
    kwargs.pop("training", None)
    given = inspect.signature(layer.call).bind(*args, **kwargs).arguments
    runners: dict[Any, Any] = {"queries": _attention, "steps": _recurrence, "frames": _frames}
    results = runners[chunk_kind(node)](layer, how, **given)
    values.update(zip(node.outputs, keras.tree.flatten(results), strict=True))


def _along_time(
    function: Callable[[Piece, list[Any]], Any],
    how: _Chunked,
    inputs: list[Any],
    cut: list[bool],
    *,
    reads_outputs: bool = False,
) -> Any:
    placement = {1: Extent(size_of(inputs[0], 1))}
    return Piecewise(
        lambda chunk, parts, _: ([function(chunk, parts)], {}),
        {1: divide(placement.values(), how.length)},
        [placement if is_cut else {} for is_cut in cut],
        [placement],
        how.variables,
        reads_outputs=reads_outputs,
    )(inputs)[0]


def _frames(layer: Any, how: _Chunked, inputs: Any, mask: Any = None) -> Any:
    def run(_: Piece, parts: list[Any]) -> Any:
        frames, kept = parts
        if frames.shape[1] is not None:
            return layer(frames, mask=kept, training=how.training)
        # Keras's loop over a free number of frames counts the rows instead. So frames become rows.
        folded = [None if t is None else reshape_leading(t, [-1], 2) for t in parts]
        keras_api.set_mask(*folded)
        output = layer.layer(folded[0], training=how.training)
        output = reshape_leading(output, [size_of(frames, 0), size_of(frames, 1)], 1)
        keras_api.set_mask(output, kept)
        return output

    return _along_time(run, how, [inputs, mask], [True, True])


def _attention(
    layer: Any,
    how: _Chunked,
    query: Any,
    value: Any,
    key: Any = None,
    attention_mask: Any = None,
    use_causal_mask: bool = False,
    **given: Any,
) -> Any:
    tensors = {"query": query, "key": value if key is None else key, "value": value}
    carried = keras_api.mask_of(query)
    masks: list[Any] = [
        keras_api.mask_of(tensor) if given.get(f"{name}_mask") is None else given[f"{name}_mask"]
        for name, tensor in tensors.items()
    ]
    for tensor in tensors.values():
        if tensor.dtype == layer.compute_dtype:
            keras_api.set_mask(tensor, None)  # as the layer itself does
    projected = [
        getattr(layer, f"{name}_dense")(tf.identity(tensor)) for name, tensor in tensors.items()
    ]
    # Each mask broadcasts to [batch, queries, keys], or to [batch, queries, heads, keys].
    masks = [
        None if mask is None else tf.expand_dims(mask, axis)
        for mask, axis in zip(masks, (2, 1, 1), strict=True)
    ]
    if attention_mask is not None:
        attention_mask = tf.convert_to_tensor(attention_mask)
        if attention_mask.shape.rank == 2:
            attention_mask = attention_mask[None]
        masks.append(_swap_heads(attention_mask))
    masks = [tf.cast(mask, tf.bool) for mask in masks if mask is not None]
    queries, is_lean = {1: Extent(size_of(query, 1))}, how.is_lean and is_long(value.shape[1])

    def run(chunk: Piece, parts: list[Any]) -> Any:
        allowed = [_swap_heads(mask) for mask in parts[3:]]
        if use_causal_mask:
            positions = chunk.positions(parts[0], 1, queries)[..., 0]
            allowed.append(positions >= indices(size_of(parts[1], 1)))
        if any(mask.shape.rank == 4 for mask in allowed):
            allowed = [mask if mask.shape.rank == 4 else mask[:, None] for mask in allowed]
        mask = None
        for other in allowed:
            mask = other if mask is None else mask & other
        q, k, v = parts[:3]
        attend = functools.partial(keras_api.attend, layer, q, k, v, mask, how.training)
        return attention(attend, next(iter(chunk.outputs), None)) if is_lean else attend()

    cut = [True, False, False, *(mask.shape[1] != 1 for mask in masks)]
    attended = _along_time(run, how, [*projected, *masks], cut, reads_outputs=is_lean)
    output = layer.output_dense(attended)
    keras_api.set_mask(output, carried)
    return output


def _swap_heads(mask: tf.Tensor) -> tf.Tensor:
    return tf.transpose(mask, (0, 2, 1, 3)) if mask.shape.rank == 4 else mask


def _recurrence(
    layer: Any, how: _Chunked, sequences: Any, initial_state: Any = None, mask: Any = None
) -> Any:
    steps = sequences.shape[1]
    mask = keras_api.mask_of(sequences) if mask is None else keras.tree.flatten(mask)[0]
    if steps is not None and steps <= how.length:
        return layer(sequences, initial_state=initial_state, mask=mask, training=how.training)
    if isinstance(layer, layers.Bidirectional):
        forward, backward = (
            _recurrence(half, how, sequences, mask=mask)
            for half in (layer.forward_layer, layer.backward_layer)
        )
        backward = tf.reverse(backward, [1]) if layer.return_sequences else backward
        results = keras.tree.flatten(_merge(layer.merge_mode, forward, backward))
    else:
        results = _recur_in_chunks(layer, how, sequences, initial_state, mask)
    masks = layer.compute_mask(sequences, mask) if layer.supports_masking else None
    for result, result_mask in zip(results, keras.tree.flatten(masks), strict=False):
        keras_api.set_mask(result, result_mask)
    return results[0] if len(results) == 1 else results


def _merge(mode: str | None, forward: tf.Tensor, backward: tf.Tensor) -> Any:
    if mode == "concat":
        return tf.concat([forward, backward], axis=-1)
    if mode in ("sum", "ave"):
        return (forward + backward) / (2 if mode == "ave" else 1)
    return forward * backward if mode == "mul" else (forward, backward)


def _chunk_sizes(steps: Size, count: int) -> list[Size]:
    """About equal sizes. They differ, or XLA would allocate all the chunks' lists at once.

    The first is never empty, and no other is unless there are fewer steps than chunks.
    """
    spread = smaller(steps // count // (2 * count), 1)
    each, extra = steps // count, steps % count * (1 - spread)
    sizes = [
        each + smaller(larger(extra - index, 0), 1) + spread * (index - count // 2)
        for index in range(count - 1)
    ]
    return [*sizes, steps - sum(sizes)]


def _recur_in_chunks(
    layer: Any, how: _Chunked, sequences: Any, states: Any, mask: Any
) -> list[tf.Tensor]:
    """Gradient checkpointing over time, from each chunk's first state. All share dropout masks."""
    dtype, steps = layer.compute_dtype, size_of(sequences, 1)
    if states is None:
        states = layer.get_initial_state(batch_size=size_of(sequences, 0))
    states = [tf.cast(state, dtype) for state in keras.tree.flatten(states)]
    sizes = _chunk_sizes(steps, -(-steps // how.length) if isinstance(steps, int) else how.count)
    direction = -1 if layer.go_backwards else 1
    by_cudnn = mask is not None and keras_api.may_use_cudnn(layer) and not layer.recurrent_dropout
    recur = _cudnn_recurrence if by_cudnn else keras_api.run_recurrence

    def cut(tensor: tf.Tensor) -> list[tf.Tensor]:
        parts = tf.split(tensor, sizes[::direction], axis=1)[::direction]
        for part in parts:  # sizes that are tensors lose the shape
            part.set_shape([tensor.shape[0], None, *tensor.shape[2:]])
        return list(parts)

    def run(parts: list[Any]) -> list[Any]:
        chunk, chunk_mask, *before = parts
        size = size_of(chunk, 1)
        if not isinstance(size, int):  # a chunk with no steps runs one, to no effect
            chunk, chunk_mask = (_at_least_one_step(t, size) for t in (chunk, chunk_mask))
        last, every, after = recur(layer, chunk, before, chunk_mask, how.training)
        output = every if layer.return_sequences else last[:, None]
        if isinstance(size, int):
            return [output, *after]
        return [output, *(tf.where(size > 0, *pair) for pair in zip(after, before, strict=True))]

    chunks = cut(tf.cast(sequences, dtype))
    masks: list[Any] = [None] * len(sizes)
    if mask is not None:
        masks = [part != 0 for part in cut(tf.cast(mask, tf.float16))]  # a GPU cannot split bools
    outputs: list[tf.Tensor] = []
    for number, (chunk, chunk_mask, size) in enumerate(zip(chunks, masks, sizes, strict=True), 1):
        output, *states = recompute(
            run, [chunk, chunk_mask, *states], [], how.variables, commit=number == len(sizes)
        )
        if chunk_mask is not None and outputs and not (layer.zero_output_for_mask or by_cudnn):
            # A masked step repeats the last output, which may lie in the chunk before.
            chunk_mask = _at_least_one_step(chunk_mask, size)
            seen = tf.cumsum(tf.cast(chunk_mask[:, ::direction], tf.int32), 1)
            seen = (seen if layer.return_sequences else seen[:, -1:]) > 0
            seen = seen[(..., *[None] * (output.shape.rank - 2))]
            output = tf.where(seen, output, outputs[-1][:, -1:])
        if outputs and not (isinstance(size, int) or layer.return_sequences):
            output = tf.where(size > 0, output, outputs[-1])
        outputs.append(output)
    result = tf.concat(outputs, axis=1) if layer.return_sequences else outputs[-1][:, 0]
    if layer.return_sequences and not isinstance(steps, int):
        result = result[:, :steps]  # the empty chunks come last
    return [result, *states] if layer.return_state else [result]


def _cudnn_recurrence(
    layer: Any, sequences: Any, states: Sequence[Any], mask: Any, training: Any
) -> tuple[Any, Any, list[Any]]:
    """cuDNN refuses a row with no steps. So such a row runs one, to no effect.

    Unlike Keras's loop, cuDNN gives zeros at masked steps, and its state as the last output.
    """
    live = tf.reduce_any(mask, axis=1, keepdims=True)
    first = tf.range(size_of(mask, 1)) == 0
    _, every, after = keras_api.run_recurrence(
        layer, sequences, states, mask | (first & ~live), training
    )
    after = [tf.where(live, *pair) for pair in zip(after, states, strict=True)]
    return after[0], tf.where(live[..., None], every, tf.zeros((), every.dtype)), after


def _at_least_one_step(tensor: Any, size: Size) -> Any:
    if tensor is None or isinstance(size, int):
        return tensor
    padding = [[0, larger(1 - size, 0) if axis == 1 else 0] for axis in range(tensor.shape.rank)]
    padded = tf.pad(tensor, padding, constant_values=tf.ones((), tensor.dtype))
    padded.set_shape([tensor.shape[0], None, *tensor.shape[2:]])
    return padded
