"""Run the steps that gpu.py kept in a folder on a real card, for their times and peaks.

    python benchmarks/replay.py DIR card.json                   # every cell of the table
    python benchmarks/replay.py DIR card.json --fitting         # plain, and those within budget
    python benchmarks/replay.py DIR card.json 'resnet50.*' '*.shrink-*'

It needs JAX with CUDA, xla.py and roofline.py, but no TensorFlow. The file is written after each
step, and a step that it already has is not run again. `gpu.py --real card.json` reads it.
"""

import argparse
import fnmatch
import functools
import json
import math
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xla

Facts = dict[str, Any]
_TIMED_RUNS = 5
_XLA_SHARE = 0.8  # of a card's memory, which XLA takes as its limit


def choose(folder: Path, patterns: list[str], *, fitting: bool) -> list[Facts]:
    """The table's steps whose names match, workload by workload."""
    steps = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    return [
        step
        for step in steps
        if step.get("shown")
        and any(fnmatch.fnmatch(step["name"], pattern) for pattern in patterns or ["*"])
        and (not fitting or step["fits"] or step["name"].endswith(".plain"))
    ]


def options_for(card_bytes: int) -> Any:
    """Compile options under which XLA recomputes as for such a card, whatever the real one."""
    from jax._src import compiler

    def varint(number: int) -> bytes:
        return (
            bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
        )

    # JAX has no setter for it, so it is appended to the serialised options, where protocol buffers
    # merge it in: `device_memory_size` is field 15 of `executable_build_options`, field 3.
    limit = varint(15 << 3) + varint(int(_XLA_SHARE * card_bytes))
    options = compiler.get_compile_options(1, 1)
    message = options.SerializeAsString() + varint(3 << 3 | 2) + varint(len(limit)) + limit
    return type(options).ParseFromString(message)


def compile_step(folder: Path, step: Facts, device: Any) -> tuple[Any, list[Any]]:
    # It could not run, and autotuning would take long to find that out.
    if step["peak_bytes"] > (device.memory_stats() or {}).get("bytes_limit", math.inf):
        raise MemoryError("larger than the card")
    options = options_for(step.get("card_bytes", xla.UNLIMITED))
    return xla.build(folder / step["program"], device, device.client.compile_and_load, options)


@functools.cache
def _noise() -> Any:
    import numpy as np

    return np.random.default_rng(0).normal(0, 0.05, 2**22 + 1).astype("float32")


def argument(shape: tuple[int, ...], element: str) -> Any:
    """Random floats, since a card draws less power on zeros and so runs faster.

    Integers are zero, which is valid as a label, a token and a counter alike.
    """
    import jax.numpy as jnp
    import numpy as np

    if element.startswith(("f", "bf")):
        return np.resize(_noise(), shape).astype(jnp.dtype(element.replace("f", "float")))
    name = element.replace("i", "int")
    return np.ones(shape, bool) if element == "i1" else np.zeros(shape, name)


def run_step(step: Facts, executable: Any, arguments: list[Any], device: Any) -> Facts:
    import jax

    values, seconds = [argument(*each) for each in arguments], []
    for _ in range(1 + _TIMED_RUNS):
        # Each run consumes its arguments, since the updated weights take their place.
        inputs = jax.block_until_ready(jax.device_put(values, device))
        started = time.perf_counter()
        jax.block_until_ready(executable.execute(inputs))
        seconds.append(time.perf_counter() - started)
        del inputs
    # The allocator's own peak cannot be reset between steps. These are the buffers that the step
    # takes from it, with the workspaces that autotuning chose.
    sizes = executable.get_compiled_memory_stats()
    fresh_results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return {
        "peak_bytes": sizes.argument_size_in_bytes + fresh_results + sizes.temp_size_in_bytes,
        "update_seconds": statistics.median(seconds[1:]) * step.get("micro_steps", 1),
        "run_seconds": seconds[1:],
    }


def replay(folder: Path, steps: list[Facts], output: Path, device: Any, threads: int) -> bool:
    """Whether every step ran."""
    import jax

    run = {"card": device.device_kind, "jax": jax.__version__, "steps": {}}
    if output.exists():
        run = json.loads(output.read_text())
        if run["card"] != device.device_kind:
            raise SystemExit(f"{output} is from another card: {run['card']}.")
    done = {(name, real["digest"]) for name, real in run["steps"].items() if "error" not in real}
    steps = [step for step in steps if (step["name"], step["digest"]) not in done]
    # In rounds, so that a run which is cut short leaves results. Nothing is timed during a round's
    # compilations, since autotuning uses the card.
    for start in range(0, len(steps), 2 * threads):
        this_round = steps[start : start + 2 * threads]
        with ThreadPoolExecutor(threads) as pool:
            compiled = [pool.submit(compile_step, folder, step, device) for step in this_round]
        for step, future in zip(this_round, compiled, strict=True):
            try:
                real = run_step(step, *future.result(), device)
                said = f"{real['peak_bytes'] / 1e9:.2f} GB, {real['update_seconds'] * 1e3:.1f} ms"
            except Exception as error:
                said = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
                real = {"error": said}
            run["steps"][step["name"]] = real | {"digest": step["digest"]}
            partial = output.with_suffix(".partial")
            partial.write_text(json.dumps(run, indent=1) + "\n")
            partial.replace(output)
            print(f"{step['name']}: {said}", flush=True)
    return not any("error" in run["steps"][step["name"]] for step in steps)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("programs", type=Path, help="the folder that gpu.py filled")
    parser.add_argument("output", type=Path, help="the JSON file to write or to add to")
    parser.add_argument("patterns", nargs="*", help="of the steps' names (default: all)")
    parser.add_argument("--fitting", action="store_true", help="skip rivals that miss the budget")
    parser.add_argument("--threads", type=int, default=6, help="compilations at a time")
    parser.add_argument("--platform", default="cuda", help="JAX's; cpu tries the tool out")
    parser.add_argument("--list", action="store_true", help="only name the steps")
    args = parser.parse_intermixed_args()
    steps = choose(args.programs, args.patterns, fitting=args.fitting)
    if not steps:
        parser.error(f"no such step in {args.programs}")
    if args.threads < 1:
        parser.error("--threads must be at least 1")
    if args.list:
        print("\n".join(step["name"] for step in steps))
        return 0
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    import jax

    jax.config.update("jax_enable_x64", True)  # TensorFlow's counters and seeds have 64 bits
    try:
        device = jax.devices(args.platform)[0]
    except RuntimeError as error:
        raise SystemExit(f"JAX finds no {args.platform} device.") from error
    args.output.parent.mkdir(parents=True, exist_ok=True)
    return int(not replay(args.programs, steps, args.output, device, args.threads))


if __name__ == "__main__":
    sys.exit(main())
