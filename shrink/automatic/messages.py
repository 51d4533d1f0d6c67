"""What the user is told about a plan."""

import inspect
import sys
import traceback
import warnings

from shrink.automatic.decision import Decision
from shrink.runtime.outgrown import ShrinkWarning
from shrink.runtime.plan import StepKind
from shrink.sizes import format_size

VERBS = {"train": "train", "test": "evaluate", "predict": "predict"}
_LIBRARIES = ("shrink.", "keras.", "keras_hub.")


def tell(message: str) -> None:
    print(f"shrink: {message}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """It is shown at the script's own line."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    depth = next((i for i, name in enumerate(modules) if not name.startswith(_LIBRARIES)), 0)
    warnings.warn(message, ShrinkWarning, stacklevel=depth + 1)


def outcome(found: Decision, kind: StepKind, rows: int, budget: int) -> str:
    step = f"an estimated {format_size(found.peak_bytes)} to {VERBS[kind]} at batch size {rows}"
    source = " (cached)" if found.digest else ""
    if not found.passes:
        return f"fits {format_size(budget)} as it is: {step}{source}"
    time = f", at {found.slowdown:.2f} times the step time" if found.slowdown else ""
    return (
        f"fits {format_size(budget)} with {', '.join(found.passes)} ({found.tier}): {step}, "
        f"down from {format_size(found.plain_bytes)}{time}{source}"
    )
