"""Replay a program as TensorFlow's executor runs it, counting references to buffers.

A node runs as soon as its inputs exist and a thread is free. Its result takes over an input's
buffer where the kernel allows that and nothing else holds the buffer. A loop's body is replayed
once, with its lists at their full length.
"""

import heapq
import itertools
import random
from collections import Counter, deque

from shrink.estimator.allocators import pad_as_bfc, unforeseen_padding
from shrink.estimator.costs.ops import node_seconds
from shrink.estimator.costs.scratch import scratch_bytes
from shrink.estimator.profiles import Profile
from shrink.estimator.program import kinds
from shrink.estimator.program.nodes import Op, Program, Value
from shrink.estimator.tf import grappler
from shrink.estimator.tf.layouts import add_transposes
from shrink.estimator.trace import Buffer, MemoryTrace

_THREAD_ORDERS = 4
_ALIGNMENT = 64
_CONSTANTS = frozenset({"Const", "Folded", "Fill"})
_INLINE = kinds.VIEWS | _CONSTANTS | {"NoOp", "ReadVariableOp", "Exit", "Boundary"}
_FORWARDING = (
    kinds.POINTWISE | kinds.UPDATES | kinds.CROSS_ENTROPIES | {"Softmax", "LogSoftmax", "Enter"}
) - {"Cast"}
# These return their input when it already has the result's size.
_SKIPPED_WHEN_WHOLE = kinds.REDUCTIONS | {"Slice", "Tile", "BroadcastTo", "Pad", "Pack"}


def execute(program: Program, profile: Profile) -> MemoryTrace:
    """The buffers of one run of `program`. Threads race, so it is the worst of a few runs."""
    seconds = [0.0, 0.0]
    for node in program.nodes:
        seconds[node.backward] += node_seconds(node, profile)
    is_split = any(node.backward for node in program.nodes)
    grappler.rewrite(program)
    if profile.device == "gpu" and not is_split:
        add_transposes(program)
    graph = _Dataflow(program, profile)
    traces = []
    for seed in range(_THREAD_ORDERS if profile.threads > 1 and not is_split else 1):
        traces.append(_Run(graph, random.Random(seed) if seed else None).trace)
        if not is_split:
            pad_as_bfc(traces[-1])
    trace = max(traces, key=MemoryTrace.peak)
    trace.region = max(each.region for each in traces)
    if profile.device == "cpu" and not is_split:
        grappler.add_accumulators(program, trace)
    elif not is_split:
        trace.gaps += unforeseen_padding(trace)
    trace.seconds = seconds
    return trace


def _flatten(program: Program, profile: Profile, gate: list[Op], trips: int) -> list[Op]:
    """The nodes with bodies inlined, after `gate`. Each node's `trips` is how often it runs."""
    flat: list[Op] = []
    for node in program.nodes:
        if node.type not in _CONSTANTS:
            node.after = node.after + gate
        if not node.bodies:
            node.trips = trips
            flat.append(node)
            continue
        body = max(node.bodies, key=lambda b: sum(node_seconds(n, profile) for n in b.nodes))
        own = node.inputs[: len(body.arguments)]
        opened = [Op("NoOp", node.name, list(node.inputs), [], after=node.after)]
        for initial, argument in zip(own, body.arguments, strict=True):
            enter = Op("Enter", node.name, [initial], [argument], after=opened[:1])
            enter.trips = node.trips
            opened.append(enter)
        start = Op("NoOp", node.name, [], [], after=list(opened))
        inner = _flatten(body, profile, [start], node.trips if node.type == "While" else trips)
        # The node stays as the exit, which holds a loop's invariants until the end.
        invariants = node.inputs[len(own) :] if node.type == "While" else []
        node.type, node.inputs, node.after = "Exit", body.results + invariants, [start, *inner]
        node.trips = trips
        for added in (*opened, start, *inner):
            added.backward = node.backward
        flat += [*opened, start, *inner, node]
    return flat


def _is_aligned_run(part: Value, whole: Value, starts: Value) -> bool:
    """Whether a slice is a run along the first axis that may share the whole's buffer."""
    if part.shape[1:] != whole.shape[1:]:
        return False
    if len(part.shape) > 1:
        return part.like(part.shape[1:]).bytes % _ALIGNMENT == 0
    start = 1 if starts.known is None else int(starts.known.sum())
    return start * part.itemsize % _ALIGNMENT == part.bytes % _ALIGNMENT == 0


class _Dataflow:
    """The flattened program with its dependencies and costs, which all its runs share."""

    def __init__(self, program: Program, profile: Profile) -> None:
        self.program, self.threads, self.onednn = program, profile.threads, profile.onednn
        self.on_gpu = profile.device == "gpu"
        self.nodes = nodes = _flatten(program, profile, [], 1)
        if any(node.backward for node in nodes):
            forward = [node for node in nodes if not node.backward]
            boundary = Op("Boundary", "", [], [], after=forward)
            for node in nodes:
                if node.backward:
                    node.after = [*node.after, boundary]
            nodes.append(boundary)
        self.uses = Counter(itertools.chain(program.results, *(node.inputs for node in nodes)))
        self.waits: dict[Op, int] = {}
        self.followers: dict[Op, list[Op]] = {node: [] for node in nodes}
        for node in nodes:
            sources = {*node.after, *(value.node for value in node.inputs if value.node)}
            earlier = [source for source in sources if source in self.followers]
            self.waits[node] = len(earlier)
            for source in earlier:
                self.followers[source].append(node)
        kernels = [node for node in nodes if node.type not in _INLINE]
        self.seconds = {node: node_seconds(node, profile) for node in kernels}
        self.scratch = {node: scratch_bytes(node, profile) for node in kernels}
        # After one sparse access, TensorFlow copies a variable whenever it is read whole.
        self.copied_on_read = {
            node.inputs[0] for node in nodes if kinds.is_sparse_access(node.type)
        } - {node.inputs[0] for node in nodes if node.type == "DisableCopyOnRead"}


class _Run:
    """One simulated run, recorded in `trace`. `rng` varies the order and speed of threads."""

    def __init__(self, graph: _Dataflow, rng: random.Random | None) -> None:
        self.graph, self.rng = graph, rng
        self.trace = trace = MemoryTrace()
        self.buffer_of: dict[Value, Buffer] = {}
        self.repeated: set[Buffer] = set()
        self.list_bytes: dict[Buffer, int] = {}
        self.waits = dict(graph.waits)
        for value in graph.program.arguments:
            references = 1 if value.is_handle else 1 + graph.uses[value]
            self.buffer_of[value] = Buffer(value.bytes, value, references=references)
            trace.arguments.append(self.buffer_of[value])
        trace.buffers += trace.arguments
        if graph.on_gpu:
            self._run_on_one_stream()
        else:
            self._run_on_threads()
        trace.results = [self.buffer_of.get(value) for value in graph.program.results]

    def _run_on_one_stream(self) -> None:
        """A GPU's kernels only have to be queued, so one thread takes them, oldest first."""
        ready = deque(node for node in self.graph.nodes if not self.waits[node])
        while ready:
            node = ready.popleft()
            ready += self._finish(node, self._start(node))

    def _run_on_threads(self) -> None:
        """Work stealing: a thread takes the newest node of its own queue, or another's oldest."""
        graph, rng = self.graph, self.rng
        queues: list[deque[Op]] = [deque() for _ in range(graph.threads)]
        queues[0] += self._kernels_among([node for node in graph.nodes if not self.waits[node]])
        idle = list(reversed(range(graph.threads)))
        running: list[tuple[float, int, Op, list[Buffer]]] = []
        clock = 0.0
        while True:
            while idle and any(queues):
                thread = idle.pop()
                queue = queues[thread] or next(other for other in queues if other)
                node = queue.pop() if queue is queues[thread] else queue.popleft()
                seconds = graph.seconds[node] * (rng.uniform(0.5, 2) if rng else 1)
                heapq.heappush(running, (clock + seconds, thread, node, self._start(node)))
            if not running:
                return
            clock, thread, node, temporary = heapq.heappop(running)
            queues[thread] += self._kernels_among(self._finish(node, temporary))
            idle.append(thread)

    def _kernels_among(self, ready: list[Op]) -> list[Op]:
        """Run the trivial nodes at once, and return the kernels that are then ready."""
        kernels = []
        for node in ready:
            if node.type in _INLINE:
                ready += self._finish(node, self._start(node))
            else:
                kernels.append(node)
        if self.rng and len(kernels) > 1:
            self.rng.shuffle(kernels)
        return kernels

    def _start(self, node: Op) -> list[Buffer]:
        """Give the node's results their buffers, and return those that it holds while it runs."""
        trace = self.trace
        if node.type == "Boundary":
            trace.boundary = trace.tick()
        if node.type not in _INLINE:
            for value in node.inputs:
                self.buffer_of[value].last_read = trace.now
        temporary = []
        if kinds.writes_variable(node.type) or kinds.is_sparse_access(node.type):
            self._write(node)
        for index, value in enumerate(node.outputs):
            buffer = self.buffer_of[value] = self._result(node, index, value)
            buffer.references += 1 + self.graph.uses[value]
            temporary.append(buffer)
        if scratch := self.graph.scratch.get(node):
            like = Value((scratch,), "uint8", 1, node)
            temporary.append(trace.allocate(Buffer(scratch, like, "scratch", references=1)))
        return temporary

    def _finish(self, node: Op, temporary: list[Buffer]) -> list[Op]:
        """Let go of the node's buffers, and return the nodes that can now run."""
        for value in node.inputs:
            if not value.is_handle:
                self._release(self.buffer_of[value])
        for buffer in temporary:
            self._release(buffer)
        woken = []
        for follower in self.graph.followers[node]:
            self.waits[follower] -= 1
            if not self.waits[follower]:
                woken.append(follower)
        return woken

    def _release(self, buffer: Buffer) -> None:
        buffer.references -= 1
        if not buffer.references:
            buffer.end = self.trace.tick()
            for element in buffer.contents:
                self._release(element)

    def _new(self, value: Value) -> Buffer:
        return self.trace.allocate(Buffer(value.bytes, value))

    def _result(self, node: Op, index: int, value: Value) -> Buffer:
        op_type = node.type
        if op_type in _CONSTANTS and value.is_static:
            # The kernel keeps its tensor from one step to the next.
            self.trace.buffers.append(Buffer(value.bytes, value, "scratch", references=1))
            return self.trace.buffers[-1]
        inputs = [self.buffer_of[source] for source in node.inputs]
        if op_type in ("Exit", "IdentityN"):
            return inputs[index]
        if op_type in kinds.VIEWS or op_type.startswith("Inplace"):
            return inputs[0]
        if op_type == "ReadVariableOp" and node.inputs[0] not in self.graph.copied_on_read:
            return inputs[0]
        if value.is_list:
            return self._list(node, value, inputs)
        if op_type in ("TensorListGetItem", "TensorListPopBack", "OptionalGetValue"):
            return self._container(value, inputs[:1])
        if op_type in _SKIPPED_WHEN_WHOLE and inputs[0].bytes == value.bytes:
            return inputs[0]
        if op_type == "Slice" and _is_aligned_run(value, *node.inputs[:2]):
            return inputs[0]
        if op_type in _FORWARDING or (op_type == "MaxPoolGrad" and not self.graph.onednn):
            for source, buffer in zip(node.inputs, inputs, strict=True):
                fits = source.bytes == value.bytes == buffer.bytes and source.dtype == value.dtype
                if fits and buffer.references == 1:
                    return self.trace.overwrite(buffer, value)
        return self._new(value)

    def _container(self, value: Value, contents: list[Buffer]) -> Buffer:
        for buffer in contents:
            buffer.references += 1
        return self.trace.allocate(Buffer(0, value, contents=tuple(contents)))

    def _list(self, node: Op, value: Value, inputs: list[Buffer]) -> Buffer:
        """A list is a buffer of no bytes that holds its elements' buffers."""
        lists = [each for source, each in zip(node.inputs, inputs, strict=True) if source.is_list]
        size = max((self.list_bytes.get(each, 0) for each in lists), default=0)
        contents = lists
        if node.type in ("TensorListFromTensor", "ZerosLike"):
            size = size or node.inputs[0].bytes
            contents = [self._elements(Value((size,), "uint8", 1), node, 2)]
        elif node.type in ("TensorListPushBack", "TensorListSetItem", "OptionalFromValue"):
            contents, element = list(inputs), inputs[-1]
            overwrites = node.type == "TensorListSetItem" and node.inputs[1].is_static
            count = 1 if overwrites else node.trips
            size = count * node.inputs[-1].bytes
            if count > 1 and self._is_new_each_trip(element, node) and element not in self.repeated:
                self.repeated.add(element)
                one = element.value_at(self.trace.now)
                earlier = one.like((count - 1, *one.shape))
                contents.append(self._elements(earlier, one.node, count))
                contents[-1].start = inputs[0].start  # they are there all through the last trip
        buffer = self._container(value, contents)
        self.list_bytes[buffer] = size
        return buffer

    def _elements(self, value: Value, producer: Op | None, allocations: int) -> Buffer:
        value.node = producer
        return self.trace.allocate(Buffer(value.bytes, value, allocations=allocations))

    def _is_new_each_trip(self, element: Buffer, store: Op) -> bool:
        """Whether each trip stores another buffer, and not one from outside the loop again."""
        producer = element.value_at(self.trace.now).node
        if producer is None or not element.bytes:
            return False
        return not producer.outputs[0].is_static and producer.trips == store.trips

    def _write(self, node: Op) -> None:
        handle = node.inputs[0]
        old = self.buffer_of[handle]
        new = self.buffer_of[node.inputs[1]] if node.type == "AssignVariableOp" else old
        if new is old and old.references == 1:
            return
        if new is old or handle in self.graph.copied_on_read:
            new = self._new(handle)
        new.references += 1
        self.buffer_of[handle] = new
        self._release(old)
