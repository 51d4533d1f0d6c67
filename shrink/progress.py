"""Shows what shrink is doing: in a terminal, in a notebook, or as lines of a log."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

_Say = Callable[[str], None]

_FIRST_STAGE = "Opening the model"
_TICK_SECONDS = 1.0
_open: list[_Say] = []  # the innermost last. Not by thread, since planning may run in another.


@contextlib.contextmanager
def progress(verbose: bool, stream: TextIO | None = None) -> Iterator[Callable[[str], None]]:
    """Gives a function to call with each new activity. A log gets one line for all planning."""
    with _without_retracing_warnings(), _display(verbose, stream) as say:
        _open.append(say)
        try:
            yield say
        finally:
            _open.remove(say)


@contextlib.contextmanager
def transient_progress(verbose: bool) -> Iterator[Callable[[str], None]]:
    """Joins the progress that is being shown, or else shows one that leaves no lines behind."""
    if _open:
        with _without_retracing_warnings():
            yield _open[-1]
    else:
        with progress(verbose and is_live(sys.stderr)) as say:
            yield say


def is_live(stream: TextIO) -> bool:
    """Whether progress is updated in place, as in a terminal or a notebook, and not logged."""
    return (stream is sys.stderr and _notebook() is not None) or stream.isatty()


def announce(message: str) -> None:
    """Name a new activity, from code that was handed no function for it."""
    if _open:
        _open[-1](message)


def _display(verbose: bool, stream: TextIO | None) -> contextlib.AbstractContextManager[_Say]:
    if not verbose:
        return contextlib.nullcontext(lambda message: None)
    if stream is None and (ipython := _notebook()) is not None:
        return _in_notebook(ipython)
    stream = stream or sys.stderr
    return _in_terminal(stream) if stream.isatty() else _in_log(stream)


def _notebook() -> Any:
    """IPython, if this is a Jupyter kernel. A kernel has imported it already."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    return ipython if getattr(shell, "kernel", None) is not None else None


@contextlib.contextmanager
def _in_log(stream: TextIO) -> Iterator[_Say]:
    shown = ""

    def say(message: str) -> None:
        nonlocal shown
        stage = "Planning" if message.startswith("Planning") else message
        if stage != shown:
            shown = stage
            print(f"shrink: {stage}", file=stream, flush=True)

    yield say


@contextlib.contextmanager
def _in_terminal(stream: TextIO) -> Iterator[_Say]:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
    from rich.table import Column

    text = TextColumn("{task.description}", markup=False, table_column=Column())  # so it wraps
    with Progress(
        *(SpinnerColumn(), text, TimeElapsedColumn()),
        console=Console(file=stream, force_jupyter=False),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(_FIRST_STAGE)
        yield lambda message: bar.update(task, description=message)


@contextlib.contextmanager
def _in_notebook(ipython: Any) -> Iterator[_Say]:
    """One line of output that is updated in place, which needs no widgets."""
    start, stage = time.monotonic(), _FIRST_STAGE
    done, lock = threading.Event(), threading.Lock()

    def line() -> dict[str, str]:
        minutes, seconds = divmod(int(time.monotonic() - start), 60)
        return {"text/plain": f"shrink: {stage} ({minutes}:{seconds:02})"}

    def say(message: str | None = None) -> None:
        nonlocal stage
        with lock:
            if message != stage and not done.is_set():
                stage = message or stage
                output.update(line(), raw=True)

    def tick() -> None:
        while not done.wait(_TICK_SECONDS):
            say()

    output = ipython.display.display(line(), raw=True, display_id=True)
    threading.Thread(target=tick, name="shrink-progress", daemon=True).start()
    try:
        yield say
    finally:
        with lock:
            done.set()
            output.update({"text/plain": "", "text/html": ""}, raw=True)


@contextlib.contextmanager
def _without_retracing_warnings() -> Iterator[None]:
    """Planning traces many functions on purpose."""

    def keep(record: logging.LogRecord) -> bool:
        return "retracing" not in record.getMessage()

    logger = logging.getLogger("tensorflow")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
