"""Keras's own traced step of a model, which follows a route while it runs."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import keras

from shrink.automatic.routes import Route
from shrink.internals import tf_api
from shrink.runtime.analysis.graph import Graph
from shrink.runtime.feeding.rows import as_tensors, joined, on_host, row_count, sliced
from shrink.runtime.memory import donation
from shrink.runtime.model import has_graph, lend_plan
from shrink.runtime.plan import Plan, Schedule, StepKind

# A model follows one plan at a time, whichever threads use it.
_locks = weakref.WeakKeyDictionary[keras.Model, threading.RLock]()

Make = Callable[[keras.Model, bool], Any]  # Keras's own `make_train_function`, or the like


class TracedStep:
    """With no route it is wholly Keras's."""

    def __init__(self, model: keras.Model, kind: StepKind, make: Make, route: Route | None) -> None:
        self.route, self._kind = route, kind
        self.in_use: int | None = None  # on the device after its first run
        self.trainable = list(map(id, model.trainable_weights))
        self._model = route.stand_in.model if route and route.stand_in else model
        self._is_planned = bool(route and route.decision.passes)
        self._following: Callable[[], Any] = contextlib.nullcontext
        if route and not route.stand_in and route.decision.schedule != Schedule():
            self._following = lend_plan(model, _plan_for(model, route.decision.schedule))
        name = f"{kind}_function"
        kept = getattr(self._model, name)
        try:
            with self._following():
                make(self._model, True)
            self._function = getattr(self._model, name)
        finally:
            setattr(self._model, name, kept)

    def __call__(self, batches: Any) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(donation.guarded(self._model))
            if self._is_planned:
                stack.enter_context(_locks.setdefault(self._model, threading.RLock()))
                stack.enter_context(tf_api.without_swapping())
                stack.enter_context(self._following())
            return self._predict(batches) if self._kind == "predict" else self._function(batches)

    def as_keras(self, batches: Any) -> Any:
        return self._function(batches)

    def share_trace(self, other: "TracedStep") -> None:
        self._function = other._function

    def _predict(self, batches: list[Any]) -> Any:
        """The results stay on the host."""
        most = self.route and self.route.decision.predict_rows
        if not most or self._model.distribute_strategy.num_replicas_in_sync > 1:
            return keras.tree.map_structure(on_host, self._function(batches))
        parts = []
        for batch in batches:
            rows = row_count(batch) or 0
            pieces = (as_tensors(sliced(batch, at, at + most)) for at in range(0, rows, most))
            for piece in pieces if rows > most else [batch]:
                parts.append(keras.tree.map_structure(on_host, self._function([piece])))
        return joined(parts)


def _plan_for(model: keras.Model, schedule: Schedule) -> Plan:
    counts_nodes = (schedule.blocks or schedule.head_rows) and not schedule.calls
    nodes = Graph(model).nodes if counts_nodes and has_graph(model) else ()
    return Plan(schedule, tuple(node.name for node in nodes))
