"""A roofline time for a program that XLA has compiled for a GPU.

Each kernel takes its launch, plus the longer of its arithmetic and its memory traffic. Loops count
as often as they run. The result is modelled and never measured: it ignores caches, occupancy and
cuDNN's choice of algorithm. It repeats exactly, so use it for the ratio of two programs.
"""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

# An A100's public figures: TF32 and 16-bit tensor cores, and its memory.
FLOPS_PER_SECOND = {4: 156e12, 2: 312e12}
BYTES_PER_SECOND = 2.0e12
LAUNCH_SECONDS = 4e-6  # assumed

FREE = {"parameter", "constant", "tuple", "get-tuple-element"}
FREE |= {"bitcast", "opt-barrier", "after-all"}
SLICES = {"slice", "dynamic-slice", "gather"}
UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # the operand that holds the new values
ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,<=]*)\]")
INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")


@dataclass(frozen=True)
class Instruction:
    arrays: list[tuple[int, list[int]]]  # bytes an element, and dimensions
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(width * math.prod(dims) for width, dims in self.arrays)

    def attribute(self, pattern: str) -> str | None:
        found = re.search(pattern, self.attributes)
        return found[1] if found else None


Computation = dict[str, Instruction]
Module = dict[str, Computation]


def parse(text: str) -> Module:
    module: Module = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
            body = module.setdefault("ENTRY" if header[1] else header[2], {})
        elif module and (found := INSTRUCTION.match(line)):
            name, shape, opcode, operands, attributes = found.groups()
            arrays = [
                (max(1, int(bits or 8) // 8), [int(n) for n in re.findall(r"\d+", dims)])
                for _, bits, dims in ARRAY.findall(shape)
            ]
            names = re.findall(r"%([^\s,]+)", operands)
            body[name] = Instruction(arrays, opcode, names, attributes or "")
    return module


def flops(op: Instruction, body: Computation) -> float:
    result, target = op.arrays[0][1], op.attribute(r'custom_call_target="([^"]+)"') or ""
    operands = [body[name].arrays[0][1] for name in op.operands]
    if "$conv" in target:
        if "BackwardFilter" in target:
            kernel, output = result, operands[1]
        else:
            kernel, output = operands[1], operands[0] if "Backward" in target else result
        filters = kernel[(op.attribute(r"dim_labels=\w+_(\w+)->") or "").index("o")]
        return 2 * math.prod(output) * math.prod(kernel) / filters
    axes = op.attribute(r'lhs_contracting_dim\w+"?[:=][\[{]([^\]}]*)')
    if axes is None:
        return 0
    return 2 * math.prod(result) * math.prod(operands[0][int(a)] for a in re.findall(r"\d+", axes))


def traffic(body: Computation, written: int) -> int:
    """What a fused kernel moves. A slice reads its part only, and an update writes in place."""

    def read(name: str) -> int:
        total = 0
        for user_name, user in body.items():
            if name not in user.operands:
                continue
            if user.opcode == "bitcast":
                total += read(user_name)
            elif user.opcode in SLICES and user.operands[0] == name:
                total += user.bytes
            elif not (user.opcode in UPDATES and user.operands[0] == name):
                total += body[name].bytes
        return min(total, body[name].bytes)

    for op in body.values():
        if op.opcode in UPDATES:
            written -= op.bytes - body[op.operands[UPDATES[op.opcode]]].bytes
    return max(written, 0) + sum(read(n) for n, op in body.items() if op.opcode == "parameter")


def kernel_seconds(op: Instruction, body: Computation, module: Module) -> float:
    if op.opcode == "fusion":
        fused = module[op.attribute(r"calls=%([^\s,]+)") or ""]
        moved = traffic(fused, op.bytes)
        work = sum(flops(inner, fused) for inner in fused.values() if inner.opcode == "dot")
    else:
        library = op.opcode == "custom-call"  # its last result is a workspace
        written = op.arrays[0][0] * math.prod(op.arrays[0][1]) if library else op.bytes
        moved = written + sum(body[operand].bytes for operand in op.operands)
        work = flops(op, body) if library or op.opcode == "dot" else 0
    rate = FLOPS_PER_SECOND.get(op.arrays[0][0], FLOPS_PER_SECOND[4])
    return LAUNCH_SECONDS + max(work / rate, moved / BYTES_PER_SECOND)


def seconds(
    module: Module, name: str = "ENTRY", branch: Callable[[Iterable[float]], float] = max
) -> float:
    """NaN if a loop's length is unknown. `branch` picks among the times of a conditional."""
    body, total = module[name], 0.0
    for op in body.values():
        if op.opcode == "while":
            trips = op.attribute(r'known_trip_count":\{"n":"(\d+)')
            if trips is None:
                return math.nan
            total += int(trips) * seconds(module, op.attribute(r"body=%([^\s,]+)") or "", branch)
        elif op.opcode in ("call", "conditional"):
            called = re.findall(r"%([^\s,}]+)", op.attributes)
            total += branch(seconds(module, each, branch) for each in called if each in module)
        elif op.opcode not in FREE:
            total += kernel_seconds(op, body, module)
    return total
