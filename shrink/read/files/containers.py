"""Zip archives and HDF5 files, opened in place and checked before anything is read from them."""

import contextlib
import io
import math
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

import h5py

from shrink.errors import InputError, first_line
from shrink.read.files import limits

WEIGHTS = "model.weights.h5"


def damaged(path: Path | str, cause: BaseException | str) -> InputError:
    detail = cause if isinstance(cause, str) else first_line(cause)
    return InputError(f"{path} is truncated or damaged ({detail}). Copy or download it again.")


def member_offset(path: Path, member: zipfile.ZipInfo) -> int:
    """Where a member's bytes begin in its archive."""
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)  # the last 4 of the local header's 30 bytes
        name_length, extra_length = struct.unpack("<HH", file.read(4))
    return int(member.header_offset + 30 + name_length + extra_length)


class _Window(io.RawIOBase):
    """A byte range of a file, as a file. Unlike a zip member, it seeks without reading."""

    def __init__(self, path: Path, start: int, size: int) -> None:
        self._file = path.open("rb")
        self._start, self._size, self._position = start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        wanted = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        count = self._file.readinto(wanted)
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


class Archive:
    """A .keras file, or the folder that Keras writes with `zipped=False`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.is_dir():
            check_no_links_out(path)
            files = (file for file in path.rglob("*") if file.is_file())
            self.sizes = {file.relative_to(path).as_posix(): file.stat().st_size for file in files}
            return
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
        if len(members) > limits.ARCHIVE_MEMBERS:
            raise InputError(
                f"{path} holds {len(members):,} files, and the limit is "
                f"{limits.ARCHIVE_MEMBERS:,}. Save the model again with Keras."
            )
        self.sizes = {member.filename: member.file_size for member in members}
        limits.check_expansion(str(path), sum(self.sizes.values()), path.stat().st_size)
        for name in self.sizes:
            inside = PurePosixPath(name.replace("\\", "/"))
            if inside.is_absolute() or ".." in inside.parts or ":" in name:
                raise InputError(
                    f"{path} holds the path {name!r}, which leads out of the archive. "
                    "Save the model again with Keras."
                )

    def config(self, name: str = "config.json") -> Any:
        limits.check_config_size(self.sizes[name])
        with self._stream(name) as file:
            return limits.parse_config(file.read())

    @contextlib.contextmanager
    def _stream(self, name: str) -> Iterator[IO[bytes]]:
        if self.path.is_dir():
            with (self.path / name).open("rb") as file:
                yield file
        else:
            with zipfile.ZipFile(self.path) as archive, archive.open(name) as member:
                yield member

    @contextlib.contextmanager
    def weights(self) -> Iterator[Any]:
        """The weights as a seekable file, after a check of their checksum."""
        if WEIGHTS not in self.sizes:
            raise damaged(self.path, f"it has no {WEIGHTS}")
        with self._stream(WEIGHTS) as file:
            if self.path.is_dir():
                yield file
                return
            with zipfile.ZipFile(self.path) as archive:
                member = archive.getinfo(WEIGHTS)
            if member.compress_type != zipfile.ZIP_STORED:
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(file, copy)
                    yield copy
                return
            while file.read(1 << 22):  # zipfile compares the checksum at the end
                pass
        with _Window(self.path, member_offset(self.path, member), member.file_size) as window:
            yield window

    @contextlib.contextmanager
    def assets(self) -> Iterator[Path | None]:
        """A folder with the files that layers saved, such as vocabularies."""
        names = [name for name in self.sizes if name.replace("\\", "/").startswith("assets/")]
        if not names:
            yield None
            return
        with tempfile.TemporaryDirectory(prefix="shrink-") as folder:
            for name in names:
                target = Path(folder, name.replace("\\", "/"))
                target.parent.mkdir(parents=True, exist_ok=True)
                with self._stream(name) as source, target.open("wb") as copy:
                    shutil.copyfileobj(source, copy)
            yield Path(folder, "assets")


def check_no_links_out(folder: Path) -> None:
    # A download cache, such as Hugging Face's, links each file to a `blobs` folder of its own.
    for file in folder.rglob("*"):
        target = file.resolve()
        if not target.is_relative_to(folder.resolve()) and target.parent.name != "blobs":
            raise InputError(
                f"{file} is a link out of the model's folder, and a model may not read other "
                "files. Replace it with a copy."
            )


@contextlib.contextmanager
def open_hdf5(source: Any, path: Path) -> Iterator[h5py.File]:
    """Open an HDF5 file that refers to no other file and does not expand beyond the limit."""
    try:
        file = h5py.File(source, "r", locking=False if isinstance(source, Path) else None)
    except OSError as error:
        raise damaged(path, error) from None
    with file:
        _check_hdf5(file, path)
        yield file


def _check_hdf5(file: h5py.File, path: Path) -> None:
    links: list[tuple[bytes, int]] = []
    file.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
    expanded = 0
    for name, kind in links:
        item = file[name] if kind == h5py.h5l.TYPE_HARD else None
        is_array = isinstance(item, h5py.Dataset)
        if item is None or (is_array and (item.external or item.is_virtual)):
            raise InputError(
                f"In {path}, {name.decode(errors='replace')!r} is a link or is stored externally, "
                "and a model may not read other files. Save the model again with Keras."
            )
        if is_array:
            expanded += math.prod(item.shape or ()) * item.dtype.itemsize
    limits.check_expansion(f"The arrays in {path}", expanded, file.id.get_filesize())


def text(value: Any) -> str:
    """An HDF5 attribute as text: h5py gives bytes or str, depending on the writer."""
    return value.decode() if isinstance(value, bytes) else str(value)
