"""The tensors of one run in onnxruntime, read from a trace. No weight is read or allocated.

Unlike TensorFlow, onnxruntime computes little in place, but it folds a bias, a normalisation and
a simple activation into the convolution or product before them.
"""

import bisect
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import keras
import tensorflow as tf

from shrink.errors import InputError, first_line
from shrink.estimator.costs.ops import node_flops
from shrink.estimator.program import kinds
from shrink.estimator.program.nodes import Op, Program, Value
from shrink.estimator.program.reader import read_function
from shrink.internals import keras_api
from shrink.ir.workload import Shape, Workload
from shrink.runtime.analysis.graph import Graph

_STEP = re.compile(r"step\.(\d+)")
_CONVOLUTIONS = kinds.FORWARD_CONVOLUTIONS | kinds.INPUT_GRADIENTS
_AFFINE = {"AddV2", "BiasAdd", "Mul"}
_FUSED_ACTIVATIONS = {"Relu", "Relu6", "LeakyRelu", "Sigmoid", "Tanh"}
# Several operations in TensorFlow, and one operator in ONNX.
_ONE_OPERATOR = ("UpSampling", "PReLU", "LayerNormalization")
_SHUFFLES = {"SpaceToBatchND", "BatchToSpaceND"}  # of a dilated convolution
_CHANNEL_BLOCK = 16  # with AVX-512; otherwise 8
FLOPS_PER_BYTE = 8  # what a processor computes while it moves a byte


@dataclass(eq=False)
class SessionBuffer:
    """Alive from operation `born` to operation `dies`, both included."""

    bytes: int
    step: int  # the node of the model's graph that makes it
    born: int
    dies: int
    value: Value
    is_scratch: bool = False
    padding: int = 0  # of `bytes`, which a copy does not have


@dataclass(frozen=True)
class Weight:
    role: str  # "matrix", "table", "convolution" or "other"
    step: int  # a node that reads it
    shape: Shape
    bytes: int  # in float32


@dataclass(frozen=True)
class Footprint:
    """The buffers, weights and costs of one run of a whole batch, in float32."""

    graph: Graph
    shapes: dict[int, Shape]  # of the graph's tensors
    buffers: list[SessionBuffer]  # without the inputs
    starts: list[int]  # the first operation of each node, and then the end
    costs: list[float]  # of each node, in floating-point operations
    weights: list[Weight]
    input_bytes: int
    output_bytes: int


def footprint(workload: Workload) -> Footprint:
    model, batch_size, shapes = workload.model, workload.batch_size, workload.input_shapes
    if not keras_api.is_stock_graph(model):
        inputs = keras.tree.map_structure(
            lambda t: keras.Input(t.shape[1:], dtype=t.dtype), model.input
        )
        model = keras.Model(inputs, model(inputs))
    graph, seen = Graph(model), dict[int, Shape]()

    def run(inputs: list[Any]) -> list[Any]:
        values = dict(zip(graph.inputs, inputs, strict=True))
        with keras.StatelessScope():
            for step, node in enumerate(graph.nodes):
                with tf.name_scope(f"step.{step}"):
                    node.run(values, training=False)
                    if any(graph.tensors[value_id].dtype == "string" for value_id in node.inputs):
                        values.update(_sized(node.name, node.outputs, values, inputs[0].shape[0]))
        seen.update({n: tuple(t.shape) for n, t in values.items() if isinstance(t, tf.Tensor)})
        return [values[value_id] for value_id in graph.outputs]

    pairs = zip(model.inputs, shapes, strict=True)
    specs = [tf.TensorSpec((t.shape[0] or batch_size, *shape), t.dtype) for t, shape in pairs]
    try:
        with keras_api.cudnn(False, model):
            function = tf.function(run, autograph=False).get_concrete_function(specs)
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The model does not run on samples of shape {list(shapes)}: {first_line(error)}"
        ) from error
    found = _replay(graph, seen, read_function(function, xla=False))
    if workload.device == "cpu":
        _pad_channels(found)
    return found


def _sized(
    name: str, value_ids: tuple[int, ...], values: dict[int, Any], rows: int
) -> dict[int, Any]:
    """A text layer's outputs, with the static batch size that splitting the text loses."""
    sized = {}
    for value_id in value_ids:
        tensor = values[value_id]
        if isinstance(tensor, tf.Tensor) and tensor.shape.rank and tensor.shape[0] is None:
            tensor = sized[value_id] = tf.ensure_shape(tensor, [rows, *tensor.shape[1:]])
        if not tensor.shape[1:].is_fully_defined():
            raise InputError(
                f"The memory after {name!r} grows with the longest text, so no budget holds. "
                "Give the layer an output_sequence_length."
            )
    return sized


def _pad_channels(found: Footprint) -> None:
    """On a CPU, 2D convolutions write whole blocks of channels."""
    for buffer in found.buffers:
        node, made = buffer.value.node, found.graph.nodes[buffer.step].outputs[0]
        is_2d = node and node.type in kinds.FORWARD_CONVOLUTIONS and len(found.shapes[made]) == 4
        if is_2d and not buffer.is_scratch:
            channels = buffer.value.shape[-1]
            buffer.padding = buffer.bytes // channels * (-channels % _CHANNEL_BLOCK)
            buffer.bytes += buffer.padding


def _replay(graph: Graph, shapes: dict[int, Shape], program: Program) -> Footprint:
    """Walk the traced operations, and give a buffer to each result that onnxruntime allocates."""
    given = program.arguments[: len(graph.inputs)]
    origins = {weight: weight for weight in program.arguments[len(given) :]}
    weights = {w: Weight("other", 0, w.shape, w.size * max(4, w.itemsize)) for w in origins}
    storage: dict[Value, SessionBuffer | None] = dict.fromkeys(given)
    fusable: set[Value] = set()  # results into whose operator the next one can still be fused
    readers = Counter(value for node in program.nodes for value in node.inputs)
    readers.update(program.results)
    steps, costs = [0], [0.0] * len(graph.nodes)
    buffers: list[SessionBuffer] = []
    has_images = False
    for now, node in enumerate(program.nodes):
        step = int(match[1]) if (match := _STEP.search(node.name)) else steps[-1]
        steps.append(step)
        fed = [value for value in node.inputs if value in storage]
        read = [origins[value] for value in node.inputs if value in origins]
        if not (fed and node.outputs) or node.type in kinds.SHAPE_QUERIES:
            largest = max(read, key=lambda weight: weight.size, default=None)
            origins.update((value, largest) for value in node.outputs if largest)
            continue
        for weight in read:
            role = _role(node) if len(weight.shape) > 1 else "other"
            weights[weight] = replace(weights[weight], role=role, step=step)
        for buffer in filter(None, map(storage.get, fed)):
            buffer.dies = now
        can_fuse = len(fed) == 1 and fed[0] in fusable and readers[fed[0]] == 1
        fuses = can_fuse and node.type in _AFFINE | _FUSED_ACTIVATIONS
        has_images |= node.type in _CONVOLUTIONS
        # To flatten an image, its channels must go last again.
        flattens = has_images and len(node.outputs[0].shape) == 2 < len(fed[0].shape)
        if fuses or (node.type in kinds.VIEWS | _SHUFFLES and not flattens):
            storage[node.outputs[0]] = storage[fed[0]]
            if can_fuse and node.type not in _FUSED_ACTIVATIONS:
                fusable.add(node.outputs[0])
            continue
        made = [SessionBuffer(_bytes(value), step, now, now, value) for value in node.outputs]
        storage.update(zip(node.outputs, made, strict=True))
        buffers += made
        if scratch := _scratch(node):
            buffers.append(SessionBuffer(scratch, step, now, now, node.outputs[0], is_scratch=True))
        if node.type in _CONVOLUTIONS or node.type == "MatMul":
            fusable.add(node.outputs[0])
        costs[step] += _flops(node) + FLOPS_PER_BYTE * sum(map(_bytes, (*fed, *node.outputs)))

    end = len(program.nodes)
    for buffer in filter(None, map(storage.get, program.results)):
        buffer.dies = end
    starts = [bisect.bisect_left(steps[1:], step) for step in range(len(graph.nodes))] + [end]
    return Footprint(
        graph,
        shapes,
        _as_single_operators(buffers, graph, starts) + _layout_copies(program, given, end, graph),
        starts,
        costs,
        list(weights.values()),
        sum(map(_bytes, given)),
        sum(map(_bytes, program.results)),
    )


def _as_single_operators(
    buffers: list[SessionBuffer], graph: Graph, starts: list[int]
) -> list[SessionBuffer]:
    single = [type(node.operation).__name__.startswith(_ONE_OPERATOR) for node in graph.nodes]
    kept = [b for b in buffers if not single[b.step] or b.dies >= starts[b.step + 1]]
    for buffer in kept:
        buffer.born = starts[buffer.step] if single[buffer.step] else buffer.born
    return kept


def _layout_copies(
    program: Program, given: list[Value], end: int, graph: Graph
) -> list[SessionBuffer]:
    """ONNX's convolutions have the channels first, so images are transposed at either end."""
    first = next((i for i, node in enumerate(program.nodes) if node.type in _CONVOLUTIONS), None)
    if first is None:
        return []
    ends = [(given, 0, 0, first), (program.results, len(graph.nodes) - 1, end - 1, end - 1)]
    return [
        SessionBuffer(_bytes(value), step, born, dies, value, is_scratch=True)
        for values, step, born, dies in ends
        for value in values
        if len(value.shape) > 2
    ]


def _bytes(value: Value) -> int:
    return value.size * (max(4, value.itemsize) if "float" in value.dtype else value.itemsize)


def _role(node: Op) -> str:
    if node.type in kinds.MATMULS:
        return "matrix"
    if node.type in _CONVOLUTIONS:
        return "convolution"
    return "table" if "Gather" in node.type else "other"


def _flops(node: Op) -> float:
    inner = sum(_flops(part) for body in node.bodies for part in body.nodes)
    return node.trips * inner if node.bodies else node_flops(node)


def _scratch(node: Op) -> int:
    if node.type == "While":  # a recurrent operator computes every step's gates at once
        inside = (v for part in node.bodies[0].nodes if part.type == "MatMul" for v in part.outputs)
        return 2 * node.trips * max(map(_bytes, inside), default=0)
    if node.type in kinds.INPUT_GRADIENTS:  # a transposed convolution unfolds one sample
        kernel, image = node.inputs[1], node.inputs[2]
        return (
            _bytes(image) // image.shape[0] * (kernel.size // kernel.shape[-1]) // image.shape[-1]
        )
    if node.type == "Einsum":  # its operands are transposed first
        return sum(_bytes(v) for v in node.inputs if v.node and v.node.type != "ReadVariableOp")
    return 0
