"""Shows what shrink is doing, on standard error."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


@contextlib.contextmanager
def progress(verbose: bool, stream: TextIO | None = None) -> Iterator[Callable[[str], None]]:
    """Gives a function to call with each new activity. A log gets one line for all planning."""
    stream, shown = stream or sys.stderr, ""

    def print_stage(message: str) -> None:
        nonlocal shown
        stage = "Planning" if message.startswith("Planning") else message
        if stage != shown:
            shown = stage
            print(f"shrink: {stage}", file=stream, flush=True)

    with _without_retracing_warnings():
        if not verbose:
            yield lambda message: None
        elif stream.isatty():
            text = TextColumn("{task.description}", markup=False)
            columns = (SpinnerColumn(), text, TimeElapsedColumn())
            settings = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
            with Progress(*columns, console=Console(file=stream), **settings) as bar:  # type: ignore[arg-type]
                task = bar.add_task("Opening the model")
                yield lambda message: bar.update(task, description=message)
        else:
            yield print_stage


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
