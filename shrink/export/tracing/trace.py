"""Traces a model at inference into a graph that holds no large weight.

This runs in the caller's process, where the model's own classes and lambdas live. Conversion
copies a graph dozens of times, so large weights are inputs here and join the ONNX graph afterwards.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx_ir as ir
import tensorflow as tf

from shrink.errors import ExportError, first_line
from shrink.export.graph import files
from shrink.export.graph.convert import LAYER_SCOPE, Traced
from shrink.export.tracing import native
from shrink.export.tracing.signature import Signature
from shrink.internals import keras_api
from shrink.internals.patching import overriding

_CONSTANT_ELEMENTS = 256  # up to here a weight may be a shape or an index, which tf2onnx reads
_MAPPED_ELEMENTS = 2**18  # from here a weight reaches the worker in a file of its own


def trace(signature: Signature, folder: Path) -> Traced:
    """Trace `signature`, and write its large weights into `folder`."""
    variables = list({id(v): v for v in signature.model.variables}.values())
    layer_names: list[str] = []

    def forward(inputs: list[Any], weights: list[Any]) -> list[Any]:
        with keras.StatelessScope(list(zip(variables, weights, strict=True))):
            return signature.call(inputs)

    inputs = [tf.TensorSpec(port.shape, port.dtype) for port in signature.inputs]
    weights = [tf.TensorSpec(variable.shape, variable.dtype) for variable in variables]
    calling: list[str] = []
    try:
        with _prepared_for_tracing(signature.model, layer_names, calling):
            function = tf.function(forward, autograph=False).get_concrete_function(inputs, weights)
    except Exception as error:
        where = f"Layer {'/'.join(calling)!r}" if calling else "The model"
        raise ExportError(f"{where} cannot be traced for ONNX: {first_line(error)}") from error
    if function.variables:  # plain tf.Variables, as in a layer that wraps a SavedModel
        from tf2onnx.tf_loader import convert_variables_to_constants_v2

        function = convert_variables_to_constants_v2(
            function, lower_control_flow=False, aggressive_inlining=True
        )
    placeholders = [tensor.name for tensor in function.inputs]
    sources = zip(placeholders[len(inputs) :], [*variables, *function.captured_inputs], strict=True)
    constants, large = {}, {}
    for name, source in sources:
        count = math.prod(source.shape)
        if source.dtype in (tf.resource, tf.variant):
            continue  # whatever reads it has no ONNX operator, and is reported with its layer
        if count <= _CONSTANT_ELEMENTS or source.dtype == tf.string:
            constants[name] = np.asarray(source.numpy())
        elif count < _MAPPED_ELEMENTS:
            large[name] = ir.tensor(source.numpy())
        else:
            large[name] = _write(source, folder)
    outputs = zip(function.outputs, signature.output_names, strict=True)
    return Traced(
        graph=function.graph.as_graph_def(add_shapes=True).SerializeToString(),
        inputs={name: p.name for name, p in zip(placeholders, signature.inputs, strict=False)},
        outputs={tensor.name: name for tensor, name in outputs},
        constants=constants,
        weights=large,
        layer_names=layer_names,
    )


def _write(weight: Any, folder: Path) -> ir.TensorProtocol:
    """Save a block at a time, so that neither the device nor the host holds a second copy."""
    tensor = tf.convert_to_tensor(weight.value if isinstance(weight, keras.Variable) else weight)
    shape = tuple(tensor.shape)
    return files.from_blocks((tensor[rows].numpy() for rows in files.blocks(shape)), shape, folder)


@contextlib.contextmanager
def _prepared_for_tracing(
    model: keras.Model, names: list[str], calling: list[str]
) -> Iterator[None]:
    """Mark each layer's operations with its place in `names`. A failure stays in `calling`."""

    def marked(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def run(*args: Any, **kwargs: Any) -> Any:
            calling.append(name)
            names.append("/".join(calling))
            with tf.name_scope(LAYER_SCOPE.format(len(names) - 1)):
                result = call(*args, **kwargs)
            calling.pop()
            return result

        return run

    with keras_api.cudnn(False, model), contextlib.ExitStack() as stack:
        for layer in keras_api.all_layers(model):
            if layer is not model:
                attributes = native.replacements(layer)
                attributes["call"] = marked(layer.name, attributes.get("call", layer.call))
                stack.enter_context(overriding(layer, **attributes))
        yield
