"""Hands small results from a block's first run to its second, which then need not compute them."""

import contextlib
import contextvars
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence

import tensorflow as tf

from shrink.internals import tf_api

# By what they are results of, and how often the run had met that before.
Results = Mapping[tuple[Hashable, int], Sequence[tf.Tensor]]
_runs = contextvars.ContextVar[tuple["_BlockRun", ...]]("runs", default=())


class _BlockRun:
    def __init__(self, given: Results | None, kept: Collection[Hashable]) -> None:
        self.graph, self.kept = tf.compat.v1.get_default_graph(), kept
        self.given, self.made = given, dict[tuple[Hashable, int], Sequence[tf.Tensor]]()
        self._met = Counter[Hashable]()

    def next_place(self, key: Hashable) -> tuple[Hashable, int]:
        self._met[key] += 1
        return key, self._met[key]


@contextlib.contextmanager
def block_run(
    given: Results | None = None, kept: Collection[Hashable] = (), *, nested: bool = True
) -> Iterator[Results]:
    """Around a run of a block. Gives what a first run saves, which its second run is `given`.

    Large results are saved only if their keys are `kept`. A run that is not `nested` shares nothing
    with the blocks around it, as a loop's body cannot.
    """
    run = _BlockRun(given, kept)
    token = _runs.set((*_runs.get(), run) if nested else (run,))
    try:
        yield run.made
    finally:
        _runs.reset(token)


def is_saving(key: Hashable | None = None) -> bool:
    """Whether a block is running, and with a `key`, one that keeps this large result."""
    return any(key is None or key in run.kept for run in _runs.get())


def saved(
    key: Hashable, compute: Callable[[], Sequence[tf.Tensor]], *, is_large: bool = False
) -> Sequence[tf.Tensor]:
    """`compute()`, or what it gave in an earlier run. No tape sees it."""
    graph = tf.compat.v1.get_default_graph()
    runs = [r for r in _runs.get() if r.graph is graph and (not is_large or key in r.kept)]
    places = [(run, run.next_place(key)) for run in runs]
    known = [run.given[place] for run, place in places if run.given and place in run.given]
    with tf_api.unrecorded():
        results = known[0] if known else compute()
    for run, place in places:
        if run.given is None:
            run.made[place] = results
    return results


def with_gradient(
    results: Sequence[tf.Tensor], source: tf.Tensor, backward: Callable[..., tf.Tensor | None]
) -> list[tf.Tensor]:
    """Copies of `results`, whose gradients `backward` turns into that of `source`."""
    with tf_api.unrecorded():
        copies = [tf.identity(result) for result in results]

    def dense(*incoming: tf.Tensor | None) -> list[tf.Tensor | None]:
        return [backward(*(g if g is None else tf.convert_to_tensor(g) for g in incoming))]

    tf_api.record_gradient(copies, [source], dense)
    return copies
