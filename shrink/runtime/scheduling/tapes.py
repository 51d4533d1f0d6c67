"""Tells whether a block's own gradient would be used, in a step that the user wrote.

A block gives its gradient to the tapes that are recording. A tape from outside a traced loop or
branch instead differentiates that graph operation by operation, which a block's loops rule out.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from shrink.internals.patching import Patch

_enter, _exit = Patch(tf.GradientTape, "__enter__"), Patch(tf.GradientTape, "__exit__")
# By open tape: the graph that it was opened in.
_graphs = contextvars.ContextVar[dict[Any, tf.Graph] | None]("graphs", default=None)


@contextlib.contextmanager
def following_tapes() -> Iterator[None]:
    graphs: dict[Any, tf.Graph] = {}

    def opened(enter: Any, tape: tf.GradientTape) -> Any:
        graphs[tape] = tf.compat.v1.get_default_graph()
        return enter(tape)

    def closed(leave: Any, tape: tf.GradientTape, *error: Any) -> Any:
        graphs.pop(tape, None)
        return leave(tape, *error)

    token = _graphs.set(graphs)
    try:
        with _enter(opened), _exit(closed):
            yield
    finally:
        _graphs.reset(token)


def has_outer_tape() -> bool:
    """Whether a tape is open around the loop, branch or function that is being traced."""
    here = tf.compat.v1.get_default_graph()
    return any(graph is not here for graph in (_graphs.get() or {}).values())
