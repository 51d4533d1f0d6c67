"""How much later a script's first step ends under `shrink run`, once its plan is cached.

    python -m benchmarks.restart --budget 100MB train.py [its arguments]

The script must call `fit`, and must fit this machine under plain Python too.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

UNTIL_FIRST_STEP = """
import os, runpy, sys
import keras

keras.callbacks.CallbackList.on_train_batch_end = lambda *_, **__: os._exit(0)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
sys.exit("The script never reached a step of `fit`.")
"""


def seconds(command, folder):
    """On the clock, and on the processors."""

    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start, before = time.perf_counter(), used()
    environment = os.environ | {"XDG_CACHE_HOME": folder}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return time.perf_counter() - start, used() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budget", required=True)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "first_step.py").write_text(UNTIL_FIRST_STEP)
        script = ["first_step.py", str(given.script.resolve()), *given.arguments]
        plain = [sys.executable, *script]
        shrunk = [sys.executable, "-m", "shrink", "run", "--budget", given.budget, *script]
        first = seconds(shrunk, folder)[0]
        pairs = [(seconds(plain, folder), seconds(shrunk, folder)) for _ in range(given.repeats)]
    print(f"{given.script.name}: the first run takes {first:.1f} s")
    for index, clock in enumerate(("wall", "CPU")):
        usual = statistics.median(theirs[index] for theirs, _ in pairs)
        ratio = statistics.median(ours[index] / theirs[index] for theirs, ours in pairs)
        print(f"  {clock}: plain Keras {usual:.1f} s, a second run {ratio:.2f} times that")


if __name__ == "__main__":
    main()
