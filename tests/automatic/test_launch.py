"""`shrink run` against `python`, on scripts that need no TensorFlow."""

import signal
import subprocess

import pytest

from shrink.cli import _names_model_run
from tests.automatic.running import PYTHON, SHRINK_RUN, run

SCRIPT = """
import sys
print(__name__, __file__, sys.argv, sys.path, __spec__ and __spec__.name)
print("tensorflow" in sys.modules, sys.modules["sitecustomize"].__file__)
if "raise" in sys.argv:
    raise KeyError("theirs")
sys.exit(7)
"""


@pytest.mark.parametrize(
    "arguments", ["train.py --budget 3 -h -- x", "-m train -m --allow", "train.py raise", "no.py"]
)
def test_it_behaves_as_python_does(arguments, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("")
    commands = PYTHON, [*SHRINK_RUN, "--budget", "8GB"]
    environment = {"PYTHONPATH": str(tmp_path / "site")}
    plain, ours = (run([*each, *arguments.split()], tmp_path, environment) for each in commands)
    assert plain.returncode
    assert (ours.returncode, ours.stdout, ours.stderr) == (
        plain.returncode,
        plain.stdout,
        plain.stderr,
    )


def test_ctrl_c_reaches_the_script(tmp_path):
    code = "import time\ntry:\n print(flush=True)\n time.sleep(60)\nfinally:\n print('saved')"
    (tmp_path / "train.py").write_text(code)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*SHRINK_RUN, "train.py"],
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate()
    assert (process.returncode, output) == (-signal.SIGINT, "saved\n")
    assert errors.endswith("KeyboardInterrupt\n")


def test_shrinks_errors_end_with_their_message_and_status(tmp_path):
    (tmp_path / "train.py").write_text("import shrink\nraise shrink.BudgetError('No plan.', 1)")
    done = run([*SHRINK_RUN, "train.py"], tmp_path, {})
    assert (done.returncode, done.stderr) == (3, "shrink: No plan.\n")
    for arguments, cause in (("--budget lots train.py", "lots"), ("a.ipynb", "shrink.auto()")):
        done = run([*SHRINK_RUN, *arguments.split()], tmp_path, {})
        assert done.returncode == 2 and cause in done.stderr


def test_a_model_that_is_named_run_is_still_rewritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not _names_model_run(["run", "--budget", "8GB"])
    (tmp_path / "run").mkdir()
    assert _names_model_run(["run", "--budget", "8GB"])
    assert not _names_model_run(["run", "--budget", "8GB", "train.py"])
