"""Turns a traced graph into an optimised ONNX graph. Runs in a worker, since tf2onnx changes
TensorFlow's global state and keeps the memory that it takes."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import tensorflow as tf

from shrink.errors import ExportError, first_line
from shrink.export.custom_op import TOKEN, TOKENIZER
from shrink.export.graph import edit, files
from shrink.export.graph.optimize import optimize

LAYER_SCOPE = "layer.{}"
_LAYER_SCOPE = re.compile(r"layer\.(\d+)")
_IR_VERSION = 8
# These keep TensorFlow from inlining a function.
_FUNCTION_ATTRIBUTES = ("_XlaMustCompile", "_XlaCompile", "_noinline", "_lower_using_switch_merge")


@dataclass(frozen=True)
class Traced:
    """A TensorFlow graph. The keys are the names of its tensors."""

    graph: bytes
    inputs: dict[str, str]  # with their names in ONNX
    outputs: dict[str, str]
    constants: dict[str, np.ndarray]  # small weights, which tf2onnx may need to read
    weights: dict[str, ir.TensorProtocol]  # the others, which stay placeholders until it is done
    layer_names: list[str]  # by the number in LAYER_SCOPE

    def layer_of(self, node_name: str) -> str:
        numbers = _LAYER_SCOPE.findall(node_name)
        return self.layer_names[int(numbers[-1])] if numbers else ""


def convert(traced: Traced, path: Path) -> None:
    """Write the graph to `path`, with its weights beside it."""
    model = _to_onnx(traced)
    graph, model.ir_version = model.graph, _IR_VERSION
    for value in list(graph.inputs):
        if value.name in traced.weights:
            edit.freeze(graph, value, traced.weights[value.name])
        elif value.name in traced.inputs:
            value.name = traced.inputs[value.name]
        else:
            graph.inputs.remove(value)
    names = [traced.outputs[str(value.name)] for value in graph.outputs]
    ir.convenience.rename_values(graph.outputs, names)
    for node in graph.all_nodes():  # tf2onnx copies the operations that it does not know
        layer = traced.layer_of(node.name or "")
        node.name = f"{layer}/"
        if f"{node.domain}.{node.op_type}" == TOKENIZER:
            # Not by `extra_opset`, with which tf2onnx writes more of onnxruntime's own operators.
            model.opset_imports.setdefault(node.domain, 1)
        elif not onnx.defs.has(node.op_type, node.domain):
            raise _unconvertible(layer, f"ONNX has no {node.op_type}")
    files.save(optimize(model, path.parent), path, external=True)


def _to_onnx(traced: Traced) -> ir.Model:
    from tf2onnx import optimizer, tf_loader, tfonnx

    from shrink.export.graph import handlers

    inputs = [*traced.inputs, *traced.weights]
    outputs = list(traced.outputs)
    with tf.Graph().as_default():
        definition = tf_loader.tf_optimize(inputs, outputs, _prepare(traced))
    _refuse_unknown(traced, definition, handlers.known_operations())
    failures = _Failures()
    logging.getLogger("tf2onnx").addHandler(failures)
    try:
        with tf.Graph().as_default() as imported:
            tf.import_graph_def(definition, name="")
            graph = tfonnx.process_tf_graph(
                imported,
                opset=edit.OPSET,
                input_names=inputs,
                output_names=outputs,
                extra_opset=[onnx.helper.make_opsetid("ai.onnx.ml", 2)],
            )
    except Exception as error:
        layer = next(filter(None, map(traced.layer_of, failures.messages)), "")
        raise _unconvertible(layer, first_line(error)) from error
    finally:
        logging.getLogger("tf2onnx").removeHandler(failures)
    # tf2onnx's other optimizers copy the graph often, and onnxruntime's do their work.
    chosen = {
        "fold_constants": optimizer.ConstFoldOptimizer,
        "loop_optimizer": optimizer.LoopOptimizer,
        "remove_identity": optimizer.IdentityOptimizer,
    }
    graph = optimizer.optimize_graph(graph, catch_errors=False, optimizers=chosen)
    return ir.serde.deserialize_model(graph.make_model(""))


def _prepare(traced: Traced) -> Any:
    """The graph with small weights as constants, and functions that may be inlined."""
    definition = tf.compat.v1.GraphDef.FromString(traced.graph)
    for node in definition.node:
        if (value := traced.constants.get(node.name + ":0")) is not None:
            dtype = node.attr["dtype"].type
            node.op = "Const"
            node.attr.clear()
            node.attr["dtype"].type = dtype
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, dtype))
    for holder in (*_all_nodes(definition), *definition.library.function):
        for name in _FUNCTION_ATTRIBUTES:
            holder.attr.pop(name, None)
    for node in _all_nodes(definition):
        node.device = ""
    # Checks have no ONNX operator, and nothing reads their results.
    for node in definition.node:
        node.input[:] = [name for name in node.input if not name.startswith("^")]
    return definition


def _all_nodes(definition: Any) -> list[Any]:
    return [*definition.node, *(n for f in definition.library.function for n in f.node_def)]


def _refuse_unknown(traced: Traced, definition: Any, known: Sequence[str]) -> None:
    for node in _all_nodes(definition):
        is_python = node.op == "PyFunc" and not node.attr["token"].s.startswith(TOKEN.encode())
        if is_python or node.op not in known:
            reason = f"TensorFlow's operation {node.op} has no counterpart"
            raise _unconvertible(traced.layer_of(node.name), reason)


def _unconvertible(layer: str, reason: str) -> ExportError:
    where = f"Layer {layer!r}" if layer else "The model"
    return ExportError(
        f"{where} cannot be converted to ONNX: {reason.rstrip('.')}. "
        "Write that step with other operations, or move it out of the model."
    )


class _Failures(logging.Handler):
    """tf2onnx names the node that it failed on only in its log."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage().partition("\n")[0])
