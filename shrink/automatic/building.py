"""Builds a model that has no weights yet, as its first step would."""

from typing import Any

import keras
import tensorflow as tf

from shrink.internals import deferred, keras_api
from shrink.runtime.model import has_own_step
from shrink.runtime.plan import StepKind


@deferred.outside_traces()
def build(model: keras.Model, kind: StepKind, batch: Any) -> None:
    """Make the weights that Keras would make in the first step, with the same seeds."""
    layers = keras_api.all_layers(model)
    if kind != "predict" and has_own_step(model):
        if not all(layer.built for layer in layers[1:]):
            specs = keras.tree.map_structure(_spec, batch)
            step = getattr(model, f"{kind}_step")
            tf.function(lambda data: step(data), autograph=False).get_concrete_function(specs)
    elif not keras_api.functional(model) and not all(layer.built for layer in layers):
        x = keras.tree.map_structure(_spec, keras.utils.unpack_x_y_sample_weight(batch)[0])
        mode = {"training": kind == "train"} if keras_api.takes_training(model) else {}
        tf.function(lambda x: model(x, **mode), autograph=False).get_concrete_function(x)


def _spec(leaf: Any) -> Any:
    return None if leaf is None else tf.type_spec_from_value(leaf)
