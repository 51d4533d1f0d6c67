import contextlib
import errno
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from shrink import outputs, staging
from shrink.errors import InputError


@pytest.mark.parametrize("model", ["net.h5", "a/net.py", "net.py:build", "a/net/"])
def test_the_default_folder_is_named_for_the_model(model):
    assert outputs.default_folder(model) == Path("net.shrunk")


def test_a_full_disk_leaves_nothing_behind(tmp_path):
    with (
        pytest.raises(InputError, match="No space"),
        outputs.staged(tmp_path / "a" / "b", force=False) as stage,
    ):
        (stage / "model.keras").write_text("half")
        raise OSError(errno.ENOSPC, "")
    assert not list(tmp_path.iterdir())


def test_only_our_own_files_are_replaced_and_only_on_success(tmp_path):
    before = {"model.keras": "old", "model.onnx": "old", "notes.txt": "mine"}
    for name, text in before.items():
        (tmp_path / name).write_text(text)

    def contents():
        return {file.name: file.read_text() for file in tmp_path.iterdir()}

    with pytest.raises(KeyboardInterrupt), outputs.staged(tmp_path, force=True) as stage:
        (stage / "model.keras").write_text("new")
        raise KeyboardInterrupt
    assert contents() == before
    with outputs.staged(tmp_path, force=True) as stage:
        (stage / "model.keras").write_text("new")
    assert contents() == {"model.keras": "new", "notes.txt": "mine"}


def test_the_input_is_never_replaced(tmp_path):
    with pytest.raises(InputError, match="would replace"):
        outputs.check_folder(tmp_path, [str(tmp_path / "model.keras")], force=True)


# A run that sends itself a signal just before its n-th change to the disk, or else while it works.
RUN = """
import os, sys
from pathlib import Path
from shrink import outputs

kind, target, text, force, left, signal = sys.argv[1:]
left = int(left)

def count(event, arguments):
    global left
    if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") and (left := left - 1) == 0:
        os.kill(os.getpid(), int(signal))

def write(*files):
    for file in files:
        file.write_text(text)
    if text == "working":
        os.kill(os.getpid(), int(signal))

sys.addaudithook(count)
if kind == "folder":
    with outputs.staged(Path(target), force=force == "True") as stage:
        write(stage / "model.onnx", stage / "model.onnx.data")
else:
    with outputs.staged_file(Path(target, "model.onnx"), force=force == "True") as (file, _):
        write(file, file.with_name("model.onnx.data"))
"""
KINDS = pytest.mark.parametrize("kind", ["folder", "file"])


def start(kind, folder, text, *, force=True, at=0, send=signal.SIGKILL):
    arguments = map(str, (kind, folder, text, force, at, int(send)))
    command = [sys.executable, "-c", RUN, *arguments]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def finish(run):
    run.communicate(timeout=60)
    return run.returncode


def until_stopped(run):
    """False if it ended instead."""
    states = os.WSTOPPED | os.WEXITED | os.WNOWAIT
    return os.waitid(os.P_PID, run.pid, states).si_code == os.CLD_STOPPED


def results(text):
    return dict.fromkeys(("model.onnx", "model.onnx.data"), text)


def fill(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def read(folder):
    return {p.name: read(p) if p.is_dir() else p.read_text() for p in folder.iterdir()}


def later_run(kind, folder):
    if kind == "folder":
        outputs.check_folder(folder, [], force=True)
    else:
        outputs.check_file(folder / "model.onnx", [], force=True)


@pytest.mark.parametrize("force", [False, True])
def test_a_folder_that_appears_meanwhile_is_replaced_only_by_force(tmp_path, force):
    fill(tmp_path / "out-2", {"notes.txt": "mine"})
    refused = pytest.raises(InputError, match=r"only --force.*out-3")
    with (
        contextlib.nullcontext() if force else refused,
        outputs.staged(tmp_path / "out", force=force) as slow,
    ):
        fill(slow, results("slow"))
        with outputs.staged(tmp_path / "out", force=False) as quick:
            fill(quick, results("quick"))
    expected = {"out": results("quick"), "out-3": results("slow")}
    if force:
        expected = {"out": results("slow")}
    assert read(tmp_path) == {**expected, "out-2": {"notes.txt": "mine"}}


@pytest.mark.parametrize("names", [["model.onnx"], ["model.onnx.data"], list(results(""))])
def test_neither_a_file_nor_its_weights_are_replaced_without_force(tmp_path, names):
    theirs = dict.fromkeys(names, "quick")
    with (
        pytest.raises(InputError, match=r"only --force.*model\.onnx-2/model\.onnx"),
        outputs.staged_file(tmp_path / "model.onnx", force=False) as (file, _),
    ):
        fill(file.parent, results("slow"))
        fill(tmp_path, theirs)
    assert read(tmp_path) == {**theirs, "model.onnx-2": results("slow")}


def test_old_weights_go_with_their_graph_and_stay_without_it(tmp_path):
    fill(tmp_path, {**results("old"), "other.onnx.data": "old"})
    for name in ("model.onnx", "other.onnx"):
        with outputs.staged_file(tmp_path / name, force=True) as (file, _):
            file.write_text("new")
    assert read(tmp_path) == {"model.onnx": "new", "other.onnx": "new", "other.onnx.data": "old"}


@KINDS
@pytest.mark.parametrize("force", [False, True])
def test_runs_that_finish_together_never_mix_their_files(tmp_path, kind, force):
    folder = tmp_path / "out" if kind == "folder" else tmp_path
    runs = [start(kind, folder, n, force=force, at=3, send=signal.SIGSTOP) for n in range(4)]
    stopped = [until_stopped(run) for run in runs]
    for run in runs:
        run.send_signal(signal.SIGCONT)
    winners = [str(n) for n, run in enumerate(runs) if finish(run) == 0]
    assert all(stopped) and len(winners) == (4 if force else 1)
    found = [results(p.read_text()) for p in tmp_path.rglob("model.onnx")]
    assert found == [
        {name: (p.parent / name).read_text() for name in results("")}
        for p in tmp_path.rglob("model.onnx")
    ]
    assert len(found) == (1 if force else 4) and (folder / "model.onnx").read_text() in winners
    assert not list(tmp_path.rglob(".shrink-*"))


def test_a_new_stage_that_another_run_clears_is_made_again(tmp_path, monkeypatch):
    mkdir = os.mkdir

    def cleared_just_after(path, mode):
        try:
            mkdir(path, mode)
        except FileExistsError:  # filelock makes sure of its folder
            monkeypatch.undo()
            staging.clear_dead(tmp_path)
            raise

    monkeypatch.setattr(os, "mkdir", cleared_just_after)
    with staging.stage_in(tmp_path) as stage:
        assert os.mkdir is mkdir and list(tmp_path.iterdir()) == [stage]


@KINDS
def test_a_kill_at_any_step_leaves_the_old_results_or_the_new_and_no_stage(tmp_path, kind):
    seen = []
    for step in itertools.count(1):
        folder = fill(tmp_path / str(step), results("old"))
        status = finish(start(kind, folder, "new", at=step))
        if (folder / "model.onnx").exists():  # a graph never meets another's weights
            assert (folder / "model.onnx").read_text() == (folder / "model.onnx.data").read_text()
        seen.append((folder / "model.onnx").exists())
        later_run(kind, folder)
        assert read(folder) in (results("old"), results("new"))
        if status != -signal.SIGKILL:
            break
    assert status == 0 and read(folder) == results("new") and not all(seen)


def killed_in_a_swap(folder):
    for step in itertools.count(1):
        fill(folder, results("old"))
        assert finish(start("file", folder, "new", at=step)) == -signal.SIGKILL
        if not (folder / "model.onnx").exists():
            return
        staging.clear_dead(folder)


def test_results_that_a_killed_run_had_moved_away_still_need_force(tmp_path):
    killed_in_a_swap(tmp_path)
    with pytest.raises(InputError, match="--force"):
        outputs.check_file(tmp_path / "model.onnx", [], force=False)
    assert read(tmp_path) == results("old")


def test_undoing_a_swap_keeps_what_the_user_has_written_since(tmp_path):
    killed_in_a_swap(tmp_path)
    fill(tmp_path, {"model.onnx": "mine"})
    later_run("file", tmp_path)
    found = read(tmp_path)
    assert found["model.onnx"] == "mine" and found["earlier-results-2"] == {"model.onnx": "old"}


@KINDS
def test_only_the_stages_of_dead_runs_are_cleared(tmp_path, kind):
    folder = tmp_path / "out" if kind == "folder" else tmp_path
    fill(tmp_path / ".shrink-notes", {"lock": "mine"})
    stopped = start(kind, folder, "working", send=signal.SIGSTOP)
    try:
        assert until_stopped(stopped)
        before = set(tmp_path.iterdir())
        assert finish(start(kind, folder, "working")) == -signal.SIGKILL
        assert set(tmp_path.iterdir()) > before
        later_run(kind, folder)
        assert set(tmp_path.iterdir()) == before
    finally:
        stopped.send_signal(signal.SIGCONT)
    assert finish(stopped) == 0 and (folder / "model.onnx").read_text() == "working"


@KINDS
def test_a_run_that_is_stopped_at_any_step_survives_a_later_one(tmp_path, kind):
    for step in itertools.count(1):
        folder = fill(tmp_path / str(step), results("old"))
        run = start(kind, folder, "new", at=step, send=signal.SIGSTOP)
        try:
            if stopped := until_stopped(run):
                later_run(kind, folder)
        finally:
            run.send_signal(signal.SIGCONT)
        assert finish(run) == 0 and read(folder) == results("new")
        if not stopped:
            break
    assert step > 5
