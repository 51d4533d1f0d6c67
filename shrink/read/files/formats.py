"""Tells from its content what kind of file a path is."""

import zipfile
from pathlib import Path
from typing import Literal

from shrink.errors import InputError
from shrink.read.files.containers import damaged

Format = Literal["archive", "hdf5", "json", "saved_model", "checkpoint", "python"]

_READS = "shrink reads .keras, .h5, Keras SavedModel folders, .json with --weights, and .py."
_NEEDS_KERAS = "shrink rewrites Keras models: give it the Keras model, as .keras or .h5."


def head_of(path: Path, what: str) -> bytes:
    """The first bytes of a file that exists and has real content."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"The {what} {path} is not a file. Give the path of a file.")
        with path.open("rb") as file:
            head = file.read(4096)
    except FileNotFoundError:
        raise InputError(f"The {what} {path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(
            f"The {what} {path} cannot be read ({error.strerror}). Check its path and permissions."
        ) from None
    if not head:
        raise InputError(f"The {what} {path} is empty. Copy or download it again.")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(
            f"{path} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its "
            "repository, or download the raw file."
        )
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{path} is a web page, and not the file itself. Download the raw file.")
    return head


def recognise(path: Path, what: str = "model file") -> tuple[Format, Path]:
    """The format, and the path to open: a file of a SavedModel stands for its folder."""
    if path.is_dir():
        if (path / "saved_model.pb").is_file():
            return "saved_model", path
        if (path / "config.json").is_file() and (path / "metadata.json").is_file():
            return "archive", path
        if (path / "model.keras").is_file():
            return recognise(path / "model.keras", what)
        raise InputError(f"The folder {path} holds no saved_model.pb and no Keras model. {_READS}")
    if not path.exists() and Path(f"{path}.index").is_file():
        return "checkpoint", path
    head = head_of(path, what)
    if head.startswith(b"PK"):
        _check_keras_zip(path)
        return "archive", path
    # An HDF5 file may begin with a user block of 512 bytes times a power of two.
    if any(head.startswith(b"\x89HDF", start) for start in (0, 512, 1024, 2048)):
        return "hdf5", path
    if path.name in ("saved_model.pb", "keras_metadata.pb"):
        return recognise(path.parent, what)
    if path.suffix == ".index":
        return "checkpoint", path.with_suffix("")
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
        return "json", path
    if path.suffix == ".py":
        return "python", path
    if kind := _foreign_kind(head):
        raise InputError(f"{path} is {kind}. {_NEEDS_KERAS}")
    raise InputError(f"{path} is not a model in a format that shrink knows. {_READS}")


def _check_keras_zip(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise damaged(path, error) from None
    if "config.json" in names:
        return
    if any(name.endswith("data.pkl") for name in names):
        raise InputError(f"{path} is a PyTorch file. {_NEEDS_KERAS}")
    if names and all(name.endswith(".npy") for name in names):
        raise InputError(f"{path} holds NumPy arrays, and no model. Pass it with --data.")
    raise InputError(f"{path} is a zip archive, but not a Keras model. Unpack it first. {_READS}")


def _foreign_kind(head: bytes) -> str | None:
    if head[4:8] == b"TFL3":
        return "a TensorFlow Lite file"
    if head[0] == 0x80 and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return "a PyTorch file or another pickle, which shrink never loads"
    if head[8:10] == b'{"':
        return "a safetensors file, as PyTorch writes"
    # Protocol buffers: ONNX opens with its IR version, and a GraphDef with a node.
    if head[0] == 0x08 and head[2:3] in (b"\x12", b"\x1a", b"\x22", b"\x28", b"\x3a"):
        return "an ONNX file"
    if head[0] == 0x0A and b"Placeholder" in head:
        return "a frozen TensorFlow graph"
    if head.startswith(b"\x93NUMPY"):
        return "a NumPy array, which belongs after --data"
    return None
