import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from shrink.internals.keras_api import set_own_trainable
from shrink.ir import edit
from shrink.runtime.clones import remake
from tests.quality.support import noise, reloaded, workload


def tangled():
    inputs = {name: keras.Input((5,), dtype="int32", name=name) for name in ("left", "right")}
    table = layers.Embedding(9, 4, mask_zero=True, name="table")
    encoder = keras.Sequential([layers.Dense(4, name="inner"), layers.GRU(3)], name="encoder")
    left, right = (encoder(table(tensor)) for tensor in inputs.values())
    gap = layers.Dropout(0.5)(keras.ops.abs(left - right), training=False)
    return keras.Model(inputs, {"score": layers.Dense(1, name="head")(gap), "code": left})


def test_a_layer_is_replaced_inside_a_shared_nested_model_and_all_else_is_kept(tmp_path):
    model = tangled()
    x = {"left": np.array([[1, 2, 0, 0, 0]]), "right": np.array([[3, 4, 5, 6, 0]])}
    expected, config = model(x), model.get_config()
    old = model.get_layer("encoder").get_layer("inner")
    new = remake(old)
    rebuilt = edit.rebuild(model, {id(old): edit.Edit([layers.Identity(), new])})
    new.set_weights(old.get_weights())

    assert rebuilt.get_layer("encoder").get_layer("inner") is new
    assert rebuilt.get_layer("table") is model.get_layer("table")
    assert isinstance(rebuilt.get_layer("encoder"), keras.Sequential)
    assert rebuilt.output_names == model.output_names
    assert [w.shape for w in rebuilt.weights] == [w.shape for w in model.weights]
    for candidate in (rebuilt, reloaded(rebuilt, tmp_path), reloaded(model, tmp_path)):
        keras.tree.map_structure(np.testing.assert_array_equal, candidate(x), expected)
    assert model.get_config()["output_layers"] == config["output_layers"]


def test_a_partly_frozen_base_stays_partly_frozen():
    base = keras.Sequential([keras.Input((2,)), layers.Dense(2), layers.Dense(2), layers.ReLU()])
    base.trainable = False
    base.layers[1].trainable = True
    model = keras.Sequential([keras.Input((2,)), base])
    rebuilt = edit.rebuild(model, {id(base.layers[2]): edit.Edit([layers.ELU()])})
    assert not rebuilt.layers[0].trainable
    assert len(rebuilt.trainable_weights) == len(model.trainable_weights) == 2


def test_the_private_flag_leaves_inner_layers_alone():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
    set_own_trainable(model, False)
    assert not model.trainable and model.layers[0].trainable


class OwnStep(keras.Model):
    def train_step(self, data):
        return {}


class Subclassed(keras.Model):
    def call(self, x):
        return x


@pytest.mark.parametrize("kind", ["train_step", "subclassed", None])
def test_models_that_cannot_be_edited_say_why(kind):
    inputs = keras.Input((2,))
    layer = Subclassed() if kind == "subclassed" else layers.Dense(2)
    model = (OwnStep if kind == "train_step" else keras.Model)(inputs, layer(inputs))
    reason = edit.obstacle(workload(model))
    assert kind in reason if kind else reason is None


def test_releasing_a_rewrite_frees_its_own_weights_only():
    model = keras.Sequential([keras.Input((500,)), layers.Dense(500), layers.Dense(500)])
    rebuilt = edit.rebuild(model, {id(model.layers[1]): edit.Edit([layers.Dense(500)])})
    expected = model(noise(1, 500))
    held = tf.config.experimental.get_memory_info("CPU:0")["current"]
    edit.release(rebuilt, model)
    assert held - tf.config.experimental.get_memory_info("CPU:0")["current"] >= 500 * 500 * 4
    np.testing.assert_array_equal(model(noise(1, 500)), expected)
