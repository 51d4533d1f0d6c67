"""TensorFlow's private APIs for stepping in between a function's trace and its first run."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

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
