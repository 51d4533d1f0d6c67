"""The `shrink` command. TensorFlow is loaded only once the arguments have been checked."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import click

from shrink import card, outputs
from shrink.automatic.launch import launch
from shrink.errors import InputError, ShrinkError, first_line
from shrink.garbage import starting_up
from shrink.options import Options
from shrink.progress import progress
from shrink.sizes import parse_size
from shrink.tiers import TIERS

_INTERRUPTED = 130


def _fraction(_context: Any, _parameter: Any, text: str) -> float:
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise click.BadParameter("give a percentage such as 1%, or a fraction.") from None


def _options(*decorators: Any) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


_option = click.option
_DEVICES = click.Choice(["auto", "cpu", "gpu"])
_MODEL = _options(
    click.argument("model"),
    _option("--input-shape", metavar="420,540,1", help="One sample's shape, where it is free."),
    _option("--data", metavar="FILE", help="A .npz, a .npy, or file.py:function."),
    _option("--task", metavar="NAME", help='For a preset: "TextClassifier(num_classes=2)".'),
    _option("--weights", metavar="FILE", help="For a MODEL that holds only an architecture."),
    _option("--custom-objects", metavar="FILE.py", help="Defines the model's custom layers."),
    _option("--trust-code", is_flag=True, help="Run code that is stored in the model file."),
    _option("--json", "as_json", is_flag=True, help="Print the report as JSON, and nothing else."),
)
_WORKLOAD = _options(
    _option("--batch-size", type=int, help="Over all replicas.  [default: 32]"),
    _option("--device", type=_DEVICES, default="auto", help="Planning for gpu needs no GPU."),
    _option("--card", metavar="NAME", help='Plan for this card, such as "RTX 3060".'),
    _option("--mode", type=click.Choice(["train", "infer"]), default="train", show_default=True),
    _option("--reserve", metavar="SIZE", help="Held back for fragmentation and CUDA."),
    _option("--optimizer", metavar="NAME", help="Instead of the model's own."),
    _option("--loss", metavar="NAME", help="Instead of the model's own."),
    _option(
        "--jit-compile/--no-jit-compile", default=None, help="XLA.  [default: as Keras decides]"
    ),
    _option("--replicas", type=int, help="Plan for this many devices, each with the budget."),
)
_QUALITY = _option(
    "--max-quality-loss", default="1%", callback=_fraction, show_default=True, help="Relative."
)
_HARSHEST = "The harshest tier permitted."
_FORCE = _option("--force", is_flag=True, help="Replace earlier results.")
_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


@click.command(context_settings=_SETTINGS, no_args_is_help=True)
@_option("--budget", metavar="SIZE", help="Such as 8GB.  [default: your card]")
@_WORKLOAD
@_option("--allow", type=click.Choice(TIERS), default="structural", help=_HARSHEST)
@_option("--passes", metavar="A,B", help="Use only these passes.")
@_option(
    "--max-slowdown",
    type=float,
    default=3.0,
    show_default=True,
    help="Beyond it, prefer an approximate plan.",
)
@_option("--own-loop", is_flag=True, help="Plan for your own GradientTape loop, not for fit.")
@_option("--fresh-weights", is_flag=True, help="The weights may be initialised anew.")
@_option("--validation-data", metavar="FILE", help="To score a lossy rewrite on.")
@_QUALITY
@_option("--validate/--no-validate", default=True, help="Check the plan by training briefly.")
@_option("--out", type=Path, metavar="DIR", help="[default: NAME.shrunk]")
@_FORCE
@_MODEL
@click.version_option(package_name="keras-shrink", prog_name="shrink")
def rewrite(
    model: str, budget: str | None, out: Path | None, force: bool, as_json: bool, **given: Any
) -> None:
    """Rewrite a Keras model to train within a memory budget, and export it to ONNX.

    MODEL is a model file, file.py or file.py:function for a function that builds one, or a KerasHub
    preset: its folder, or hf://owner/name.

    \b
    shrink run train.py     runs a training script, unchanged, within the budget
    shrink estimate MODEL   says what takes the memory, and which card it needs
    shrink export MODEL     only writes the ONNX file

    Exit status: 0 done, 1 internal error, 2 bad input, 3 no plan fits, 4 validation failed.
    """
    options, folder = _checked(budget, given), out or outputs.default_folder(model)
    inputs = (model, given["data"], given["validation_data"], given["weights"])
    outputs.check_folder(folder, inputs, force=force)
    with outputs.staged(folder, force=force) as stage, _working() as (commands, say):
        report = commands.rewrite(model, budget, options, say, stage)
        written = ", ".join(sorted(file.name for file in stage.iterdir()))
    _show(report.to_dict() if as_json else f"{report}\n\nWrote {written} to {folder}")


@click.command(context_settings=_SETTINGS, no_args_is_help=True)
@_option("--budget", metavar="SIZE", help="Also say whether it fits this, and at which batch size.")
@_WORKLOAD
@_MODEL
def estimate(model: str, budget: str | None, as_json: bool, **given: Any) -> None:
    """Say what takes MODEL's memory, and which card holds it. Nothing is allocated or run."""
    options = _checked(budget, given)
    with _working(exports=False) as (commands, _):
        found = commands.size_up(model, budget, options)
        answer = found.to_dict() if as_json else str(found)
    _show(answer)


@click.command(context_settings=_SETTINGS, no_args_is_help=True)
@_option(
    "--precision",
    type=click.Choice(["float32", "float16", "int8"]),
    help="[default: float32, or as planned for inference]",
)
@_option("--device", type=_DEVICES, default="auto", help="Where the file runs. It affects int8.")
@_QUALITY
@_option("--out", type=Path, metavar="FILE", help="[default: NAME.onnx]")
@_FORCE
@_MODEL
def export(
    model: str, precision: str | None, out: Path | None, force: bool, as_json: bool, **given: Any
) -> None:
    """Write MODEL as an ONNX file that has been run and compared with Keras."""
    options, path = _checked(None, given), out or outputs.default_folder(model).with_suffix(".onnx")
    path = path.expanduser()
    outputs.check_file(path, (model, given["data"], given["weights"]), force=force)
    with outputs.staged_file(path, force=force) as (file, _), _working() as (commands, say):
        say("Exporting ONNX")
        report = commands.export(model, file, precision, options)
    report = dataclasses.replace(report, path=str(path))
    _show(report.to_dict() if as_json else str(report))


@click.command(
    context_settings=_SETTINGS | {"allow_interspersed_args": False}, no_args_is_help=True
)
@_option("--budget", metavar="SIZE", help="Such as 8GB.  [default: your card]")
@_option("--allow", type=click.Choice(TIERS), default="exact", show_default=True, help=_HARSHEST)
@_option("--passes", metavar="A,B", help="Use only these passes.")
@_option("--reserve", metavar="SIZE", help="Held back for fragmentation and CUDA.")
@_QUALITY
@_option("--validate/--no-validate", default=True, help="Check a plan by training briefly.")
@_option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as for python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(script: str, arguments: tuple[str, ...], is_module: bool, **given: Any) -> None:
    """Run SCRIPT as Python would, and keep its Keras models within a memory budget.

    shrink's options go before SCRIPT. All that follows it is the script's own.

    Exit status: the script's own, or 3 if no plan fits and 4 if none passes validation.
    """
    _checked(given["budget"], {key: value for key, value in given.items() if key != "budget"})
    launch(["-m", script] if is_module else [script], arguments, given)


def _checked(budget: str | None, given: dict[str, Any]) -> Options:
    if budget is not None and not card.is_automatic(budget):
        parse_size(budget)
    return Options(**given)


def _show(answer: str | dict[str, Any]) -> None:
    click.echo(answer if isinstance(answer, str) else json.dumps(answer, indent=2))


@contextlib.contextmanager
def _working(*, exports: bool = True) -> Iterator[tuple[Any, Callable[[str], None]]]:
    with _output_silenced() as terminal, progress(True, terminal) as say:
        with starting_up():
            from shrink import commands

        with commands.sparing_an_import() if exports else contextlib.nullcontext():
            commands.leave_the_gpu_to_workers()
            yield commands, say


@contextlib.contextmanager
def _output_silenced() -> Iterator[TextIO]:
    """Discard what TensorFlow and the user's code print, and give the real standard error."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    streams = (sys.stdout, sys.stderr)
    kept = [os.dup(descriptor) for descriptor in (1, 2)]
    with (
        open(os.devnull, "w") as sink,
        open(kept[1], "w", errors="replace", closefd=False) as terminal,
    ):
        try:
            for descriptor in (1, 2):
                os.dup2(sink.fileno(), descriptor)
            with warnings.catch_warnings(action="ignore"):
                yield terminal
        finally:
            terminal.flush()
            for descriptor, (stream, copy) in enumerate(zip(streams, kept, strict=True), start=1):
                stream.flush()
                os.dup2(copy, descriptor)
    for copy in kept:
        os.close(copy)


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    command, name = rewrite, "shrink"
    others = {"estimate": estimate, "export": export, "run": run}
    if arguments and arguments[0] in others and not _names_model_run(arguments):
        command = others[arguments[0]]
        name, arguments = f"shrink {arguments[0]}", arguments[1:]
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    try:
        return int(command.main(arguments, name, standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return InputError.exit_status
    except (click.Abort, KeyboardInterrupt):
        return _fail("Interrupted. Nothing was written.", _INTERRUPTED)
    except ShrinkError as error:
        return _fail(str(error), error.exit_status)
    except Exception as error:
        with tempfile.NamedTemporaryFile("w", prefix="shrink-", suffix=".log", delete=False) as log:
            traceback.print_exc(file=log)
        cause = f"{type(error).__name__}: {first_line(error)}"
        return _fail(f"Internal error ({cause}). The traceback is in {log.name}.", 1)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _names_model_run(arguments: list[str]) -> bool:
    """Whether "run" is a model's file or folder, with no script after it."""
    if arguments[0] != "run" or not Path("run").exists():
        return False
    try:
        rewrite.make_context("shrink", list(arguments), help_option_names=[])
    except click.ClickException:
        return False
    return True


def _fail(message: str, status: int) -> int:
    click.echo(f"shrink: {message}", err=True)
    return status
