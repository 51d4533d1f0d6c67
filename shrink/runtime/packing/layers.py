"""The layers that stand in for frozen Dense, EinsumDense and Embedding layers.

They take the stock layers' arguments, and keep a bias and LoRA's adapters in full precision under
the stock names, by which KerasHub saves and loads them. They make their weights at once.
"""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api, tf_api
from shrink.runtime import lora
from shrink.runtime.packing.product import PackedKernel

_register = keras.saving.register_keras_serializable(package="shrink")
_FUNCTIONS = {
    "activation": keras.activations,
    "kernel_regularizer": keras.regularizers,
    "bias_regularizer": keras.regularizers,
    "bias_constraint": keras.constraints,
}


class PackedLayer(keras.Layer):
    settings: tuple[str, ...]  # the constructor's arguments that the stock layer has too
    kernels: dict[str, PackedKernel]  # by the name of the stock layer's weight

    def __init__(self, bits: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bits = bits

    def stock_arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.settings}

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), **self.stock_arguments(), "bits": self.bits}
        functions = {name: config[name] for name in _FUNCTIONS if config.get(name) is not None}
        return config | {name: _FUNCTIONS[name].serialize(f) for name, f in functions.items()}


class _PackedProjection(PackedLayer):
    """A product, a bias and an activation. As in Keras, `kernel_regularizer` is for adapters."""

    settings = (*_FUNCTIONS, "lora_rank", "lora_alpha")
    activation: Any
    equation: str

    def __init__(
        self,
        kernel_shape: Sequence[int],
        bias_shape: Sequence[int] | None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        **kwargs: Any,
    ) -> None:
        functions = {name: each.get(kwargs.pop(name, None)) for name, each in _FUNCTIONS.items()}
        equation = kwargs.pop("equation", lora.DENSE)
        super().__init__(**kwargs)
        self.__dict__.update(functions, equation=equation, bias=None)
        self.kernel_shape, self.bias_shape = tuple(kernel_shape), bias_shape and tuple(bias_shape)
        self.__dict__["kernels"] = {
            "kernel": PackedKernel(self, "", equation, kernel_shape, self.bits)
        }
        if bias_shape:
            rules = {key: functions[f"bias_{key}"] for key in ("regularizer", "constraint")}
            self.bias = self.add_weight(self.bias_shape, "zeros", name="bias", **rules)
        self.lora_enabled, self.lora_rank, self.lora_alpha = False, lora_rank, lora_alpha
        self.built = True
        if lora_rank:
            self.enable_lora(lora_rank, lora_alpha)

    def enable_lora(self, rank: int, lora_alpha: float | None = None) -> None:
        if self.lora_enabled:
            raise ValueError(f"LoRA is already enabled on '{self.name}'.")
        *lead, last = self.kernel_shape
        common = {"dtype": "float32", "regularizer": self.kernel_regularizer}
        with keras_api.adding_weights(self):
            self.lora_kernel_a, self.lora_kernel_b = (
                self.add_weight((*lead, rank), "he_uniform", name="lora_kernel_a", **common),
                self.add_weight((rank, last), "zeros", name="lora_kernel_b", **common),
            )
        self.lora_enabled, self.lora_rank = True, rank
        self.lora_alpha = rank if lora_alpha is None else lora_alpha

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        inputs = keras.ops.cast(inputs, self.compute_dtype)
        outputs = self.kernels["kernel"](inputs)
        if self.lora_enabled:
            outputs += lora.adapted(self, self.equation, inputs)
        outputs = outputs if self.bias is None else keras.ops.add(outputs, self.bias)
        return self.activation(outputs)

    def get_config(self) -> dict[str, Any]:
        shapes = {"kernel_shape": self.kernel_shape, "bias_shape": self.bias_shape}
        return {**super().get_config(), **shapes}


@_register
class PackedDense(_PackedProjection):
    settings = (*_PackedProjection.settings, "units", "use_bias")
    input_rank = 2  # or any higher one

    def __init__(self, units: int, use_bias: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units, self.use_bias, self.supports_masking = units, use_bias, True

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], self.units)


@_register
class PackedEinsumDense(_PackedProjection):
    settings = (*_PackedProjection.settings, "equation", "partial_output_shape", "bias_axes")

    def __init__(
        self, output_shape: Sequence[Any], bias_axes: str | None, input_rank: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.partial_output_shape, self.bias_axes = tuple(output_shape), bias_axes
        self.input_rank = input_rank

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "input_rank": self.input_rank}

    def stock_arguments(self) -> dict[str, Any]:
        arguments = super().stock_arguments()
        return {"output_shape": arguments.pop("partial_output_shape"), **arguments}

    def compute_output_shape(self, input_shape: Any) -> Any:
        given, kernel = keras.KerasTensor(input_shape), keras.KerasTensor(self.kernel_shape)
        return keras.ops.einsum(self.equation, given, kernel).shape


@_register
class PackedEmbedding(PackedLayer):
    """Only the rows that are looked up are expanded."""

    settings: tuple[str, ...] = ("input_dim", "output_dim", "mask_zero")

    def __init__(self, input_dim: int, output_dim: int, mask_zero: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.input_dim, self.output_dim, self.mask_zero = input_dim, output_dim, mask_zero
        self.supports_masking = mask_zero
        self.autocast = False  # float indices must not be rounded to 16 bits
        table = PackedKernel(self, "", "...d,vd->...v", (input_dim, output_dim), self.bits)
        self.__dict__["kernels"] = {"embeddings": table}
        self.built = True

    def call(self, inputs: Any) -> Any:
        # Without XLA, int32 would go back and forth between the host and the card.
        ids = keras.ops.cast(inputs, "int32" if tf_api.tracing_for_xla() else "int64")
        table = self.kernels["embeddings"].matrix
        return table.expand(table.look_up(ids), self.compute_dtype)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return keras.ops.not_equal(inputs, 0) if self.mask_zero else None

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape, self.output_dim)


@_register
class PackedReversibleEmbedding(PackedEmbedding):
    """With `reverse`, it turns features into a logit for each word."""

    settings = (*PackedEmbedding.settings, "tie_weights", "reverse_dtype", "logit_soft_cap")

    def __init__(
        self, tie_weights: bool, reverse_dtype: Any, logit_soft_cap: float | None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.tie_weights, self.reverse_dtype = tie_weights, reverse_dtype
        self.logit_soft_cap = logit_soft_cap
        if not tie_weights:
            shape = (self.output_dim, self.input_dim)
            with keras_api.adding_weights(self):
                kernel = PackedKernel(self, "reverse_", lora.DENSE, shape, self.bits)
            self.kernels["reverse_embeddings"] = kernel

    def call(self, inputs: Any, reverse: bool = False) -> Any:
        if not reverse:
            outputs = super().call(inputs)
            if self.mask_zero:
                keras_api.set_mask(outputs, super().compute_mask(inputs))
            return outputs
        table_dtype = keras_api.autocast_dtype() or self.variable_dtype  # as Keras would read it
        dtype = self.reverse_dtype or keras.backend.result_type(inputs.dtype, table_dtype)
        kernel = self.kernels["embeddings" if self.tie_weights else "reverse_embeddings"]
        logits, cap = kernel(tf.cast(inputs, dtype)), self.logit_soft_cap
        return logits if cap is None else tf.tanh(logits / cap) * cap

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return None  # as in Keras, where `call` sets it

    def compute_output_shape(self, input_shape: Any, reverse: bool = False) -> Any:
        return (*input_shape[:-1], self.input_dim) if reverse else (*input_shape, self.output_dim)

    def compute_output_spec(self, inputs: Any, reverse: bool = False) -> Any:
        shape = self.compute_output_shape(inputs.shape, reverse)
        return keras.KerasTensor(shape, self.compute_dtype)
