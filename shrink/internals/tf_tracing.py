"""TensorFlow's private APIs for stepping in between a function's trace and its first run."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework import func_graph

from shrink.internals.patching import Patch

_tracing = Patch(func_graph, "func_graph_from_py_func")


@contextlib.contextmanager
def around_traces(wrapper: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """`wrapper` makes each outermost trace of this thread, by calling what it is given."""

    def outermost(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _tracing(lambda inner, /, *args, **kwargs: inner(*args, **kwargs)):
            return wrapper(lambda: original(*args, **kwargs))

    with _tracing(outermost):
        yield


class TracedGraph(NamedTuple):
    """The parts of a ConcreteFunction that describe it."""

    graph: Any
    captured_inputs: list[tf.Tensor]


def trace_only(
    function: Callable[..., Any], *specs: Any, jit_compile: bool = False, ordered: bool = True
) -> TracedGraph:
    """As `tf.function` traces, but without making a function of the graph, so it cannot run.

    Unless it is `ordered`, the graph and its loops and branches get no automatic control
    dependencies, which take a pass over all operations.
    """
    graphs: list[Any] = []

    def only_traced(*given: Any) -> Any:
        return function(*given)

    def inner(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        graph: Any = kwargs.get("func_graph")
        while getattr(graph, "is_control_flow_graph", False):
            graph = graph.outer_graph
        if not ordered and graph is graphs[-1]:
            kwargs["add_control_dependencies"] = False
        return original(*args, **kwargs)

    def outermost(original: Any, name: str, code: Any, /, *args: Any, **kwargs: Any) -> Any:
        if name != only_traced.__name__:  # the function that initializes new variables
            return original(name, code, *args, **kwargs)
        graphs.append(kwargs["func_graph"])
        with _tracing(inner):
            inner(original, name, code, *args, **kwargs)
        if len(graphs) == 1 and traced._created_variables:
            return graphs[0]  # `tf.function` initializes them, and then traces again
        raise _Done

    # A function that is new each time keeps TensorFlow from warning about retracing.
    traced = tf.function(only_traced, autograph=False, jit_compile=jit_compile)
    with contextlib.suppress(_Done), _tracing(outermost):
        traced.get_concrete_function(*specs)
    graph = graphs[-1]
    captures = [*graph.external_captures, *(each() for each in graph.deferred_external_captures)]
    return TracedGraph(graph, tf.nest.flatten(captures, expand_composites=True))


class _Done(Exception):
    """Ends `tf.function`'s work once it has a graph."""


def digest_of_shapes(graph: Any) -> str:
    """Equal for graphs with the same operations and shapes, also in their loops and callees."""
    found, pending, seen = Counter[str](), [graph], set[str]()
    for each in pending:
        for op in each.get_operations():
            found[
                repr((op.type, [(out.dtype.name, out._shape_tuple()) for out in op.outputs]))
            ] += 1
        pending += [
            function.graph for name, function in each._functions.items() if name not in seen
        ]
        seen.update(each._functions)
    return hashlib.sha256(repr(sorted(found.items())).encode()).hexdigest()
