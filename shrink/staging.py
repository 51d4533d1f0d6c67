"""Atomic replacement of output files, safe against concurrent runs and against being killed.

A run writes into a hidden folder beside the output, its stage, and holds a lock there until it
dies. To replace files it takes the directory's lock (its `turn`) and writes a journal first. So a
journal that another run finds under that lock belongs to an interrupted swap, which it undoes.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

_STAGE = re.compile(r"\.shrink-[0-9a-f]{32}")
_TURN, _LOCK, _JOURNAL = ".shrink-lock", "lock", "swap.json"


@contextlib.contextmanager
def stage_in(directory: Path) -> Iterator[Path]:
    """A private folder, removed when the block ends or, after a kill, by `clear_dead`."""
    while True:
        stage = directory.absolute() / f".shrink-{uuid.uuid4().hex}"
        lock = FileLock(stage / _LOCK, blocking=False)
        try:
            stage.mkdir(0o700)
            try:
                lock.acquire()
            except (Timeout, FileNotFoundError, FileExistsError):
                continue  # another run found it unlocked, and is clearing it
            yield stage
            return
        finally:
            _remove(stage, lock)


def clear_dead(directory: Path) -> None:
    """Undo the unfinished swaps of dead runs in `directory`, and remove their stages."""
    if os.path.lexists(directory / _TURN) or _unfinished(directory):
        with contextlib.suppress(OSError), turn(directory, wait=False):
            pass
    for stage in _stages(directory):
        with contextlib.suppress(OSError):  # Timeout is one: that run is alive
            if (stage / _LOCK).exists():
                lock = FileLock(stage / _LOCK, blocking=False)
                lock.acquire()
                _remove(stage, lock)
            else:
                stage.rmdir()


@contextlib.contextmanager
def turn(directory: Path, *, wait: bool = True) -> Iterator[None]:
    """Inside, no other run replaces files in `directory`, and none has left it half replaced."""
    with FileLock(directory / _TURN, blocking=wait):
        try:
            for stage in _unfinished(directory):
                _undo(stage)
            yield
        finally:
            with contextlib.suppress(OSError):
                (directory / _TURN).unlink()  # filelock sends whoever waits on to a new file


def swap(fresh: Path, directory: Path, outdated: Iterable[str]) -> None:
    """In a `turn`, replace the `outdated` files by those in `fresh`: all of them, or none.

    `outdated` ends with the file that refers to the others. It leaves first and arrives last.
    """
    made, known = {file.name for file in fresh.iterdir()}, list(outdated)
    order = [*sorted(made.difference(known)), *known]
    arriving = [name for name in order if name in made]
    leaving = [name for name in reversed(order) if (directory / name).is_file()]
    if len({*arriving, *leaving}) == len(arriving) == 1:
        (fresh / arriving[0]).replace(directory / arriving[0])
        return
    with stage_in(directory) as stage:
        new, old = fresh.rename(stage / "new"), stage / "old"
        old.mkdir()
        journal = {name: _fingerprint(new / name) for name in arriving}
        (stage / "draft").write_text(json.dumps(journal), encoding="utf-8")
        try:
            (stage / "draft").rename(stage / _JOURNAL)
            for name in leaving:
                (directory / name).rename(old / name)
            for name in arriving:
                (new / name).rename(directory / name)
            (stage / _JOURNAL).unlink()
        finally:
            if (stage / _JOURNAL).exists():
                _undo(stage)


def set_aside(folder: Path, like: Path) -> Path:
    """Move `folder` to the first free name among `like-2`, `like-3` and so on."""
    for number in itertools.count(2):
        place = like.with_name(f"{like.name}-{number}")
        if renamed_if_free(folder, place):
            break
    return place


def renamed_if_free(folder: Path, place: Path) -> bool:
    """Rename unless `place` exists. No lock is needed: a rename never replaces a full folder."""
    if os.path.lexists(place):
        return False
    try:
        folder.rename(place)
    except OSError:
        if not os.path.lexists(place):
            raise
        return False
    return True


def _undo(stage: Path) -> None:
    """Roll back a swap. It is safe to repeat, and keeps files that the user has added since."""
    directory, new, old = stage.parent, stage / "new", stage / "old"
    journal = json.loads((stage / _JOURNAL).read_text(encoding="utf-8"))
    for name, fingerprint in reversed(journal.items()):
        if not (new / name).exists() and _fingerprint(directory / name) == fingerprint:
            (directory / name).rename(new / name)
    earlier = sorted(old.glob("*"), reverse=True)  # weights before their graph
    if any(os.path.lexists(directory / file.name) for file in earlier):
        set_aside(old, directory / "earlier-results")
    else:
        for file in earlier:
            file.rename(directory / file.name)
    (stage / _JOURNAL).unlink()


def _fingerprint(file: Path) -> list[int] | None:
    return [file.stat().st_size, file.stat().st_mtime_ns] if file.is_file() else None


def _stages(directory: Path) -> list[Path]:
    """The stages that this user owns. Another user's journal must not move our files."""
    found = []
    for path in directory.glob(".shrink-*"):
        with contextlib.suppress(OSError):
            is_ours = os.name == "nt" or path.lstat().st_uid == os.geteuid()
            if is_ours and _STAGE.fullmatch(path.name) and not path.is_symlink():
                found.append(path)
    return found


def _unfinished(directory: Path) -> list[Path]:
    return [stage for stage in _stages(directory) if (stage / _JOURNAL).exists()]


def _remove(stage: Path, lock: FileLock) -> None:
    """Delete a stage, the lock's file last, so that `clear_dead` can finish after a kill."""
    holds_results = os.path.exists(stage / _JOURNAL)
    try:
        if lock.is_locked and not holds_results:
            for path in stage.iterdir():
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                elif path.name != _LOCK:
                    path.unlink()
            (stage / _LOCK).unlink()
    except OSError:
        pass  # Windows removes no open file
    finally:
        lock.release()
    if not holds_results:
        shutil.rmtree(stage, ignore_errors=True)
