"""Keeps `generate` within a plan: each block reads the prompt a chunk of positions at a time.

A task's generation calls the decoder's blocks by itself, with a cache, and so passes the planned
graph by. Later steps have one position each, and run as they are.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_calls
from shrink.runtime.analysis.tracing import UntraceableError
from shrink.runtime.outgrown import warn_outgrown
from shrink.runtime.plan import Block, Plan

_LONGEST, _SHORTEST = 512, 8  # positions in a chunk


@contextlib.contextmanager
def chunking_prompts(plan: Plan) -> Iterator[None]:
    schedule, graph = plan.schedule, tf.compat.v1.get_default_graph()
    length = _LONGEST
    if allowance := plan.allowance:
        # A plan's chunks may be of heads, so only their number carries over.
        tokens = max((shape[0] for shape in allowance.input_shapes if shape), default=0)
        length = min([length, *(-(-tokens // count) for count in _counts(schedule.blocks))])
        rows = schedule.micro_rows or allowance.batch_size  # all rows of a batch generate at once
        length = max(length * rows // allowance.batch_size, _SHORTEST)

    def on_call(call: Any, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        is_ours = tf.compat.v1.get_default_graph() is graph and not keras_calls.is_in_a_call()
        flat = keras.tree.flatten((args, kwargs))
        first = next((item for item in flat if isinstance(item, tf.Tensor)), None)
        is_long = first is not None and first.shape.rank == 3 and (first.shape[1] or 0) > length
        if is_ours and is_long and keras_calls.sublayers(layer):
            try:
                return _in_chunks(lambda *a, **k: call(layer, *a, **k), (args, kwargs), length)
            except UntraceableError as error:
                warn_outgrown(f"in `generate`, '{layer.name}' reads the prompt whole, as {error}")
        return call(layer, *args, **kwargs)

    is_tight = schedule.blocks or schedule.micro_rows
    with keras_calls.layer_call(on_call) if is_tight else contextlib.nullcontext():
        yield


def _counts(blocks: Sequence[Block]) -> Iterator[int]:
    for block in blocks:
        yield from [block.count] if block.count else _counts(block.inner)


def _in_chunks(call: Any, arguments: Any, length: int) -> Any:
    from shrink.runtime.scheduling.stretch import run_in_chunks  # it loads private APIs

    structures = []

    def flat_call(flat: list[Any]) -> list[Any]:
        args, kwargs = keras.tree.pack_sequence_as(arguments, flat)
        structures.append(call(*args, **kwargs))
        return list(keras.tree.flatten(structures[0]))

    results = run_in_chunks(flat_call, keras.tree.flatten(arguments), 1, length)
    return keras.tree.pack_sequence_as(structures[0], results)
