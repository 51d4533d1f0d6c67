"""Folds constants and BatchNormalization, and removes needless transposes and casts.

onnxruntime's basic level does most of it, and writes only standard operators. onnxscript's
optimizer cannot replace it or the rules here: it moves no transposes, and folds only ONNX's own
BatchNormalization or a scalar factor, while Keras emits a Mul and an Add for each channel.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from shrink.errors import ExportError
from shrink.export.graph import edit, files
from shrink.export.graph.edit import Builder, inputs_of, layer_of, sole_consumer, weight_of

# onnxruntime copies what it loads, so a weight this large is hidden from it as an input.
_GIANT_BYTES = 64 * 2**20
# Every runtime does these itself, and quantization is simpler before them.
_LEFT_TO_THE_RUNTIME = ["MatMulAddFusion", "MatmulBNFusion"]
_OUTPUT_AXES = {"Conv": 0, "ConvTranspose": 1, "MatMul": 1}  # of the kernel
_PLAIN_GEMM = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}


def optimize(model: ir.Model, folder: Path) -> ir.Model:
    """Consumes `model`. The result's weights lie in files under `folder`."""
    model = _run_onnxruntime(edit.prune(model), Path(tempfile.mkdtemp(dir=folder)))
    for rule in (_split_gemm, _fold_scales):
        for node in list(model.graph):
            rule(node, Builder(model.graph, layer_of(node)))
        edit.prune(model)
    model.producer_name, model.producer_version = "shrink", None
    return RemoveUnusedOpsetsPass()(model).model


def _run_onnxruntime(model: ir.Model, folder: Path) -> ir.Model:
    giants = {}
    for name, value in list(model.graph.initializers.items()):
        kinds = {node.op_type for node in value.consumers()}
        if weight_of(value).nbytes >= _GIANT_BYTES and kinds <= {"MatMul", "Gemm", "Gather"}:
            giants[name], value.const_value = weight_of(value), None
            model.graph.inputs.append(model.graph.initializers.pop(name))
    before, after = folder / "before.onnx", folder / "after.onnx"
    files.save(model, before, external=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(after)
    options.add_session_config_entry("session.disable_prepacking", "1")
    key = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(key, "after.data")
    try:
        onnxruntime.InferenceSession(
            before, options, ["CPUExecutionProvider"], disabled_optimizers=_LEFT_TO_THE_RUNTIME
        )
    except Exception as error:
        raise rejection(before, error) from error
    model = ir.load(after)
    for value in list(model.graph.inputs):
        if value.name in giants:
            edit.freeze(model.graph, value, giants[value.name])
    return model


def _split_gemm(node: ir.Node, add: Builder) -> None:
    """Leave one form of a Dense layer, MatMul and Add, for everything that follows."""
    is_plain = all(a.value == _PLAIN_GEMM.get(name) for name, a in node.attributes.items())
    if node.op_type == "Gemm" and len(inputs_of(node)) == 3 and is_plain:
        x, kernel, bias = node.inputs
        edit.replace(node.outputs[0], add("Add", add("MatMul", x, kernel), bias))


def _fold_scales(node: ir.Node, add: Builder) -> None:
    """(x W + b) s + t = x (W s) + (b s + t). onnxruntime misses all but the plainest Conv."""
    if not _takes_scales(node):
        return
    x, *weights = inputs_of(node)
    kernel, *bias = (files.array_of(weight_of(value)) for value in weights)
    axis, last, steps = _OUTPUT_AXES[node.op_type], node.outputs[0], []
    count, channels_last = kernel.shape[axis], [0, *range(2, kernel.ndim), 1]
    scale, shift = np.ones(count, np.float32), sum(bias, np.zeros(count, np.float32))
    trailing = kernel.ndim - 2  # the result's axes after its channels
    while after := sole_consumer(last):
        if trailing and list(after.attributes.get_ints("perm", ())) == channels_last:
            trailing = 0
        elif after.op_type in ("Add", "Mul"):
            other = inputs_of(after)[after.inputs[0] is last].const_value
            if other is None or not _is_per_channel(other, kernel.ndim, count, trailing):
                break
            values = files.array_of(other).ravel()
            if after.op_type == "Mul":
                scale, shift = scale * values, shift * values
            else:
                shift = shift + values
            steps.append(after.op_type)
        else:
            break
        last = after.outputs[0]
    if not steps or (steps == ["Add"] and node.op_type == "MatMul"):
        return
    scaled = kernel * scale.reshape(count, *[1] * (kernel.ndim - axis - 1))
    if node.op_type == "MatMul":
        folded = add("Add", add("MatMul", x, scaled), shift)
    else:
        folded = add(node.op_type, x, scaled, shift, **node.attributes)
        folded = folded if trailing else add("Transpose", folded, perm=channels_last)
    edit.replace(last, folded)


def _takes_scales(node: ir.Node) -> bool:
    weights = inputs_of(node)[1:]
    if node.op_type not in _OUTPUT_AXES or not all(map(edit.is_float_weight, weights)):
        return False
    kernel = weight_of(weights[0])
    return (
        kernel.nbytes < _GIANT_BYTES
        and sole_consumer(weights[0]) is node
        and (node.op_type != "MatMul" or kernel.shape.rank() == 2)
        and (node.op_type != "ConvTranspose" or node.attributes.get_int("group", 1) == 1)
    )


def _is_per_channel(constant: ir.TensorProtocol, rank: int, count: int, trailing: int) -> bool:
    """Whether `constant` has one value, or one for each of `count` channels, and adds no axis."""
    shape = constant.shape.numpy()
    on_channels = constant.size == count and len(shape) > trailing and shape[-1 - trailing] == count
    return len(shape) <= rank and (constant.size == 1 or on_channels)


def rejection(path: Path, error: BaseException) -> ExportError:
    """onnxruntime's complaint about a file, with the layer that it is about."""
    text, nodes = str(error), ir.load(path, format="protobuf").graph.all_nodes()
    named = {str(n.name): layer_of(n) for n in nodes if layer_of(n) and str(n.name) in text}
    where = f"layer {named[max(named, key=len)]!r}" if named else "the model"
    return ExportError(f"onnxruntime cannot run {where} as converted: {text[-300:].strip()}")
