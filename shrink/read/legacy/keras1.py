"""Rewrites the configuration of a Keras 1 model as Keras 2 would have written it."""

from typing import Any

from shrink.errors import InputError
from shrink.read.files import limits

Config = dict[str, Any]

_CLASSES = {
    **{f"Convolution{n}D": f"Conv{n}D" for n in (1, 2, 3)},
    **{f"AtrousConvolution{n}D": f"Conv{n}D" for n in (1, 2)},
    "Deconvolution2D": "Conv2DTranspose",
    "SeparableConvolution2D": "SeparableConv2D",
}
_MERGES = {
    "sum": "Add",
    "mul": "Multiply",
    "ave": "Average",
    "max": "Maximum",
    "concat": "Concatenate",
    "dot": "Dot",
    "cos": "Dot",
}
_ARGUMENTS = {
    "init": "kernel_initializer",
    "inner_init": "recurrent_initializer",
    "inner_activation": "recurrent_activation",
    "bias": "use_bias",
    "nb_filter": "filters",
    "border_mode": "padding",
    "filter_length": "kernel_size",
    "pool_length": "pool_size",
    "length": "size",
    "sigma": "stddev",
    "p": "rate",
    "dropout_W": "dropout",
    "dropout_U": "recurrent_dropout",
    "atrous_rate": "dilation_rate",
    "input_dtype": "dtype",
    "subsample": "strides",
    "subsample_length": "strides",
    "stride": "strides",
    **{
        f"{old}_{what}": f"{new}_{what}"
        for old, new in (("W", "kernel"), ("U", "recurrent"), ("b", "bias"))
        for what in ("regularizer", "constraint")
    },
}
_KERNEL_SIZES = (("nb_row", "nb_col"), ("kernel_dim1", "kernel_dim2", "kernel_dim3"))
_INITIALIZERS: Config = {
    "zero": "zeros",
    "one": "ones",
    "uniform": "random_uniform",
    "normal": "random_normal",
}
_NOT_LAYERS = ("Sequential", "Model", "Lambda")


def upgrade(config: Config) -> None:
    for entry in list(limits.objects_in(config)):
        inner = entry["config"]
        if entry["class_name"] == "Sequential" and inner and inner[0]["class_name"] == "Merge":
            entry.update(class_name="Model", config=_as_graph(inner))
    for entry in limits.objects_in(config):
        if entry["class_name"] not in _NOT_LAYERS and not entry.get("upgraded"):
            entry["class_name"], entry["config"] = _layer(entry["class_name"], entry["config"])


def _as_graph(chain: list[Config]) -> Config:
    """A Sequential that opens by merging other Sequentials is a graph."""
    layers: list[Config] = []
    inputs: list[list[Any]] = []

    def add(entries: list[Config]) -> str:
        first = entries[0]["config"]
        if entries[0]["class_name"] == "Merge":
            sources = [add(branch["config"]) for branch in first.pop("layers")]
        else:
            sources = [f"{first['name']}_input"]
            config = {"name": sources[0], "batch_input_shape": first["batch_input_shape"]}
            config["dtype"] = first.get("input_dtype", "float32")
            layers.append({"class_name": "InputLayer", "name": sources[0], "config": config})
            inputs.append([sources[0], 0, 0])
        for entry in entries:
            nodes = [[[source, 0, 0] for source in sources]]
            sources = [entry["config"]["name"]]
            layers.append({**entry, "name": sources[0], "inbound_nodes": nodes})
        return sources[0]

    output = add(chain)
    return {"layers": layers, "input_layers": inputs, "output_layers": [[output, 0, 0]]}


def _layer(kind: str, old: Config) -> tuple[str, Config]:
    if kind == "Merge":
        return _merge(old)
    new = {_ARGUMENTS.get(key, key): _value(key, value) for key, value in old.items()}
    for key in ("consume_less", "output_shape", "input_length"):
        new.pop(key, None)
    if "forget_bias_init" in new:
        new["unit_forget_bias"] = new.pop("forget_bias_init") == "ones"
    if "dim_ordering" in new:
        new["data_format"] = (
            "channels_first" if new.pop("dim_ordering") == "th" else "channels_last"
        )
    for keys in _KERNEL_SIZES:
        if keys[0] in new:
            new["kernel_size"] = [new.pop(key) for key in keys]
    if kind == "Embedding":
        # Its `dropout` dropped whole rows of the table, and Keras 2 ignored it too.
        new = {key.replace("kernel", "embeddings"): v for key, v in new.items() if key != "dropout"}
    else:
        new.pop("input_dim", None)
        if "output_dim" in new:
            new["units"] = new.pop("output_dim")
    if kind == "PReLU":
        new["alpha_initializer"] = new.pop("kernel_initializer", "zeros")
    if kind == "BatchNormalization" and new.pop("mode", 0) != 0:
        raise InputError(
            f"The layer {old.get('name')!r} is a Keras 1 BatchNormalization in mode 1 or 2, which "
            "no later Keras has. Write it as a custom layer."
        )
    if kind.startswith("ZeroPadding2D") and len(new["padding"]) == 4:
        new["padding"] = [new["padding"][:2], new["padding"][2:]]
    if kind == "TimeDistributedDense":
        outer: Config = {key: new.pop(key) for key in ("name", "batch_input_shape") if key in new}
        dense = {"class_name": "Dense", "config": new, "upgraded": True}
        return "TimeDistributed", {**outer, "layer": dense}
    return _CLASSES.get(kind, kind), new


def _value(key: str, value: Any) -> Any:
    if key.endswith("init") and isinstance(value, str):
        return _INITIALIZERS.get(value, value)
    if key.endswith("regularizer") and isinstance(value, dict):
        factors = {name: value.get(name, 0.0) for name in ("l1", "l2")}
        return {"class_name": "L1L2", "config": factors, "upgraded": True}
    if key.endswith("constraint") and isinstance(value, dict):
        config = {"max_value" if k == "m" else k: v for k, v in value.items() if k != "name"}
        return {"class_name": value["name"], "config": config, "upgraded": True}
    return value


def _merge(old: Config) -> tuple[str, Config]:
    if old.get("mode_type", "raw") != "raw":
        raise InputError(
            f"The layer {old.get('name')!r} is a Keras 1 Merge with a function of its own. "
            "Rebuild the model in a .py file, and pass this file with --weights."
        )
    new = {"name": old["name"]}
    if old["mode"] == "concat":
        new["axis"] = old["concat_axis"]
    if old["mode"] in ("dot", "cos"):
        new |= {"axes": old["dot_axes"], "normalize": old["mode"] == "cos"}
    return _MERGES[old["mode"]], new
