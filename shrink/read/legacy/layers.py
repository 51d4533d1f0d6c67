"""Makes the Keras 3 layers that compute what one Keras 2 layer did."""

import functools
import inspect
import json
from dataclasses import dataclass, field
from typing import Any

import keras
from keras import layers

from shrink.errors import InputError
from shrink.internals import keras_io
from shrink.read.files.opened import Reading, unknown
from shrink.read.files.vocabularies import LOOKUPS
from shrink.read.legacy import ops as legacy_ops
from shrink.read.legacy.config import Origin
from shrink.runtime.legacy import TensorFlowOp

Config = dict[str, Any]

# The last of the layers that follow a layer is named after it, with this suffix.
OUTPUT_SUFFIX = "_output"

# Arguments that Keras 3 lacks for some or all layers, and that never changed the result...
_WITHOUT_EFFECT = {
    *("batch_input_shape", "input_shape", "input_dim", "input_length", "dynamic", "autocast"),
    *("kernel_initializer", "kernel_regularizer", "kernel_constraint", "implementation", "fused"),
    *("query_shape", "key_shape", "value_shape", "enable_caching_device", "sparse", "ragged"),
    *("seed", "rng_type", "force_generator", "renorm_momentum", "has_input_vocabulary"),
    *("robust_masking", "softmax_robust_masking", "vocabulary_size", "data_format"),
    *("encoding", "trainable", "function_type", "mask_type", "output_shape_type"),
}
# ...and those that did, unless they were empty or had one of these values.
_NEUTRAL: Config = {"groups": 1, "dilation_rate": [1, 1]}
_RENAMED = {"LeakyReLU": {"alpha": "negative_slope"}, "ThresholdedReLU": {"theta": "threshold"}}
_CLASSES = {
    "ThresholdedReLU": "ReLU",
    "CuDNNLSTM": "LSTM",
    "CuDNNGRU": "GRU",
    "BatchNormalizationV1": "BatchNormalization",
    "BatchNormalizationV2": "BatchNormalization",
    "SyncBatchNormalization": "BatchNormalization",
}
# What a missing argument meant, where Keras 3 would assume something else.
_OLD_DEFAULTS: dict[str, Config] = {
    "GRU": {"reset_after": False},
    "GRUCell": {"reset_after": False},
    "CuDNNGRU": {"reset_after": True},
    "SyncBatchNormalization": {"synchronized": True},
}
_FAMILIES = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}
_LOCAL = ("LocallyConnected1D", "LocallyConnected2D")
_ACTIVATIONS = {"softmax_v2": "softmax", "swish": "silu", "swish_f32": "silu"}


@dataclass
class Recipe:
    """A layer, with the layers to run on its first input and on its first output."""

    layer: keras.Layer
    before: list[keras.Layer] = field(default_factory=list)
    after: list[keras.Layer] = field(default_factory=list)
    keywords: Config = field(default_factory=dict)


def derives_from(cls: Any, base: type) -> bool:
    return isinstance(cls, type) and issubclass(cls, base)


def is_stock(kind: str) -> bool:
    """Whether `make_layer` knows this kind without the user's help."""
    cls = getattr(layers, _CLASSES.get(kind, kind), None) or keras_io.application_layer(kind)
    return kind in _LOCAL or derives_from(cls, keras.Layer)


def is_stock_activation(name: str) -> bool:
    try:
        return callable(keras.activations.get(_ACTIVATIONS.get(name, name)))
    except ValueError:
        return False


def accepted_arguments(cls: Any) -> set[str]:
    names: set[str] = set()
    for init in (vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)):
        parameters = inspect.signature(init).parameters
        names.update(parameters)
        if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            break
    return names


def make_layer(
    kind: str, stored: Config, shape: tuple[Any, ...] | None, origin: Origin, reading: Reading
) -> Recipe:
    """`shape` is that of the first input. Layers inside `stored` are made already."""
    config = dict(stored)
    config.pop("batch_input_shape", None)
    quantizers = config.pop("fake_quantization", {})
    _normalize_dtype(config)
    if (custom := reading.custom(kind) or keras_io.application_layer(kind)) is not None:
        if not derives_from(custom, keras.Layer):
            raise InputError(
                f"The custom object {kind!r} is not a Keras 3 layer. Derive it from `keras.Layer`."
            )
        return _finished(Recipe(custom.from_config(config)), [], quantizers, reading)
    cls = getattr(layers, _CLASSES.get(kind, kind), None)
    if not is_stock(kind):
        raise unknown("layer", kind)
    config = {key: _argument(key, value, origin, reading) for key, value in config.items()}
    if origin.major >= 3:
        return Recipe(_construct(cls, config))
    _note_training_changes(config, origin, reading)
    config = {_RENAMED.get(kind, {}).get(key, key): value for key, value in config.items()}
    config = {**_OLD_DEFAULTS.get(kind, {}), **config}
    steps = _split_off_activation(cls, config)
    if kind in _LOCAL:
        return _finished(_locally_connected(config, shape), steps, {}, reading)
    accepted = accepted_arguments(cls)
    if "data_format" in accepted:
        config["data_format"] = config.get("data_format") or "channels_last"
    if kind.startswith(("Batch", "Sync")) and isinstance(config.get("axis"), list | tuple):
        (config["axis"],) = config["axis"]
    if kind in LOOKUPS and config.get("vocabulary") is None:
        raise InputError(
            f"The file does not hold the vocabulary of the layer {config.get('name')!r} in a form "
            "that shrink reads. Open it with tf-keras, and save it as a .keras file."
        )
    if "pre_activation" in quantizers and not steps:
        steps = [layers.Activation(config.pop("activation", None))]

    before, after, keywords = [], [], {}
    name, dtype = config.get("name"), config.get("dtype")
    if config.pop("causal", False):
        keywords["use_causal_mask"] = True
    if config.pop("time_major", False):
        swap = {"function": "transpose", "kwargs": {"a": {"input": 0}, "perm": [1, 0, 2]}}
        before = [TensorFlowOp(json.dumps(swap), dtype=dtype)]
        after = [TensorFlowOp(json.dumps(swap), dtype=dtype)] if config["return_sequences"] else []
        reading.note(legacy_ops.NEEDS_SHRINK)
    if kind.endswith("Transpose") and config["data_format"] == "channels_first":
        # TensorFlow has no CPU kernel for it. The weights are the same in both layouts.
        axes, config["data_format"] = range(1, int(kind[4]) + 1), "channels_last"
        before = [layers.Permute((*(axis + 1 for axis in axes), 1), dtype=dtype)]
        after = [layers.Permute((len(axes) + 1, *axes), dtype=dtype)]
    for key in config.keys() - accepted:
        value = config.pop(key)
        if key not in _WITHOUT_EFFECT and value and value != _NEUTRAL.get(key):
            raise InputError(
                f"The {kind} layer {name!r} has {key}={value!r}, which Keras 3 does not support. "
                f"Write a class {kind} that does, and pass it with --custom-objects."
            )
    recipe = Recipe(_construct(cls, config), before, after, keywords)
    return _finished(recipe, steps, quantizers, reading)


def _construct(cls: Any, config: Config) -> keras.Layer:
    if cls is layers.Lambda:
        return cls(**{key: value for key, value in config.items() if not key.endswith("_type")})
    has_layers = any(isinstance(leaf, keras.Layer) for leaf in keras.tree.flatten(config))
    return cls(**config) if has_layers else cls.from_config(config)


def _normalize_dtype(config: Config) -> None:
    dtype = config.pop("dtype", None)
    if isinstance(dtype, dict):
        is_quantized = "mode" in dtype["config"]
        dtype = keras.dtype_policies.deserialize(dtype) if is_quantized else dtype["config"]["name"]
    # Old files put the input's type here, such as int32 for an Embedding.
    if "float" in str(dtype):
        config["dtype"] = dtype


def _argument(key: str, value: Any, origin: Origin, reading: Reading) -> Any:
    family = key.rsplit("_", 1)[-1]
    if value is None or isinstance(value, keras.Layer):
        return value
    if family == "activation":
        return _activation(value, origin, reading)
    if family not in _FAMILIES:
        return value
    kind, config = (value, {}) if isinstance(value, str) else (value["class_name"], value["config"])
    found = reading.custom(kind)
    if found is not None:
        return found.from_config(config) if hasattr(found, "from_config") else found
    config = {name: item for name, item in config.items() if name != "dtype"}
    try:
        return _FAMILIES[family].get({"class_name": kind, "config": config} if config else kind)
    except (ValueError, TypeError):
        if family != "initializer":
            raise unknown(family, kind) from None
    reading.note(f"The initializer {kind!r} is unknown. Fresh weights would be Glorot uniform.")
    return "glorot_uniform"


def _activation(value: Any, origin: Origin, reading: Reading) -> Any:
    if isinstance(value, dict):
        recipe = make_layer(value["class_name"], value["config"], None, origin, reading)
        return layers.Pipeline([recipe.layer, *recipe.after]) if recipe.after else recipe.layer
    if (custom := reading.custom(value)) is not None:
        return custom
    if value == "hard_sigmoid" and origin.major < 3:
        # It was clip(0.2 x + 0.5, 0, 1). Keras 3 gives that name to clip(x / 6 + 0.5, 0, 1).
        return layers.Pipeline([layers.Rescaling(0.2, 0.5), layers.ReLU(max_value=1.0)])
    try:
        return keras.activations.get(_ACTIVATIONS.get(value, value))
    except ValueError:
        raise unknown("activation", value) from None


@functools.cache
def _pipeline_starts_training() -> bool:
    """Whether a Pipeline that is told no mode puts the layers after it in training mode."""
    seen = []

    class ModeRecorder(keras.Layer):
        def call(self, inputs: Any, training: bool | None = None) -> Any:
            seen.append(training)
            return inputs

    inputs = keras.Input((1,), name="inputs")
    pipeline = layers.Pipeline([layers.Identity(name="same")], name="pipeline")
    outputs = ModeRecorder(name="after")(pipeline(inputs))
    keras.Model(inputs, outputs, name="probe")(keras.ops.zeros((1, 1)))
    return bool(seen[-1])


def _split_off_activation(cls: Any, config: Config) -> list[keras.Layer]:
    """Takes a Pipeline out of `config`, as layers, where it would change the mode of `model(x)`."""
    activation = config.get("activation")
    if not isinstance(activation, layers.Pipeline) or not _pipeline_starts_training():
        return []
    mode = inspect.signature(cls.call).parameters.get("training") if cls else None
    if mode is not None and mode.default is False:
        return []  # a recurrent layer has settled the mode by then
    config["activation"] = "linear"
    steps, regularizer = list(activation.layers), config.pop("activity_regularizer", None)
    steps[-1].activity_regularizer = keras.regularizers.get(regularizer)
    return steps


@functools.cache
def _averages_activity_losses() -> bool:
    layer = layers.ActivityRegularization(l1=1.0, name="probe")
    layer(keras.ops.ones((2, 1)))
    return float(layer.losses[0]) == 1.0


def _note_training_changes(config: Config, origin: Origin, reading: Reading) -> None:
    is_regularized = config.get("activity_regularizer") or config.get("l1") or config.get("l2")
    if is_regularized and origin.is_tf_keras != _averages_activity_losses():
        then, now = ("averaged", "sums") if origin.is_tf_keras else ("summed", "averages")
        reading.note(
            f"The Keras that saved the file {then} activity losses over the batch, and this "
            f"one {now} them. Outputs are the same, but their weight in training is not."
        )
    if config.get("implementation") in (0, 1) and config.get("dropout"):
        reading.note("Recurrent dropout now shares one mask among the gates of a layer.")
    if config.get("interpolation") == "bilinear" and "size" in config and origin.version < (2, 3):
        reading.note(
            "Bilinear upsampling follows TensorFlow 2. If the model was trained on TensorFlow 1, "
            "its upsampled images were shifted by a fraction of a pixel."
        )


def _locally_connected(config: Config, shape: Any) -> Recipe:
    """Patches, and a Dense with weights of its own for each position."""
    if config.get("implementation", 1) != 1 or config.get("data_format") == "channels_first":
        raise unknown("layer", "LocallyConnected (channels first, or implementation 2 or 3)")
    size, strides = (keras.tree.flatten(config[key]) for key in ("kernel_size", "strides"))
    patches = inputs = keras.Input(shape[1:], dtype=config.get("dtype"))
    # Keras 3.13's `extract_patches` takes no strides. The last axis goes first, to vary fastest.
    for axis, (width, stride) in reversed(list(enumerate(zip(size, strides, strict=True), 1))):
        span = shape[axis] - width + 1
        cuts = [(*[slice(None)] * axis, slice(at, at + span, stride)) for at in range(width)]
        patches = keras.ops.concatenate([patches[cut] for cut in cuts], axis=-1)
    places = "hw"[: len(shape) - 2]
    dense = layers.EinsumDense(
        f"b{places}k,{places}kf->b{places}f",
        (*patches.shape[1:-1], config["filters"]),
        bias_axes=f"{places}f" if config.get("use_bias", True) else None,
        **{key: config[key] for key in config.keys() & accepted_arguments(layers.EinsumDense)},
    )
    return Recipe(dense, before=[keras.Model(inputs, patches)])


def _finished(
    recipe: Recipe, activation: list[keras.Layer], quantizers: Config, reading: Reading
) -> Recipe:
    """Add the layers of a separate activation, and round where quantization-aware training did."""
    for number, step in enumerate(activation):
        step.name = f"{recipe.layer.name}_activation_{number}"
    for place in ("pre_activation", "post_activation", "output"):
        if place in quantizers:
            kwargs = {"inputs": {"input": 0}, **quantizers[place]}
            call = {"function": "quantization.fake_quant_with_min_max_args", "kwargs": kwargs}
            recipe.after.append(TensorFlowOp(json.dumps(call), keeps_mask=True))
            reading.note(legacy_ops.NEEDS_SHRINK)
            if place != "pre_activation":
                span = (quantizers[place]["min"], quantizers[place]["max"])
                reading.quantization_ranges[recipe.layer.name] = span
        if place == "pre_activation":
            recipe.after += activation
    if recipe.after:
        recipe.after[-1].name = recipe.layer.name + OUTPUT_SUFFIX
    return recipe
