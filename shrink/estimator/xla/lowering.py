"""Turn a Program into the unfused kernels that XLA starts from.

Variables become values that kernels replace, lists become dense tensors, and composite operations
are decomposed. The copies that cuDNN's and cuBLAS's layouts need are made explicit.
"""

from collections.abc import Sequence

from shrink.estimator.costs.ops import node_flops
from shrink.estimator.program import kinds
from shrink.estimator.program.nodes import Op, Program, Shape, Value
from shrink.estimator.xla import libraries
from shrink.estimator.xla.emitter import Emitter, LoweringState, TensorList
from shrink.estimator.xla.kernels import Computation, Kernel, Kind

_COMPARE_WITH_ZEROS = frozenset(
    name + suffix for name in ("Relu", "Relu6", "LeakyRelu") for suffix in ("", "Grad")
)
_NOT_DUPLICATED = frozenset({"Erf", "Erfc", "Erfinv", "Lgamma", "Digamma", "Tanh", "Log", "Pow"})
_MOVES = kinds.MOVES | kinds.POOLS | {"ResizeBilinear"}
_SCATTERS = frozenset({"UnsortedSegmentSum", "ScatterNd", "ResizeBilinearGrad"})
_CHEAP = (
    (kinds.POINTWISE | kinds.VIEWS | kinds.REDUCTIONS | kinds.FILLS)
    | {"Const", "Folded", "NoOp", "If", "ReadVariableOp", "ConcatV2", "Slice", "StridedSlice"}
    | {"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "Pack"}
)


def lower(program: Program, *, layouts: bool) -> Computation:
    """Without `layouts`, activations are assumed to have the layout that each kernel needs."""
    shared = LoweringState(layouts)
    handles = [value for value in program.arguments if value.is_handle]
    lowering = _Lowering(shared, program, {value: value for value in program.arguments})
    results = lowering.run()
    state = lowering.values
    replaces = [(state[handle], handle) for handle in handles if state[handle] is not handle]
    return lowering.computation(results + [new for new, _ in replaces], replaces)


class _Lowering(Emitter):
    """Lowers the nodes of one Program. Each body inside it gets a lowering of its own."""

    def __init__(
        self, shared: LoweringState, program: Program, values: dict[Value, Value], trips: int = 1
    ) -> None:
        super().__init__(shared, program, values)
        self.program, self.trips = program, trips
        pools = {n.outputs[0]: n for n in program.nodes if n.type in kinds.MAX_POOL_GRADIENTS}
        # x + scatter(zeros) becomes scatter(x), as at a U-Net's skips.
        self.sums: dict[Op, Op] = {}
        for node in program.nodes:
            if node.type == "AddN" and len(node.inputs) == 2:
                pooled = [v for v in node.inputs if v in pools and self.uses[v] == 1]
                self.sums.update((node, pools.pop(value)) for value in pooled[:1])
        scatters = [node.outputs[0] for node in program.nodes if node.type in _SCATTERS]
        self.scattered = {value.shape: value for value in (*pools, *scatters)}
        # With channels first, Keras pools between two transposes, which XLA sees through.
        moved = (node for node in program.nodes if node.type == "Transpose")
        self.scattered |= {n.outputs[0].shape: n.inputs[0] for n in moved if n.inputs[0] in pools}

    def run(self) -> list[Value]:
        for node in self.program.nodes:
            self.node = node
            results = self._lower(node, [self.values[value] for value in node.inputs])
            self.values.update(zip(node.outputs, results, strict=True))
        return [self.values[value] for value in self.program.results]

    def computation(self, results: list[Value], replaces: list[tuple[Value, Value]]) -> Computation:
        computation = Computation(self.kernels, results, replaces)
        computation.prune()
        # XLA fills all lists of one shape in one kernel, however late some of their loops run.
        first: dict[tuple[Shape, str], Kernel] = {}
        for kernel in [k for k in computation.kernels if k.source.type in kinds.NEW_LISTS]:
            (zeros,) = kernel.outputs
            filler = first.setdefault((zeros.shape, zeros.dtype), kernel)
            if filler is not kernel and filler.source.backward == kernel.source.backward:
                filler.kind, filler.outputs = Kind.ROOT, [*filler.outputs, zeros]
                computation.kernels.remove(kernel)
        return computation

    def _lower(self, node: Op, inputs: list[Value]) -> Sequence[Value]:
        op_type, outputs = node.type, node.outputs
        if op_type in ("Const", "NoOp"):
            return outputs
        if op_type == "Fill" and not outputs[0].is_list:
            return [self.loop([], outputs[0])]
        if op_type == "ReadVariableOp":
            return inputs
        if op_type in kinds.VIEWS:
            return [self.view(inputs[0], node.inputs[0].shape, outputs[0].shape)]
        if op_type == "If" and all(n.type in _CHEAP for body in node.bodies for n in body.walk()):
            return self._select(node, inputs[0])
        if node.bodies:
            return self._control_flow(node, inputs)
        if op_type == "XlaOptimizationBarrier":
            return self._barrier(node, inputs)
        if any(value.is_list for value in (*node.inputs, *outputs)):
            return self._list(node, inputs)
        if kinds.writes_variable(op_type):
            self.values[node.inputs[0]] = self._assign(op_type, inputs)
            return outputs
        if pool := self.sums.get(node):
            return [self._max_pool_gradient(pool, inputs[node.inputs[0].node is pool])]
        if op_type in kinds.POINTWISE:
            return [self._pointwise(node, inputs)]
        if op_type in ("AvgPoolGrad", "AvgPool3DGrad"):  # divided and stored, and then spread
            shares = self.emit(Kind.ROOT, inputs[1:], inputs[1:]).outputs
            return [self.move(shares, outputs[0])]
        if op_type in _MOVES or op_type in kinds.SLICES:
            return [self.move(inputs, output, part=len(outputs) > 1) for output in outputs]
        if op_type in kinds.REDUCTIONS:
            return [self.reduce(inputs[:1], outputs[0])]
        if op_type in kinds.CONVOLUTIONS:
            return [libraries.convolution(self, node)]
        if op_type in kinds.MATMULS:
            return [libraries.matmul(self, node, inputs)]
        if op_type in kinds.UPDATES:
            return [self.update(inputs[0], inputs[1:])]
        if op_type in _SCATTERS:
            changes = inputs[:1] if op_type == "ResizeBilinearGrad" else inputs
            return [self.scatter(self.own_zeros(outputs[0]), changes, changes[0])]
        if op_type in kinds.MAX_POOL_GRADIENTS:
            is_summed = node in self.sums.values()
            return outputs if is_summed else [self._max_pool_gradient(node, None)]
        if op_type in kinds.CROSS_ENTROPIES or op_type in ("Softmax", "LogSoftmax"):
            return self._softmax(node, inputs)
        return self.emit(Kind.OPAQUE, inputs, outputs, flops=node_flops(node)).outputs

    def _barrier(self, node: Op, inputs: list[Value]) -> list[Value]:
        """XLA drops the operands that nothing reads, before the barrier or after it."""
        pairs = enumerate(zip(node.inputs, node.outputs, strict=True))
        kept = [at for at, (given, made) in pairs if self.uses[made] or self.uses[given] > 1]
        held = [inputs[at] for at in kept]
        gated = self.emit(Kind.BARRIER, held, held, updates=held).outputs
        return list((dict(enumerate(inputs)) | dict(zip(kept, gated, strict=True))).values())

    def _assign(self, op_type: str, inputs: list[Value]) -> Value:
        if op_type == "AssignVariableOp":
            return inputs[1]
        if op_type.startswith(("Assign", "ResourceApply")):
            return self.loop(inputs, inputs[0])
        return self.update(inputs[0], inputs[1:])

    def _pointwise(self, node: Op, inputs: list[Value]) -> Value:
        if (fused := libraries.fuse_epilogue(self, node, inputs)) is not None:
            return fused
        if node.type == "ReluGrad" and (relu := node.inputs[1].node) and relu.type == "Relu":
            # XLA tests x > 0 for relu(x) > 0, and so keeps both tensors.
            inputs[1] = self.values.get(relu.inputs[0], inputs[1])
        if node.type in _COMPARE_WITH_ZEROS and (like := self.scattered.get(node.outputs[0].shape)):
            like = node.outputs[0].like(like.shape)
            inputs = [*inputs, self.zeros(like)]
            self.compared.add(like.shape)
        if node.type in ("ReluGrad", "Relu6Grad", "LeakyReluGrad"):
            mask = Value(node.outputs[0].shape, "bool", 1)
            inputs = [inputs[0], self.loop(inputs[1:], mask), *inputs[2:]]
        costly = node.type in _NOT_DUPLICATED
        return self.loop(inputs, node.outputs[0], flops=node_flops(node), costly=costly)

    def _softmax(self, node: Op, inputs: list[Value]) -> list[Value]:
        logits, whole = inputs[0], node.inputs[0]
        row = whole.like(whole.shape[:-1])
        shifted = self.loop([logits, self.reduce([logits], row)], whole)
        powers = self.loop([shifted], whole, flops=node_flops(node))
        total = self.reduce([powers], row)
        if node.type not in kinds.CROSS_ENTROPIES:
            return [self.loop([powers if node.type == "Softmax" else shifted, total], whole)]
        loss = self.reduce([shifted, total, inputs[1]], row)
        return [loss, self.loop([powers, total, inputs[1]], whole)]

    def _max_pool_gradient(self, node: Op, base: Value | None) -> Value:
        """The maxima are found again, with an index for each axis, and scattered into `base`."""
        image, pooled = self.values[node.inputs[0]], node.inputs[2]
        indices = Value((len(pooled.shape), *pooled.shape), "int32", 4)
        found = self.emit(Kind.ROOT, [image], [pooled, indices]).outputs[1]
        changes = self.emit(Kind.ROOT, [self.values[pooled]], [pooled]).outputs[0]
        return self.scatter(base or self.own_zeros(node.outputs[0]), [changes, found], image)

    def _list(self, node: Op, inputs: list[Value]) -> Sequence[Value]:
        op_type, lists = node.type, self.shared.lists
        if op_type in kinds.NEW_LISTS:
            length = node.inputs[1].known
            value = self.loop([], node.outputs[0].like())
            is_known = length is not None and length >= 0
            lists[value] = TensorList(int(length) if is_known else None, [value])
            return [value]
        if op_type in ("TensorListSetItem", "TensorListPushBack"):
            tensor_list = lists.get(inputs[0])
            result = self.update(inputs[0], inputs[1:])
            if tensor_list and tensor_list.element is None:
                tensor_list.element = element = inputs[-1]
                for member in tensor_list.members:
                    member.shape = (tensor_list.length or self.trips, *element.shape)
                    member.dtype, member.itemsize = element.dtype, element.itemsize
                    member.bytes = member.shape[0] * element.bytes
            return [result]
        if op_type in ("TensorListGetItem", "TensorListPopBack"):
            return [inputs[0], self.move(inputs, node.outputs[-1])][-len(node.outputs) :]
        if op_type in ("ZerosLike", "AddN"):
            return [self.loop(inputs if op_type == "AddN" else [], inputs[0])]
        if inputs and op_type.endswith(("FromTensor", "Stack", "FromValue", "GetValue")):
            return inputs[:1] * len(node.outputs)
        return self.emit(Kind.OPAQUE, inputs, node.outputs).outputs

    def _select(self, node: Op, predicate: Value) -> list[Value]:
        """XLA computes every cheap branch, and picks among the results."""
        handles, choices = _written(node), []
        for body in node.bodies:
            inner = _Lowering(self.shared, body, {v: self.values[v] for v in node.inputs})
            choices.append(inner.run() + [inner.values[handle] for handle in handles])
            self.kernels += inner.kernels
        picked = [self.loop([predicate, *each], each[-1]) for each in zip(*choices, strict=True)]
        self.values.update(zip(handles, picked[len(node.outputs) :], strict=True))
        return picked[: len(node.outputs)]

    def _control_flow(self, node: Op, inputs: list[Value]) -> list[Value]:
        """A loop updates all that it carries in place, and a branch the variables it assigns to."""
        handles, own = _written(node), node.bodies[0].arguments
        names = [*handles, *own]
        if not any(n.type in kinds.CONVOLUTIONS for body in node.bodies for n in body.walk()):
            # XLA lays out a body by itself, and only a convolution asks for channels first.
            inputs = list(map(self.channels_last, inputs))
        initial = [self.values[handle] for handle in handles] + inputs[: len(own)]
        bodies, changed = [], set()
        for body in node.bodies:
            arguments = [self.new(value) for value in initial]
            outer = dict(zip(node.inputs, inputs, strict=True))
            outer.update(zip(names, arguments, strict=True))
            inner = _Lowering(self.shared, body, outer, node.trips)
            results = inner.run()
            results = [inner.values[handle] for handle in handles] + results
            pairs = list(zip(results, arguments, strict=False))
            changed |= {index for index, (new, old) in enumerate(pairs) if new is not old}
            bodies.append(inner.computation(results, pairs))
        carried = sorted(changed)
        fresh = [] if node.type == "While" else results[len(handles) :]
        updates = [initial[index] for index in carried]
        transposed = self.shared.transposed_whole.intersection(inputs)
        transposed = {value for value in transposed if self.trips == 1 or value in self.producers}
        inputs = [self.copy(value, "first") if value in transposed else value for value in inputs]
        kernel = self.emit(Kind.OPAQUE, inputs, updates + fresh, updates=updates, bodies=bodies)
        final = list(initial)
        for index, value in zip(carried, kernel.outputs, strict=False):
            final[index] = value
        self.values.update(zip(handles, final, strict=False))
        return final[len(handles) :] + kernel.outputs[len(carried) :]


def _written(node: Op) -> list[Value]:
    """The handles of the variables that a loop or a branch assigns to."""
    inner = [inner for body in node.bodies for inner in body.walk()]
    return list(dict.fromkeys(n.inputs[0] for n in inner if kinds.writes_variable(n.type)))
