"""Compile a lowered step with XLA's GPU compiler, for its peak and its modelled time.

    python benchmarks/xla.py step.mlir [--card BYTES] [--python PATH]

It needs no card. The compiler comes with JAX's CUDA plugin (the optional group `bench-gpu`). That
needs other CUDA libraries than TensorFlow does, so it may live in an environment of its own: name
its interpreter with --python or SHRINK_XLA_PYTHON.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import roofline

INTERPRETER_VARIABLE = "SHRINK_XLA_PYTHON"
# XLA recomputes of its own accord when a program outgrows the card. At this size it never does.
UNLIMITED = 10**12
# Autotuning needs a card, and without it cuBLAS is the safe choice for matrix products.
_COMPILE_ONLY_FLAGS = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
_A100 = {
    "core_count": 108,
    "fpus_per_core": 64,
    "clock_rate_ghz": 1.41,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 163 * 1024,
    "shared_memory_per_core": 164 * 1024,
    "l2_cache_size": 40 * 2**20,
    "memory_bandwidth": 2_039 * 10**9,
    "cuda_compute_capability": "{ major: 8 minor: 0 }",
}
_CUDA_CONTEXT_BYTES = 6e8  # assumed


def fits(peak_bytes: int, card_bytes: float) -> bool:
    return peak_bytes + _CUDA_CONTEXT_BYTES <= card_bytes


def examine(program: Path, card_bytes: int = UNLIMITED, python: str = "") -> dict[str, Any]:
    """`peak_bytes` and `modelled_seconds` of a StableHLO file, or an `error`.

    `shortest_seconds` is the modelled time where each conditional takes its cheapest branch.
    """
    interpreter = python or os.environ.get(INTERPRETER_VARIABLE) or sys.executable
    command = [interpreter, __file__, str(program), f"--card={card_bytes}", "--in-this-process"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        dump, log = Path(name), Path(name, "log.txt")
        flags = f"{_COMPILE_ONLY_FLAGS} --xla_dump_to={dump} {os.environ.get('XLA_FLAGS', '')}"
        settings = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags, "TMPDIR": name}

        def assigned() -> bool:  # XLA writes this report after the two files that are read
            return any(dump.glob("*memory-usage-report.txt"))

        with log.open("w") as file:
            compiler = subprocess.Popen(command, env=os.environ | settings, stderr=file)
        # Most of a compilation goes to machine code, which comes later and changes no figure.
        try:
            while compiler.poll() is None and not assigned():
                time.sleep(0.05)
        finally:
            compiler.kill()
            compiler.wait()
        if not assigned():
            lines = log.read_text().strip().splitlines()
            return {"error": lines[-1] if lines else f"exit status {compiler.returncode}"}
        (compiled,) = dump.glob("*after_optimizations.txt")
        (buffers,) = dump.glob("*buffer-assignment.txt")
        module = roofline.parse(compiled.read_text())
        return {
            "peak_bytes": assigned_bytes(buffers.read_text()),
            "modelled_seconds": round(roofline.seconds(module), 5),
            "shortest_seconds": round(roofline.seconds(module, branch=min), 7),
        }


def assigned_bytes(buffer_assignment: str) -> int:
    """Arguments, results and temporaries, as in the statistics of a compiled program."""
    found = re.findall(r"^allocation \d+: size (\d+)(.*)", buffer_assignment, re.MULTILINE)
    return sum(int(size) for size, kind in found if not re.search("constant|thread-local", kind))


def build(
    program: Path, device: Any, compile_with: Callable[..., Any], options: Any
) -> tuple[Any, list[tuple[tuple[int, ...], str]]]:
    """The executable, and the shapes and types of its arguments."""
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax._src.lib.mlir import ir

    # StableHLO has no copy, which TensorFlow puts after each update. A conversion to the same
    # type does as well.
    text = program.read_text().replace("mhlo.copy ", "stablehlo.convert ")
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        types = [
            ir.RankedTensorType(t) for t in ir.SymbolTable(module.operation)["main"].type.inputs
        ]
        arguments = [(tuple(t.shape), str(t.element_type)) for t in types]
        return compile_with(module, xla_client.DeviceList((device,)), options), arguments


def absent_a100(card_bytes: int) -> Any:
    """A device to compile for, which runs nothing."""
    import jax
    from jax.experimental import topologies

    jax.devices()  # loads the CUDA plugin
    card = {**_A100, "device_memory_size": card_bytes}
    fields = " ".join(f"{name}: {value}" for name, value in card.items())
    target = (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "A100" '
        "dnn_version_info { major: 9 minor: 10 }"
    )
    topology = topologies.get_topology_desc("a100", "cuda", target_config=target, topology="1x1x1")
    return topology.devices[0]


def _compile_here(program: Path, card_bytes: int) -> None:
    try:
        from jax._src import compiler
    except ModuleNotFoundError as error:
        raise SystemExit(
            f"{sys.executable} lacks {error.name}. Install the optional group bench-gpu, "
            f"or set {INTERPRETER_VARIABLE} to an interpreter that has it."
        ) from error
    device = absent_a100(card_bytes)
    build(program, device, device.client.compile, compiler.get_compile_options(1, 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("program", type=Path, help="StableHLO text")
    parser.add_argument("--card", type=float, default=UNLIMITED, help="its bytes, as XLA is told")
    parser.add_argument("--python", help="an interpreter that has JAX with its CUDA plugin")
    parser.add_argument("--in-this-process", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.in_this_process:
        _compile_here(args.program, int(args.card))
        return 0
    facts = examine(args.program, int(args.card), args.python)
    print(json.dumps(facts))
    return int("error" in facts)


if __name__ == "__main__":
    sys.exit(main())
