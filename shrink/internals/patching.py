"""Replaces an object's attributes, or a library's function, for a while."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def overriding(owner: Any, **attributes: Any) -> Iterator[None]:
    """Give an object or a class other attributes, unseen by Keras's tracking."""
    is_class, state = isinstance(owner, type), vars(owner)
    before = {name: state[name] for name in attributes if name in state}
    assign: Any = functools.partial(setattr, owner) if is_class else state.__setitem__
    remove: Any = functools.partial(delattr, owner) if is_class else state.pop
    for name, value in attributes.items():
        assign(name, value)
    try:
        yield
    finally:
        for name in attributes:
            assign(name, before[name]) if name in before else remove(name)


class Patch:
    """Replaces `owner.name` within a `with` block, for the calling thread only.

    Replicas are traced in threads that take turns, so blocks may end in any order.
    """

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._lock, self._thread, self._users = threading.Lock(), threading.local(), 0

    @contextlib.contextmanager
    def __call__(self, replacement: Callable[..., Any]) -> Iterator[None]:
        """`replacement` gets the original function before its arguments."""
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._original = getattr(self._owner, self._name)
                setattr(self._owner, self._name, self._dispatcher(self._original))
        outer, self._thread.replacement = getattr(self._thread, "replacement", None), replacement
        try:
            yield
        finally:
            self._thread.replacement = outer
            with self._lock:
                self._users -= 1
                if not self._users:
                    setattr(self._owner, self._name, self._original)

    def _dispatcher(self, original: Any) -> Any:
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            replacement = getattr(self._thread, "replacement", None)
            if replacement is None:
                return original(*args, **kwargs)
            return replacement(original, *args, **kwargs)

        return dispatch
