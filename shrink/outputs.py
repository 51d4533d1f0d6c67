"""The output folder or ONNX file, which appears whole or not at all."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from shrink import staging
from shrink.errors import InputError

_OURS = ("model.keras", "model.onnx.data", "model.onnx", "report.html", "report.json")


def default_folder(model: str) -> Path:
    file, _, function = model.rpartition(":")
    path = Path(file if file.endswith(".py") and function.isidentifier() else model)
    return Path(f"{path.resolve().stem}.shrunk")


def check_folder(folder: Path, inputs: Iterable[str | None], *, force: bool) -> None:
    for directory in (folder.absolute().parent, folder):
        staging.clear_dead(directory)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder. Choose another --out.")
    if folder.exists() and not force:
        raise InputError(
            f"{folder} exists. Pass --force to write into it, or choose another --out."
        )
    _check_inputs([folder / name for name in _OURS], inputs)


def check_file(path: Path, inputs: Iterable[str | None], *, force: bool) -> None:
    staging.clear_dead(path.parent)  # which may bring an earlier file back
    _check_not_a_folder(path)
    _check_inputs([path, path.with_name(f"{path.name}.data")], inputs)
    if path.exists() and not force:
        raise InputError(f"{path} exists. Pass --force to replace it, or choose another --out.")


def _check_inputs(replaced: Iterable[Path], inputs: Iterable[str | None]) -> None:
    resolved = {path.resolve() for path in replaced}
    for given in filter(None, inputs):
        if Path(given).resolve() in resolved:
            raise InputError(f"The results would replace {given}. Choose another --out.")


def _check_not_a_folder(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, such as {path / 'model.onnx'}.")


@contextlib.contextmanager
def staged(folder: Path, *, force: bool) -> Iterator[Path]:
    """Gives a folder to fill. Its files reach `folder` only if the block succeeds.

    In a folder that exists by then, `force` replaces shrink's own files, and no others.
    """
    missing = [parent for parent in folder.absolute().parents if not parent.exists()]
    try:
        folder.absolute().parent.mkdir(parents=True, exist_ok=True)
        with staging.stage_in(folder if folder.is_dir() else folder.absolute().parent) as stage:
            (fresh := stage / "new").mkdir()
            yield fresh
            if not staging.renamed_if_free(fresh, folder):
                if not (force and folder.is_dir()):
                    raise _taken(folder, staging.set_aside(fresh, folder))
                with staging.turn(folder):
                    staging.swap(fresh, folder, _OURS)
    except OSError as error:
        raise InputError(
            f"The results cannot be written to {folder}: {_cause(error)}. "
            "Free some space, or choose another --out."
        ) from error
    finally:
        for parent in () if folder.exists() else missing:
            with contextlib.suppress(OSError):
                parent.rmdir()


@contextlib.contextmanager
def staged_file(path: Path, *, force: bool) -> Iterator[tuple[Path, Path]]:
    """Gives a file to write, with or without its `.data`, and a folder for intermediate files."""
    _check_not_a_folder(path)
    directory, data = path.parent, f"{path.name}.data"
    try:
        staging.clear_dead(directory)
        with staging.stage_in(directory) as stage:
            (fresh := stage / "new").mkdir()
            yield fresh / path.name, stage
            with staging.turn(directory):
                # Keep a lone .data file: it may belong to an ONNX file that the user has renamed.
                names = [data] if path.exists() or (fresh / data).exists() else []
                names.append(path.name)
                taken = [directory / name for name in names if (directory / name).exists()]
                if taken and not force:
                    raise _taken(taken[-1], staging.set_aside(fresh, path) / path.name)
                staging.swap(fresh, directory, names)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {_cause(error)}. Name a file in a writable folder with room."
        ) from error


def _taken(target: Path, kept: Path) -> InputError:
    return InputError(
        f"{target} exists now, perhaps from another run, and only --force replaces it. "
        f"This run's results are in {kept}."
    )


def _cause(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else str(error)
