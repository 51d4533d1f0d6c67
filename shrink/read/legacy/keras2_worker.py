"""Runs an old model in Keras 2. This module is only ever imported in a worker."""

import contextlib
import importlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from shrink.internals import keras_api
from shrink.read.legacy.verify import Keras2Reference, excerpt


def run_original(
    config: Any,
    weights: Path,
    suffix: str,
    custom_objects: dict[str, Any],
    trials: list[list[np.ndarray]],
    uses_tfmot: bool,
) -> Keras2Reference:
    """Record each layer's output on the first of `trials` that the model takes."""
    objects = {name: _bridged(name, value) for name, value in custom_objects.items()}
    with contextlib.ExitStack() as stack:
        if uses_tfmot:
            _enter_tfmot(stack)
        stack.enter_context(tf_keras.utils.custom_object_scope(objects))
        model = tf_keras.layers.deserialize(config, use_legacy_format=True)
        if suffix:  # Keras 2 goes by the file's extension
            link = Path(stack.enter_context(tempfile.TemporaryDirectory()), f"model{suffix}")
            os.symlink(weights.resolve(), link)
            model.load_weights(str(link))
        else:
            model.load_weights(str(weights)).expect_partial().assert_existing_objects_matched()
    calls: dict[str, list[list[np.ndarray]]] = defaultdict(list)
    for path, layer in _layers(model):
        _record(layer, calls[path])

    def run(inputs: list[np.ndarray]) -> dict[str, Any]:
        for found in calls.values():
            found.clear()
        model.reset_states()
        packed = tf.nest.pack_sequence_as(model.input, [tf.constant(array) for array in inputs])
        outputs = [excerpt(out) for out in tf.nest.flatten(model(packed, training=False))]
        return {**{path: list(found) for path, found in calls.items()}, "": [outputs]}

    for index, inputs in enumerate(trials):
        try:
            first, second = run(inputs), run(inputs)
        except (ValueError, tf.errors.OpError):
            if index + 1 == len(trials):
                raise
        else:
            break
    steady = {path: found for path, found in first.items() if _same(found, second[path])}
    if not uses_tfmot:
        return Keras2Reference(index, steady)
    rounding = {layer.name: _fake_quantization(layer) for _, layer in _layers(model)}
    return Keras2Reference(index, steady, dict(_arrays(model, ())), rounding)


def _same(first: Any, second: Any) -> bool:
    pairs = zip(tf.nest.flatten(first), tf.nest.flatten(second), strict=True)
    return all(np.allclose(a, b, rtol=1e-5, atol=1e-6, equal_nan=True) for a, b in pairs)


def _layers(model: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for layer in model.layers:
        path = prefix + layer.name.replace("/", "_")
        if isinstance(layer, tf_keras.Model):
            yield from _layers(layer, path + "/")
        else:
            yield path, layer


def _record(layer: Any, calls: list[list[np.ndarray]]) -> None:
    call = layer.call

    def recording(*args: Any, **kwargs: Any) -> Any:
        try:
            result = call(*args, **kwargs)
        except (tf.errors.UnimplementedError, tf.errors.InvalidArgumentError):
            # Only XLA runs channels-first layers on a CPU.
            result = tf.function(lambda: call(*args, **kwargs), jit_compile=True)()
        calls.append([excerpt(tensor) for tensor in tf.nest.flatten(result)])
        return result

    layer.call = recording


def _bridged(name: str, value: Any) -> Any:
    """A Keras 2 layer that runs the user's Keras 3 layer, so that the rest can be compared."""
    if not (isinstance(value, type) and issubclass(value, keras.Layer)):
        return value

    class Bridge(tf_keras.layers.Layer):
        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            common = config.keys() & {"name", "trainable", "batch_input_shape"}
            bridge = cls(**{key: config[key] for key in common})
            config.pop("batch_input_shape", None)
            inner = value.from_config(config)
            bridge.inner, bridge.supports_masking = lambda: inner, inner.supports_masking
            return bridge

        def build(self, input_shape: Any) -> None:
            shapes = tf.nest.map_structure(lambda shape: keras.KerasTensor(shape), input_shape)
            self.inner()(shapes)
            _mirror(self.inner(), self)

        def call(self, inputs: Any, mask: Any = None, **kwargs: Any) -> Any:
            for tensor, one in zip(*map(tf.nest.flatten, (inputs, mask)), strict=False):
                keras_api.set_mask(tensor, one)
            return self.inner()(inputs, **kwargs)

        def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
            return self.inner().compute_mask(inputs, mask) if self.supports_masking else None

    Bridge.__name__ = name.split(">")[-1]
    return Bridge


def _mirror(layer: keras.Layer, bridge: Any = None) -> Any:
    """Let Keras 2 load the weights of `layer`, by giving `bridge` the same attributes."""
    if bridge is None:  # a .keras file names the members of a list by their class
        bridge = type(type(layer).__name__, (tf_keras.layers.Layer,), {})()
    for name, value in vars(layer).items():
        if isinstance(value, keras.Variable):
            setattr(bridge, name.lstrip("_"), value.value)
        elif isinstance(value, keras.Layer):
            setattr(bridge, name, _mirror(value))
        elif isinstance(value, list) and not name.startswith("_"):
            setattr(bridge, name, [_mirror(one) for one in value if isinstance(one, keras.Layer)])
    if len(bridge.weights) != len(layer.weights):
        raise ValueError(f"it does not find all the weights of {layer.name!r}")
    return bridge


def _enter_tfmot(stack: contextlib.ExitStack) -> None:
    tfmot = importlib.import_module("tensorflow_model_optimization")
    stack.enter_context(tfmot.sparsity.keras.prune_scope())
    stack.enter_context(tfmot.clustering.keras.cluster_scope())
    stack.enter_context(tfmot.quantization.keras.quantize_scope())


def _is_tfmot(layer: Any) -> bool:
    return type(layer).__module__.startswith("tensorflow_model_optimization")


def _arrays(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    """Weights by attribute, as the last call left them: masked, clustered or rounded."""
    if isinstance(value, tf.Variable) or (tf.is_tensor(value) and hasattr(value, "numpy")):
        yield path, value.numpy()
    elif isinstance(value, tf_keras.Model):
        for index, layer in enumerate(value.layers):
            yield (*path, f"layer-{index}", "present"), np.zeros(())
            yield from _arrays(layer, (*path, f"layer-{index}"))
    elif isinstance(value, tf_keras.layers.Wrapper) and _is_tfmot(value):
        yield from _arrays(value.layer, path)
    elif isinstance(value, tf_keras.layers.Layer):
        for name, item in vars(value).items():
            is_list = isinstance(item, list) and not name.startswith("_")
            for key, member in enumerate(item) if is_list else [(None, item)]:
                yield from _arrays(member, (*path, name, *([str(key)] if is_list else [])))


def _fake_quantization(layer: Any) -> dict[str, dict[str, Any]]:
    """The arguments of each rounding of activations that a quantization wrapper does."""
    quantizers = {}
    if config := getattr(layer, "quantize_config", None):
        for _, quantizer in config.get_activations_and_quantizers(layer.layer)[:1]:
            quantizers = {"pre_activation": quantizer, "post_activation": quantizer}
        for quantizer in config.get_output_quantizers(layer.layer)[:1]:
            quantizers["output"] = quantizer
    elif _is_tfmot(layer) and getattr(layer, "quantizer", None):
        quantizers = {layer.name: layer.quantizer}
    ends = {weight.name.split("/")[-1].removesuffix(":0"): weight for weight in layer.weights}
    return {
        "output" if place == layer.name else place: {
            "min": float(ends[f"{place}_min"]),
            "max": float(ends[f"{place}_max"]),
            "num_bits": quantizer.num_bits,
            "narrow_range": quantizer.narrow_range,
        }
        for place, quantizer in quantizers.items()
        if f"{place}_min" in ends
    }
