"""Layers that fill one attribute of a user's block, where a graph would get several nodes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api, keras_copies

# What a block's `get_config` or `compute_output_shape` tends to ask of a sublayer.
_SETTINGS = """
    units filters input_dim output_dim mask_zero use_bias kernel_size strides padding dilation_rate
    data_format groups depth_multiplier pool_size
"""


def call_through(
    before: Iterable[tuple[int, Any]], steps: Sequence[Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `steps` in turn. First, each layer in `before` is applied to the n-th tensor given."""
    flat = keras.tree.flatten((args, kwargs))
    places = [i for i, x in enumerate(flat) if isinstance(x, keras.KerasTensor) or tf.is_tensor(x)]
    for position, layer in before:
        flat[places[position]] = layer(flat[places[position]])
        args, kwargs = keras.tree.pack_sequence_as((args, kwargs), flat)
    value = steps[0](*args, **kwargs)
    for step in steps[1:]:
        value = step(value)
    return value


class _Wrapper(keras.Layer):
    """It takes the arguments of the first of its layers, which are built."""

    def _wrap(self, layers: Sequence[keras.Layer]) -> None:
        keras_copies.take_arguments_of(self, layers[0])
        keras_api.set_own_trainable(self, any(layer.trainable for layer in layers))
        self.built = True


@keras.saving.register_keras_serializable(package="shrink")
class LayerChain(_Wrapper):
    """Calls `steps` one after another. It has the `settings` of the layer that they replace.

    Each layer of `before` first takes the tensor argument at its place in `positions`.
    """

    def __init__(
        self,
        steps: Sequence[keras.Layer],
        settings: Mapping[str, Any],
        before: Sequence[keras.Layer] = (),
        positions: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.before, self.positions, self.steps = list(before), list(positions), list(steps)
        known = {name: settings[name] for name in _SETTINGS.split() if name in settings}
        self.__dict__.update(keras.tree.lists_to_tuples(known))
        self._wrap(steps)

    @classmethod
    def replacing(
        cls, layer: keras.Layer, steps: Sequence[keras.Layer], before: Sequence[tuple[int, Any]]
    ) -> "LayerChain":
        layers, positions = [each for _, each in before], [position for position, _ in before]
        common = {"name": layer.name, "dtype": steps[-1].dtype_policy}
        return cls(steps, vars(layer), layers, positions, **common)

    @property
    def activation(self) -> Any:
        steps = [step for step in self.steps if hasattr(step, "activation")]
        return (steps or self.steps)[-1].activation

    def call(self, *args: Any, **kwargs: Any) -> Any:
        before = zip(self.positions, self.before, strict=True)
        return call_through(before, self.steps, *args, **kwargs)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        for step in self.steps:
            mask = step.compute_mask(inputs, mask) if step.supports_masking else None
        return mask

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        for position, layer in zip(self.positions, self.before, strict=True):
            if isinstance(input_shape[0], tuple | list):  # of several inputs
                input_shape = list(input_shape)
                input_shape[position] = layer.compute_output_shape(input_shape[position])
            else:
                input_shape = layer.compute_output_shape(input_shape)
        for step in self.steps:
            input_shape = step.compute_output_shape(input_shape)
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "steps": [keras.saving.serialize_keras_object(step) for step in self.steps],
            "before": [keras.saving.serialize_keras_object(layer) for layer in self.before],
            "positions": list(self.positions),
            "settings": {k: v for k, v in vars(self).items() if k in _SETTINGS.split()},
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LayerChain":
        parts = {key: config[key] for key in ("steps", "before", "settings")}
        with keras_copies.building_at_once():
            return cls(**config | keras.saving.deserialize_keras_object(parts))


class Widened(_Wrapper):
    """A layer that computes in 16 bits, with its results cast to float32 for the code after it.

    It poses as that layer, also to Keras's saving, so that weight files keep their layout.
    """

    def __init__(self, layer: keras.Layer) -> None:
        super().__init__(name=layer.name, dtype="float32")
        self._wrap([layer])
        self._shrink_layer = layer

    @property
    def wrapped(self) -> keras.Layer:
        return self._shrink_layer

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(vars(self)["_shrink_layer"]) if "_shrink_layer" in vars(self) else type(self)

    def __dir__(self) -> Iterable[str]:
        return dir(self.wrapped)

    def __getattr__(self, name: str) -> Any:
        is_ours = name.startswith(("__", "_shrink")) or keras_api.is_checkpoint_state(name)
        if is_ours or "_shrink_layer" not in vars(self):
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        layer = vars(self).get("_shrink_layer")
        if layer is not None and name in vars(layer) and name not in vars(self):
            setattr(layer, name, value)
        else:
            super().__setattr__(name, value)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return keras.tree.map_structure(self._widen, self.wrapped(*args, **kwargs))

    def _widen(self, tensor: Any) -> Any:
        if tensor is None or tensor.dtype != self.wrapped.compute_dtype:
            return tensor
        wide = keras.ops.cast(tensor, "float32")
        if (mask := keras_api.mask_of(tensor)) is not None:
            keras_api.set_mask(wide, mask)
        return wide

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return self.wrapped.compute_mask(inputs, mask) if self.wrapped.supports_masking else None

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def compute_output_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped.compute_output_shape(*args, **kwargs)

    def get_config(self) -> Any:
        return self.wrapped.get_config()

    def get_build_config(self) -> Any:
        return self.wrapped.get_build_config()

    def save_own_variables(self, store: Any) -> None:
        self.wrapped.save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        self.wrapped.load_own_variables(store)


def unwrapped(layer: keras.Layer) -> keras.Layer:
    return layer.wrapped if type(layer) is Widened else layer
