"""The rewrites of TensorFlow's graph optimizer that change a step's peak."""

from collections import Counter

from shrink.estimator.program.nodes import Op, Program, Value
from shrink.estimator.trace import Buffer, MemoryTrace

# The memory optimizer acts above 80% of the device's memory, and believes that a CPU has 256 MiB.
_CPU_PRESSURE_BYTES = 0.8 * 256 * 2**20


def rewrite(program: Program, *, is_body: bool = False) -> None:
    uses = program.uses()
    for node in program.nodes:
        for body in node.bodies:
            rewrite(body, is_body=True)
    if not is_body:  # a body's constants have control dependencies, which block this
        _push_down_constants(program, uses)
    _merge_sums(program, uses)


def _push_down_constants(program: Program, uses: Counter[Value]) -> None:
    """c * (x * y) becomes x * (c * y), whose inner product can be made long before x exists."""
    local = set(program.nodes)
    for node in program.nodes:
        if node.type != "Mul" or node.after:
            continue
        product, constant = sorted(node.inputs, key=lambda value: value.is_static)
        inner = product.node
        if not constant.is_static or inner not in local or uses[product] != 1:
            continue
        if inner and inner.type == "Mul" and not inner.after and inner.backward == node.backward:
            x, y = inner.inputs
            if not (x.is_static or y.is_static) and constant.size == 1:
                inner.inputs, node.inputs = [constant, y], [x, product]
                product.shape, product.bytes = y.shape, y.bytes


def _merge_sums(program: Program, uses: Counter[Value]) -> None:
    """A tree of additions becomes one AddN, which needs all of its terms at once."""
    sums: dict[Value, Op] = {}
    merged = set()
    for node in program.nodes:
        if node.type not in ("Add", "AddV2", "AddN") or node.after or node.outputs[0].is_list:
            continue
        if any(value.shape != node.outputs[0].shape for value in node.inputs):
            continue
        terms = []
        for value in node.inputs:
            inner = sums.get(value)
            if inner and uses[value] == 1 and inner.backward == node.backward:
                merged.add(inner)
                node.type = "AddN"
                terms += inner.inputs
            else:
                terms.append(value)
        node.inputs = terms
        sums[node.outputs[0]] = node
    awaited = {other for node in program.nodes for other in node.after}
    program.nodes = [node for node in program.nodes if node not in merged or node in awaited]


def add_accumulators(program: Program, trace: MemoryTrace) -> None:
    """Where a long AddN's terms are alive at a high peak, it is summed into a variable instead.

    That variable starts from a tensor of zeros, which constant folding then makes resident.
    """
    if trace.peak() <= _CPU_PRESSURE_BYTES:
        return
    peak = trace.peak_tick()
    alive = {buffer.value_at(peak): buffer for buffer in trace.alive_at(peak)}
    for node in program.nodes:
        ends = [alive[value].end for value in node.inputs if value in alive]
        if node.type == "AddN" and len(node.inputs) > 2 and ends:
            total = node.outputs[0]
            trace.buffers.append(Buffer(total.bytes, total, "scratch"))
            trace.buffers.append(Buffer(total.bytes, total, start=peak, end=min(ends)))
