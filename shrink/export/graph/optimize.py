"""Folds constants and BatchNormalization, and removes needless transposes and casts.

onnxruntime's basic level does most of it, and writes only standard operators.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import NodeProto

from shrink.errors import ExportError
from shrink.export.graph.network import (
    Builder,
    Network,
    attribute,
    graphs,
    layer_of,
    nodes,
    rename,
    value_info,
)

# A weight this large stays out of onnxruntime's hands where there is nothing to fold into it.
_GIANT_BYTES = 64 * 2**20
# Every runtime does these itself, and quantization is simpler before them.
_LEFT_TO_THE_RUNTIME = ["MatMulAddFusion", "MatmulBNFusion"]
_OUTPUT_AXES = {"Conv": 0, "ConvTranspose": 1, "MatMul": 1}  # of the kernel


def optimize(network: Network, folder: Path) -> Network:
    """The result maps its weights from files under `folder`."""
    network.set_nodes(network.graph.node)
    network = _run_onnxruntime(network, folder)
    _split_gemms(network)
    _fold_scales(network)
    _tidy(network)
    return network


def _run_onnxruntime(network: Network, parent: Path) -> Network:
    folder = Path(tempfile.mkdtemp(dir=parent))
    consumers = network.consumers()
    giants = {
        name: weight
        for name, weight in network.weights.items()
        if weight.nbytes >= _GIANT_BYTES
        and all(node.op_type in ("MatMul", "Gemm", "Gather") for node in consumers[name])
    }
    lean = network.copy()
    for name, weight in giants.items():
        lean.graph.input.append(value_info(name, weight.dtype, lean.weights.pop(name).shape))
    lean.save(folder / "before.onnx", external=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folder / "after.onnx")
    options.add_session_config_entry("session.disable_prepacking", "1")
    key = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(key, "after.data")
    try:
        onnxruntime.InferenceSession(
            folder / "before.onnx",
            options,
            ["CPUExecutionProvider"],
            disabled_optimizers=_LEFT_TO_THE_RUNTIME,
        )
    except Exception as error:
        raise rejection(network, error) from error
    result = Network.load(folder / "after.onnx")
    result.weights.update(giants)
    del result.graph.input[len(network.graph.input) :]
    return result


def _split_gemms(network: Network) -> None:
    """Leave one form of a Dense layer, MatMul and Add, for everything that follows."""
    result = []
    for node in network.graph.node:
        settings = [attribute(node, name, 1) - 1 for name in ("alpha", "beta")]
        settings += [attribute(node, name, 0) for name in ("transA", "transB")]
        if node.op_type == "Gemm" and len(node.input) == 3 and not any(settings):
            add = Builder(network, layer_of(node))
            add("Add", add("MatMul", *node.input[:2]), node.input[2], output=node.output[0])
            result += add.nodes
        else:
            result.append(node)
    network.set_nodes(result)


def _fold_scales(network: Network) -> None:
    """(x W + b) s + t = x (W s) + (b s + t). onnxruntime misses all but the plainest Conv."""
    consumers, weights, result = network.consumers(), network.weights, []
    for node in filter(lambda node: _takes_scales(node, network, consumers), network.graph.node):
        kernel, axis = weights[node.input[1]], _OUTPUT_AXES[node.op_type]
        count, last, steps = kernel.shape[axis], node.output[0], []
        scale, shift = np.ones(count, np.float32), np.zeros(count, np.float32)
        shift += weights[node.input[2]] if node.input[2:] else 0
        trailing, turn = kernel.ndim - 2, None  # the result's axes after its channels
        while len(consumers[last]) == 1:
            (after,) = consumers[last]
            if trailing and attribute(after, "perm") == [0, *range(2, kernel.ndim), 1]:
                trailing, turn = 0, attribute(after, "perm")
            elif after.op_type in ("Add", "Mul"):
                other = weights.get(after.input[after.input[0] == last])
                if other is None or other.ndim > kernel.ndim or not _spans(other, count, trailing):
                    break
                if after.op_type == "Mul":
                    scale, shift = scale * other.ravel(), shift * other.ravel()
                else:
                    shift = shift + other.ravel()
                steps.append(after.op_type)
            else:
                break
            last = after.output[0]
        if steps and (steps != ["Add"] or node.op_type != "MatMul"):
            add = Builder(network, layer_of(node))
            scaled = kernel * scale.reshape(count, *[1] * (kernel.ndim - axis - 1))
            if node.op_type == "MatMul":
                add("Add", add("MatMul", node.input[0], scaled), shift)
            else:
                made = add(node.op_type, node.input[0], scaled, shift)
                add.nodes[0].attribute.extend(node.attribute)
                if turn:
                    add("Transpose", made, perm=turn)
            add.nodes[-1].output[0] = last
            result += add.nodes
    network.set_nodes([*network.graph.node, *result])  # the later maker of a tensor wins


def _takes_scales(node: NodeProto, network: Network, consumers: dict[str, list[NodeProto]]) -> bool:
    if node.op_type not in _OUTPUT_AXES or not set(node.input[1:]) <= network.weights.keys():
        return False
    kernel = network.weights[node.input[1]]
    return (
        kernel.dtype == np.float32
        and kernel.nbytes < _GIANT_BYTES
        and len(consumers[node.input[1]]) == 1
        and (node.op_type != "MatMul" or kernel.ndim == 2)
        and (node.op_type != "ConvTranspose" or attribute(node, "group", 1) == 1)
    )


def _spans(constant: np.ndarray, count: int, trailing: int) -> bool:
    """Whether `constant` has one value, or one for each channel."""
    per_channel = constant.size == count and constant.shape[-1 - trailing :][:1] == (count,)
    return constant.size == 1 or (per_channel and constant.ndim > trailing)


def rejection(network: Network, error: BaseException) -> ExportError:
    """onnxruntime's complaint, with the layer that it is about."""
    text = str(error)
    named = [n for n in nodes(network.graph) if layer_of(n) and n.name in text]
    where = f"layer {layer_of(max(named, key=lambda n: len(n.name)))!r}" if named else "the model"
    return ExportError(f"onnxruntime cannot run {where} as converted: {text[-300:].strip()}")


def _tidy(network: Network) -> None:
    """Short names and no annotations: in a small model they outweigh the weights."""
    network.set_nodes(network.graph.node)
    public = {value.name for value in (*network.graph.input, *network.graph.output)}
    private = list(network.weights)
    for graph in graphs(network.graph):
        del graph.value_info[:]
        graph.name, graph.doc_string = "graph", ""
        private += [value.name for value in (*graph.input, *graph.initializer)]
        private += [name for node in graph.node for name in node.output]
    private = [name for name in dict.fromkeys(private) if name and name not in public]
    names = {name: f"/{number}" for number, name in enumerate(private)}
    rename(network.graph, names)
    network.weights = {names.get(name, name): weight for name, weight in network.weights.items()}
    for number, node in enumerate(nodes(network.graph)):
        node.name = f"{layer_of(node)}/{number}"
    domains = {"", *(node.domain for node in nodes(network.graph))}
    imports = [entry for entry in network.model.opset_import if entry.domain in domains]
    del network.model.opset_import[:]
    network.model.opset_import.extend(imports)
    network.model.producer_name, network.model.producer_version = "shrink", ""
