"""`shrink run`: becomes a plain Python that runs the script, with `shrink.auto` switched on.

So its arguments, `__main__`, signals, tracebacks and exit status are Python's own. The setting
travels in the environment, and holds for the Python processes that the script starts, too.
"""

import atexit
import gc
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from shrink.automatic import switch
from shrink.errors import InputError, ShrinkError

_VARIABLE = "SHRINK_RUN"
_OBJECTS_PER_COLLECTION = 100_000


def launch(target: list[str], arguments: Sequence[str], settings: Mapping[str, Any]) -> NoReturn:
    if target[0].endswith(".ipynb"):
        raise InputError(
            f"{target[0]} is a notebook. Put `import shrink; shrink.auto()` in its first cell."
        )
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        _VARIABLE: json.dumps({"process": os.getpid(), "settings": settings}),
    }
    os.execve(sys.executable, [sys.executable, *target, *arguments], os.environ | environment)


def start_up() -> None:
    """In the new Python, before the script."""
    if _VARIABLE not in os.environ:
        return
    given = json.loads(os.environ[_VARIABLE])
    switch.auto(**given["settings"])
    _collect_less_until_keras()
    usual = sys.excepthook

    def report(kind: Any, error: BaseException, traceback: Any) -> None:
        if isinstance(error, ShrinkError):
            print(f"shrink: {error}", file=sys.stderr)
            sys.exit(error.exit_status)
        usual(kind, error, traceback)

    sys.excepthook = report
    atexit.register(_say_if_idle, given["process"])


def _collect_less_until_keras() -> None:
    """TensorFlow's import makes many objects and no garbage. This wins back some planning time."""
    import wrapt

    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    wrapt.register_post_import_hook(lambda _: gc.set_threshold(*usual), "keras")


def _say_if_idle(process: int) -> None:
    is_idle = "tensorflow" in sys.modules and not switch.has_seen_a_model()
    if is_idle and os.getpid() == process:
        print(
            "shrink: Nothing was planned in the script's own process: no Keras 3 model reached "
            "fit, train_on_batch, evaluate or predict there. For a GradientTape loop or a tf_keras "
            "model, use shrink.rewrite.",
            file=sys.stderr,
        )
