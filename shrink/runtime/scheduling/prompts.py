"""Keeps `generate` within a plan: a few prompts at a time, each read in chunks of positions.

A task's generation calls the decoder's blocks by itself, with a cache, and so passes the planned
graph by. Later steps have one position each, and run as they are.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_calls
from shrink.runtime.analysis.tracing import UntraceableError
from shrink.runtime.memory.allowance import variable_bytes
from shrink.runtime.outgrown import warn_outgrown
from shrink.runtime.plan import Block, Plan

_LONGEST, _SHORTEST = 512, 8  # positions in a chunk
_CACHE_RANK = 5  # of a block's cache: rows, keys or values, positions, heads and their width
_CACHE_COPIES = 3  # a step holds the old cache, each block's new one, and those stacked


def _most_rows(plan: Plan) -> int | None:
    """The prompts that may generate at once. None where the plan had no need to save."""
    schedule = plan.schedule
    if plan.allowance and (schedule.blocks or schedule.micro_rows or schedule.head_rows):
        return schedule.micro_rows or plan.allowance.batch_size
    return None


def _rows_in(inputs: Any) -> int | None:
    """None unless all the inputs have one known number of rows."""
    sizes = {next(iter(getattr(leaf, "shape", ())), None) for leaf in keras.tree.flatten(inputs)}
    return sizes.pop() if len(sizes) == 1 else None


def in_planned_rows(generate: Callable[..., Any], plan: Plan) -> Callable[..., Any]:
    """A task's generate function, on as many prompts at a time as a training step takes."""
    most = _most_rows(plan)

    def in_turn(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        total = _rows_in(inputs)
        if not (most and total and total > most):
            return generate(inputs, *args, **kwargs)

        def run(start: int) -> Any:
            rows = keras.tree.map_structure(lambda leaf: leaf[start : start + most], inputs)
            return generate(rows, *args, **kwargs)

        parts = map(run, range(0, total, most))
        return keras.tree.map_structure(lambda *each: tf.concat(each, 0), *parts)

    return in_turn


@contextlib.contextmanager
def chunking_prompts(model: keras.Model, plan: Plan) -> Iterator[None]:
    schedule, graph = plan.schedule, tf.compat.v1.get_default_graph()
    length = _LONGEST
    if allowance := plan.allowance:
        # A plan's chunks may be of heads, so only their number carries over.
        tokens = max((shape[0] for shape in allowance.input_shapes if shape), default=0)
        length = min([length, *(-(-tokens // count) for count in _counts(schedule.blocks))])
        length = max(length, _SHORTEST)
    caches: dict[keras.Layer, int] = {}

    @tf.autograph.experimental.do_not_convert
    def on_call(call: Any, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        is_ours = tf.compat.v1.get_default_graph() is graph and not keras_calls.is_in_a_call()
        flat = keras.tree.flatten((args, kwargs))
        first = next((item for item in flat if isinstance(item, tf.Tensor)), None)
        is_long = first is not None and first.shape.rank == 3 and (first.shape[1] or 0) > length
        if is_ours:
            held = (t for t in flat if isinstance(t, tf.Tensor) and t.shape.rank == _CACHE_RANK)
            caches[layer] = sum((t.shape.num_elements() or 0) * t.dtype.size for t in held)
        if is_ours and is_long and _most_rows(plan) and keras_calls.sublayers(layer):
            try:
                return _in_chunks(lambda *a, **k: call(layer, *a, **k), (args, kwargs), length)
            except UntraceableError as error:
                warn_outgrown(f"in `generate`, '{layer.name}' reads the prompt whole, as {error}")
        return call(layer, *args, **kwargs)

    with keras_calls.layer_call(on_call):
        yield
    needed = _CACHE_COPIES * sum(caches.values())
    if plan.report and needed > _room(model, json.loads(plan.report)):
        cure = "Give fewer prompts or a smaller max_length, or raise the budget"
        warn_outgrown("`generate` has no room for its cache of keys and values", cure)


def _room(model: keras.Model, report: dict[str, Any]) -> int:
    held = [*model.weights, *getattr(getattr(model, "optimizer", None), "variables", ())]
    return int(report["budget_bytes"] - report["reserve_bytes"]) - sum(map(variable_bytes, held))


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
