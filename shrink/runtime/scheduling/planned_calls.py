"""Runs the calls that a plan has opened: the model's own, or those that its own step makes.

A call is captured anew for each mode and shape, so it is always the code as Keras would run it
then. The planned blocks are carried over to that graph by the names of its nodes. A poor match
costs memory and no correctness, since an executor proves each block for the nodes that it gets.
"""

import contextlib
import contextvars
import dataclasses
import difflib
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import inlining, keras_calls
from shrink.runtime.analysis.graph import CallGraph, Graph, is_bypassed
from shrink.runtime.analysis.tracing import UntraceableError
from shrink.runtime.capture.attributes import all_settings, paths_in, summary
from shrink.runtime.outgrown import warn_outgrown
from shrink.runtime.plan import Block, Call, Plan
from shrink.runtime.scheduling.executor import Executor
from shrink.runtime.scheduling.head import head_start
from shrink.runtime.scheduling.tapes import following_tapes, has_outer_tape

_MOST_CAPTURES = 32
_MOST_UNPLANNED = 0.1  # of a graph's nodes. A few differ with the mode, or with what is static.


class PlannedCalls:
    def __init__(self, model: keras.Model, plan: Callable[[], Plan]) -> None:
        self._model, self._plan = model, plan
        self._executors: dict[Hashable, Executor | None] = {}
        # While a step runs: how often it has called each path.
        self._counts = contextvars.ContextVar[Counter[str] | None]("counts", default=None)

    def __reduce__(self) -> Any:
        """A copy in another process captures its calls anew."""
        return PlannedCalls, (self._model, self._plan)

    def forget(self) -> None:
        self._executors.clear()

    @property
    def is_stepping(self) -> bool:
        return self._counts.get() is not None

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Around a step, whose calls of the planned layers then follow the plan."""
        if self.is_stepping:
            yield
            return
        schedule = self._plan().schedule
        planned = {call.path for call in schedule.calls} - {""}
        paths = {k: v for k, v in paths_in(self._model).items() if v in planned} if planned else {}

        def call(plain: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_planned = keras_calls.is_outermost(layer) and layer in paths
            outputs = self.run(layer, paths[layer], args, kwargs) if is_planned else None
            return plain(layer, *args, **kwargs) if outputs is None else outputs

        if len(paths) < len(planned):
            warn_outgrown("its layers have changed since it was planned")
        token = self._counts.set(Counter())
        try:
            with contextlib.ExitStack() as stack:
                if schedule.calls or schedule.blocks:
                    stack.enter_context(following_tapes())
                    # A cached trace of the user's would lack the plan, or keep it for the original.
                    stack.enter_context(inlining.inlining_functions())
                if paths:
                    stack.enter_context(keras_calls.settled_call(call))
                yield
        finally:
            self._counts.reset(token)

    def run(self, layer: keras.Layer, path: str, args: Any, kwargs: Any) -> Any:
        """In place of the layer's `call`: its outputs, or None where that must run itself."""
        schedule = self._plan().schedule
        call = next((call for call in schedule.calls if call.path == path), None)
        if call is None or not may_take_over(layer, (args, kwargs)) or has_outer_tape():
            return None
        if (counts := self._counts.get()) is not None:
            counts[path] += 1
            if counts[path] - 1 in call.plain:
                return None
        if not (schedule.changes_nodes or self._blocks(call, range(len(call.order) + 1))):
            return None
        context, flat = keras_calls.call_context(), keras.tree.flatten_with_path((args, kwargs))
        inputs = [item for _, item in flat if isinstance(item, tf.Tensor)]
        others = [(at, None if isinstance(i, tf.Tensor) else summary(i)) for at, i in flat]
        training = bool(kwargs.get("training", context.get("training")))

        def whole() -> Graph:
            with tf.init_scope():
                return CallGraph(layer, (args, kwargs), context=context, path=path)

        key = (tuple(others), summary(context))
        if not (executor := self._executor(layer, call, whole, key, inputs, training)):
            return None
        values = executor.run(inputs, training)
        return executor.graph.pack_outputs([values[output] for output in executor.graph.outputs])

    def opened(self, whole: Executor, inputs: Sequence[Any], training: bool | None) -> Executor:
        """The executor for these inputs of the model, whose graph as it stands is `whole`'s."""
        calls = self._plan().schedule.calls
        if not calls:
            return whole
        (call,), graph = calls, whole.graph
        return self._executor(self._model, call, lambda: graph, graph, inputs, training) or whole

    def _executor(
        self,
        layer: keras.Layer,
        call: Call,
        whole: Callable[[], Graph],
        key: Hashable,
        inputs: Sequence[Any],
        training: bool | None,
    ) -> Executor | None:
        # Only a model with captured calls loads the private APIs that capturing takes.
        from shrink.runtime.capture.opening import open_blocks, signature_of

        signature = signature_of(inputs)
        key = (layer, key, repr(signature), training, all_settings(layer))
        if key not in self._executors:
            if len(self._executors) >= _MOST_CAPTURES:
                del self._executors[next(iter(self._executors))]
            try:
                graph = open_blocks(whole(), signature, training).graph
                self._executors[key] = Executor(graph, self._plan_for(call, graph, training))
            except UntraceableError:  # the plain call raises the model's error as it is
                warn_outgrown(f"the `call` of '{layer.name}' cannot be traced on such a batch")
                self._executors[key] = None
        return self._executors[key]

    def _plan_for(self, call: Call, graph: Graph, training: bool | None) -> Plan:
        plan, names = self._plan(), [node.name for node in graph.nodes]
        positions, is_as_planned = align(call.order, names)
        head = head_start(graph) if plan.schedule.head_rows else None
        if training and not (is_as_planned and (head is not None or not plan.schedule.head_rows)):
            warn_outgrown(f"'{call.path or self._model.name}' now calls other layers than planned")
        blocks = self._blocks(call, positions)
        blocks = tuple(block for block in blocks if head is None or block.stop <= head)
        schedule = dataclasses.replace(plan.schedule, blocks=blocks, head_start=head, calls=())
        allowance = plan.allowance  # by which larger images are predicted in tiles
        takes_batch = (
            not call.path and allowance and len(allowance.input_shapes) == len(graph.inputs)
        )
        return Plan(schedule, allowance=allowance if takes_batch else None)

    def _blocks(self, call: Call, positions: Sequence[int]) -> tuple[Block, ...]:
        """The part of the blocks that lies in `call`, with its cuts moved to `positions`."""
        schedule = self._plan().schedule
        first = sum(len(each.order) for each in schedule.calls[: schedule.calls.index(call)])

        def moved(blocks: Sequence[Block]) -> Iterator[Block]:
            for block in blocks:
                cuts = (
                    min(max(cut - first, 0), len(call.order)) for cut in (block.start, block.stop)
                )
                start, stop = (positions[cut] for cut in cuts)
                stop = min(stop, start + 1) if block.is_stock_chunk else stop
                if start < stop:
                    inner = tuple(moved(block.inner))
                    yield dataclasses.replace(block, start=start, stop=stop, inner=inner)

        return tuple(moved(schedule.blocks))


def may_take_over(layer: keras.Layer, arguments: Any) -> bool:
    """Whether a captured graph can stand in for this call of the layer's `call`.

    The graph does what Keras does around `call` once more, which must change nothing.
    """
    if is_bypassed(layer) or keras_calls.is_inferring_shapes() or not layer.built:
        return False
    if layer.activity_regularizer is not None or type(layer).__call__ is not keras.Layer.__call__:
        return False
    tensors = [item for item in keras.tree.flatten(arguments) if hasattr(item, "shape")]
    return bool(tensors) and all(
        isinstance(item, tf.Tensor) and item.shape.rank is not None for item in tensors
    )


def align(planned: Sequence[str], names: Sequence[str]) -> tuple[list[int], bool]:
    """For each cut of the `planned` nodes, the same cut of those now. And whether they match."""
    # Keras's own numbering of layers changes whenever a model is opened.
    old, new = ([re.sub(r"[_#]\d+", "", name) for name in each] for each in (planned, names))
    positions, matched = [0] * len(old) + [len(new)], 0
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    for kind, start, stop, first, last in matcher.get_opcodes():
        positions[start:stop] = (min(first + k, last) for k in range(stop - start))
        matched += last - first if kind == "equal" else 0
    # A block that was open may now be one node.
    parents = {name.rpartition("/")[0] for name in old} - set(old)
    has_closed = not parents.isdisjoint(new)
    return positions, not has_closed and len(new) - matched <= _MOST_UNPLANNED * len(new)
