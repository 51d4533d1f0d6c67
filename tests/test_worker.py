import os
import subprocess
import sys
import time

import psutil
import pytest

from shrink.errors import InputError
from shrink.worker import WorkerError, run_in_worker


def test_a_worker_is_another_process_with_its_own_environment():
    assert run_in_worker("os:getenv", "ONLY_THERE", environment={"ONLY_THERE": "yes"}) == "yes"
    assert "ONLY_THERE" not in os.environ


def test_our_errors_come_back_as_they_are_and_others_are_named():
    with pytest.raises(InputError, match="lots"):
        run_in_worker("shrink.sizes:parse_size", "lots")
    with pytest.raises(WorkerError, match="ValueError") as caught:
        run_in_worker("math:sqrt", -1)
    assert "Traceback" in caught.value.log and not caught.value.died


FORKING = """
import os, psutil, pytest
from shrink.worker import WorkerError, WorkerTimeout, keeping_spare, run_in_worker

with keeping_spare("os:getpid"):
    (spare,) = psutil.Process().children()
    assert [run_in_worker("os:getpid") == spare.pid for _ in range(2)] == [True, False]
with keeping_spare("os:getenv"):
    assert run_in_worker("os:getenv", "ONLY_THERE", environment={"ONLY_THERE": "yes"}) == "yes"
with keeping_spare("os:_exit"), pytest.raises(WorkerError, match="status 7"):
    run_in_worker("os:_exit", 7)
with keeping_spare("time:sleep"), pytest.raises(WorkerTimeout):
    run_in_worker("time:sleep", 60, seconds=0.1)
with keeping_spare("never:called"):
    pass
assert not psutil.Process().children()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_a_spare_worker_serves_one_call_as_a_fresh_one_would():
    subprocess.run([sys.executable, "-c", FORKING], check=True)


def test_a_crash_is_an_error():
    with pytest.raises(WorkerError, match="status 7") as caught:
        run_in_worker("os:_exit", 7)
    assert caught.value.died


def test_a_worker_ends_when_its_parent_is_killed(tmp_path):
    code = "from shrink.worker import run_in_worker; run_in_worker('time:sleep', 600)"
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], env=environment) as parent:
        while not (workers := psutil.Process(parent.pid).children()):
            assert parent.poll() is None
            time.sleep(0.05)
        parent.kill()
    _, alive = psutil.wait_procs(workers, timeout=60)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


def test_a_worker_that_hangs_is_ended():
    with pytest.raises(WorkerError, match="no answer in 1 s"):
        run_in_worker("time:sleep", 600, seconds=1)
