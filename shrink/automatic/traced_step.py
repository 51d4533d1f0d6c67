"""Keras's own step of a model, traced under one schedule."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import keras

from shrink.automatic.freezing import Frozen
from shrink.garbage import without_collection
from shrink.internals import deferred, tf_api, tf_tracing
from shrink.runtime.analysis.graph import Graph
from shrink.runtime.feeding.rows import as_tensors, joined, on_host, row_count, sliced
from shrink.runtime.memory import donation
from shrink.runtime.model import has_graph, lend_plan
from shrink.runtime.plan import Plan, Schedule, StepKind

# Planning and tracing change the model's class and Keras's globals for a while.
one_at_a_time = threading.RLock()

Make = Callable[[keras.Model, bool], Any]  # Keras's own `make_train_function`, or the like
Block = Callable[[], contextlib.AbstractContextManager[object]]


class OtherStepError(Exception):
    """The traced step is not the one that a cached plan was made for. It has not run."""


class TracedStep:
    """The model follows the schedule only while it is being traced."""

    def __init__(
        self, model: keras.Model, kind: StepKind, make: Make, schedule: Schedule, frozen: Frozen
    ) -> None:
        self.model, self.schedule, self.frozen, self._kind = model, schedule, frozen, kind
        self.digest: str | None = None  # of its first trace
        self._following: Block = contextlib.nullcontext
        name = f"{kind}_function"
        with one_at_a_time:
            if schedule != Schedule():
                self._following = lend_plan(model, _plan_for(model, schedule))
            kept = getattr(model, name)
            try:
                with self._following():
                    make(model, True)
                self._function = getattr(model, name)
            finally:
                setattr(model, name, kept)

    def as_keras(self, batches: Any) -> Any:
        """For when shrink is off."""
        with self.frozen.again() if self.digest is None else contextlib.nullcontext():
            result, self.digest = self._function(batches), self.digest or ""
        return result

    def run(
        self,
        batches: Any,
        most_rows: int | None = None,
        expected: str | None = None,
        while_tracing: Block = contextlib.nullcontext,
    ) -> Any:
        """Raises `OtherStepError` unless the step has the `expected` digest, if one is given."""

        def check() -> None:
            if expected is not None and self.digest not in (None, expected):
                raise OtherStepError

        def trace(make_graph: Callable[[], Any]) -> Any:
            with one_at_a_time, without_collection(), self.frozen.again(), self._following():
                with while_tracing(), deferred.outside_traces():
                    graph = make_graph()
                self.digest = self.digest or tf_tracing.digest_of_shapes(graph)
            check()
            return graph

        check()
        is_planned = self.schedule != Schedule()
        with (
            donation.guarded(self.model),
            tf_api.without_swapping() if is_planned else contextlib.nullcontext(),
            tf_tracing.around_traces(trace),
        ):
            if self._kind == "predict":
                return self._predict(batches, most_rows)
            return self._function(batches)

    def _predict(self, batches: list[Any], most: int | None) -> Any:
        """The results stay on the host."""
        if not most or self.model.distribute_strategy.num_replicas_in_sync > 1:
            return keras.tree.map_structure(on_host, self._function(batches))
        parts = []
        for batch in batches:
            rows = row_count(batch) or 0
            pieces = (as_tensors(sliced(batch, at, at + most)) for at in range(0, rows, most))
            for piece in pieces if rows > most else [batch]:
                parts.append(keras.tree.map_structure(on_host, self._function([piece])))
        return joined(parts)


def _plan_for(model: keras.Model, schedule: Schedule) -> Plan:
    nodes = Graph(model).nodes if schedule.counts_graph_nodes and has_graph(model) else ()
    return Plan(schedule, tuple(node.name for node in nodes))
