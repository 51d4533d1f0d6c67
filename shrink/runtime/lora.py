"""Applies LoRA's adapters as two thin products.

Keras adds their product to the kernel at each call. That makes a copy of the kernel, keeps it for
the backward pass, and takes the gradient of all of it.
"""

import contextlib
import string
from typing import Any

import keras
import tensorflow as tf

from shrink.internals.patching import overriding

DENSE = "...i,io->...o"


def terms_of(equation: str) -> tuple[str, str, str]:
    """The labels of an einsum's input, kernel and output."""
    given, kernel, output = equation.replace(" ", "").replace("->", ",").split(",")
    return given, kernel, output


def kernel_of(layer: keras.Layer) -> keras.Variable:
    """The weight itself. With LoRA, `layer.kernel` is a sum."""
    return next(weight for weight in layer.weights if weight.name == "kernel")


def adapted(layer: Any, equation: str, inputs: tf.Tensor) -> tf.Tensor:
    """What the adapters of `layer` add to its product."""
    given, kernel, output = terms_of(equation)
    a, b = (keras.ops.cast(w, inputs.dtype) for w in (layer.lora_kernel_a, layer.lora_kernel_b))
    b *= layer.lora_alpha / layer.lora_rank
    rank, last = next(c for c in string.ascii_letters if c not in equation), kernel[-1]
    if last in given:  # the adapters split the kernel along an axis that the input has
        return tf.einsum(equation, inputs, tf.tensordot(a, b, 1))
    middle = output.replace(last, rank) if last in output else output + rank
    thin = tf.einsum(f"{given},{kernel[:-1]}{rank}->{middle}", inputs, a)
    return tf.einsum(f"{middle},{rank}{last}->{output}", thin, b)


def has_stock_adapters(layer: Any) -> bool:
    is_stock = type(layer) in (keras.layers.Dense, keras.layers.EinsumDense)
    return (
        is_stock and layer.lora_enabled and not (layer.quantization_mode or "call" in vars(layer))
    )


def as_thin_products(layer: Any) -> contextlib.AbstractContextManager[None]:
    """Inside, a call of a layer that `has_stock_adapters` leaves its kernel as it is."""
    equation = getattr(layer, "equation", DENSE)

    def call(inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        inputs, kernel = (
            keras.ops.cast(t, layer.compute_dtype) for t in (inputs, kernel_of(layer))
        )
        outputs = tf.einsum(equation, inputs, kernel) + adapted(layer, equation, inputs)
        outputs = outputs if layer.bias is None else keras.ops.add(outputs, layer.bias)
        return outputs if layer.activation is None else layer.activation(outputs)

    return overriding(layer, call=call)
