"""Makes a layer again from its config, with other settings or another dtype policy."""

import warnings
from typing import Any

import keras

from shrink.internals import deferred, keras_api, keras_copies
from shrink.runtime.analysis import stock

_FUNCTIONS = ("activation", "_initializer", "_regularizer", "_constraint")


def is_stock(layer: keras.Layer) -> bool:
    """Whether `layer` runs no code of the user's."""
    return all(
        type(inner).__module__.startswith(("keras.", "shrink.runtime."))
        and not isinstance(inner, keras.layers.Lambda)
        for inner in keras_api.all_layers(layer)
    )


def remake(layer: keras.Layer, **changes: Any) -> keras.Layer:
    """An unbuilt stock layer like `layer`, which keeps the user's activation and the like."""
    config = layer.get_config()
    for key in config:
        if key.endswith(_FUNCTIONS):
            config[key] = getattr(layer, key, config[key])
    return type(layer)(**{**config, **changes})


def users_functions(layer: keras.Layer) -> dict[str, Any]:
    """The layer's activation, initializers and the like, where they are not Keras's own."""
    found = {key: value for key, value in vars(layer).items() if key.endswith(_FUNCTIONS)}
    return {
        key: value for key, value in found.items() if callable(value) and not stock.is_stock(value)
    }


def with_policy(layer: keras.Layer, policy: str) -> keras.Layer | None:
    """A clone of `layer` over the same memory with another dtype policy. None if it has none.

    The clone is made from its config, as loading would make it, so the policy survives saving.
    """
    try:
        with (
            deferred.deferred_weights(),
            keras_copies.building_at_once(),
            warnings.catch_warnings(action="ignore"),  # the original gave them
        ):
            if type(layer).__module__.startswith("keras.") and not keras_api.all_layers(layer)[1:]:
                clone = remake(layer, dtype=policy)
            else:
                known = {type(inner).__name__: type(inner) for inner in keras_api.all_layers(layer)}
                with keras.saving.custom_object_scope(known):
                    clone = type(layer).from_config(_set_policy(layer.get_config(), policy))
            if not clone.built and (shapes := layer.get_build_config()):
                clone.build_from_config(shapes)
    except Exception:  # the user's get_config and constructor may raise anything
        return None
    if clone.dtype_policy.name != policy or _outline(clone) != _outline(layer):
        return None
    for ours, theirs in zip(keras_api.all_layers(clone), keras_api.all_layers(layer), strict=True):
        keras_api.set_own_trainable(ours, theirs.trainable)
    stock.decline_cudnn(clone, stock.without_cudnn(layer))
    for ours, theirs in zip(clone.variables, layer.variables, strict=True):
        keras_api.share_storage(ours, theirs)
        ours.trainable = theirs.trainable
        ours.regularizer, ours.constraint = theirs.regularizer, theirs.constraint
    return clone


def _set_policy(config: dict[str, Any], policy: str) -> dict[str, Any]:
    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return [visit(item) for item in value]
        if not isinstance(value, dict):
            return value
        is_layer = "dtype" in value and "trainable" in value
        return {k: policy if is_layer and k == "dtype" else visit(v) for k, v in value.items()}

    return {**visit(config), "dtype": policy}


def _outline(layer: keras.Layer) -> list[Any]:
    """What a faithful copy has in common with `layer`. A config may leave settings out."""
    outline: list[Any] = [(tuple(v.shape), v.dtype) for v in layer.variables]
    for inner in keras_api.all_layers(layer):
        settings = {} if is_stock(inner) else vars(inner)
        plain = {
            key: value
            for key, value in settings.items()
            if isinstance(value, int | float | str)
            and key[0] != "_"
            and key not in ("name", "built")
        }
        outline.append((type(inner), plain))
    return outline
