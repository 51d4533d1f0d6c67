"""No installable library writes these files any more, so the tests write them directly."""

import json

import h5py
import numpy as np
import pytest
import scipy.signal
import tensorflow as tf
import tf_keras

from shrink.read.model import open_model

pytestmark = pytest.mark.usefixtures("unverified")
RNG = np.random.default_rng(0)


def random(*shape):
    return RNG.normal(size=shape).astype("float32")


def layer(kind, name, **config):
    return {"class_name": kind, "config": {"name": name, **config}}


def write(path, config, weights, version="1.2.2", ending=":0", training=None):
    with h5py.File(path, "w") as file:
        file.attrs.update(keras_version=version, model_config=json.dumps(config))
        if training:
            file.attrs["training_config"] = json.dumps(training)
        group = file.create_group("model_weights")
        group.attrs["layer_names"] = [name.encode() for name in weights]
        for name, arrays in weights.items():
            names = [f"{name}_{index}{ending}" for index in range(len(arrays))]
            group.create_group(name).attrs["weight_names"] = [one.encode() for one in names]
            for one, array in zip(names, arrays, strict=True):
                group[name][one] = array
    return open_model(path).model


def sequential(*layers):
    return {"class_name": "Sequential", "config": list(layers)}


def test_an_lstm_with_arrays_for_each_gate_follows_the_old_equations(tmp_path):
    gates = {gate: [random(3, 2), random(2, 2), random(2)] for gate in "icfo"}
    config = layer(
        *("LSTM", "lstm"),
        **{"batch_input_shape": [None, 4, 3], "output_dim": 2, "consume_less": "cpu"},
        **{"inner_activation": "hard_sigmoid", "forget_bias_init": "one", "dropout_W": 0.2},
        W_regularizer={"name": "WeightRegularizer", "l1": 0.0, "l2": 0.01},
    )
    arrays = [array for gate in gates.values() for array in gate]
    model, x = write(tmp_path / "m.h5", sequential(config), {"lstm": arrays}), random(1, 4, 3)
    h = c = np.zeros((1, 2))
    for step in x[0]:
        z = {gate: step @ w + h @ u + b for gate, (w, u, b) in gates.items()}
        i, f, o = (np.clip(0.2 * z[gate] + 0.5, 0, 1) for gate in "ifo")
        c = f * c + i * np.tanh(z["c"])
        h = o * np.tanh(c)
    np.testing.assert_allclose(model(x), h, atol=1e-5)
    assert len(model.losses) == 1


@pytest.mark.parametrize(
    ("ending", "filtering"), [("", scipy.signal.convolve), (":0", scipy.signal.correlate)]
)
def test_theano_kernels_are_flipped_and_tensorflow_kernels_are_not(tmp_path, ending, filtering):
    kernel, x = random(1, 1, 3, 2), random(1, 1, 5, 5)
    config = layer(
        *("Convolution2D", "conv"),
        **{"batch_input_shape": [None, 1, 5, 5], "nb_filter": 1, "nb_row": 3, "nb_col": 2},
        **{"dim_ordering": "th", "border_mode": "valid", "subsample": [1, 1], "bias": False},
    )
    model = write(tmp_path / "m.h5", sequential(config), {"conv": [kernel]}, ending=ending)
    found = tf.function(model, jit_compile=True)(x)  # Keras 3.13 has no other way on a CPU
    np.testing.assert_allclose(found[0, 0], filtering(x[0, 0], kernel[0, 0], "valid"), atol=1e-5)


def test_sequentials_joined_by_a_merge_become_one_graph(tmp_path):
    table, kernel = random(5, 2), random(1, 1, 3, 2)
    words = layer("Embedding", "e", input_dim=5, output_dim=2, init="uniform", dropout=0.0)
    words["config"] |= {"batch_input_shape": [None, 4], "input_dtype": "int32"}
    signal = layer("Convolution1D", "c", nb_filter=2, filter_length=1, bias=False)
    signal["config"] |= {"batch_input_shape": [None, 4, 3], "subsample_length": 1}
    merge = layer("Merge", "m", mode="mul", layers=[sequential(words), sequential(signal)])
    pool = layer("MaxPooling1D", "p", pool_length=4, stride=4, border_mode="valid")
    config = sequential(merge, layer("Dropout", "d", p=0.5), pool)
    model = write(tmp_path / "m.h5", config, {"e": [table], "c": [kernel]})
    ids, x = np.array([[4, 0, 1, 2]]), random(1, 4, 3)
    expected = (table[ids] * (x @ kernel[0, 0])).max(1, keepdims=True)
    np.testing.assert_allclose(model([ids, x]), expected, atol=1e-5)


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_cudnn_layers_open_as_tf_keras_would_load_their_weights(tmp_path, kind, gates):
    config = layer(f"CuDNN{kind}", "r", units=2, batch_input_shape=[None, 4, 3])
    arrays = [random(3, 2 * gates), random(2, 2 * gates), random(4 * gates)]
    model = write(tmp_path / "m.h5", sequential(config), {"r": arrays}, version="2.2.4")
    old = tf_keras.Sequential([getattr(tf_keras.layers, kind)(2, input_shape=(4, 3))])
    old.load_weights(tmp_path / "m.h5")
    x = random(2, 4, 3)
    np.testing.assert_allclose(model(x), old(x), atol=1e-5)


def test_a_tensorflow_op_layer_takes_its_constants_and_attributes(tmp_path):
    def op(name, sources, constants, **attributes):
        entry = layer("TensorFlowOpLayer", f"tf/{name}", constants=constants)
        entry["config"]["node_def"] = {"name": name, "op": name, "attr": attributes}
        nodes = [[[source, 0, 0, {}] for source in sources]]
        return {**entry, "name": f"tf/{name}", "inbound_nodes": nodes}

    layers = [
        {**layer("InputLayer", "x", batch_input_shape=[None, 3, 2]), "name": "x"},
        op("Sub", ["x"], {"0": [1.0, 2.0]}, T={"type": "DT_FLOAT"}),
        op("ConcatV2", ["x", "tf/Sub"], {"2": -1}, N={"i": "2"}),
        op("Cumsum", ["tf/ConcatV2"], {"1": 1}, reverse={"b": True}),
        op("Max", ["tf/Cumsum"], {"1": [2]}, keep_dims={"b": True}),
    ]
    graph = {"layers": layers, "input_layers": [["x", 0, 0]], "output_layers": [["tf/Max", 0, 0]]}
    model = write(tmp_path / "m.h5", {"class_name": "Model", "config": graph}, {}, "2.3.0-tf")
    x = random(2, 3, 2)
    sums = np.concatenate([x, [1, 2] - x], -1)[:, ::-1].cumsum(1)[:, ::-1]
    np.testing.assert_allclose(model(x), sums.max(2, keepdims=True), atol=1e-5)


def test_standalone_keras_clipped_the_global_norm_and_decayed_by_the_step(tmp_path):
    optimizer = {"class_name": "SGD", "config": {"lr": 0.5, "decay": 0.25, "clipnorm": 2.0}}
    config = sequential(layer("Activation", "a", activation="relu", batch_input_shape=[None, 2]))
    training = {"optimizer_config": optimizer, "loss": "mse"}
    optimizer = write(tmp_path / "m.h5", config, {}, "2.0.8", training=training).optimizer
    optimizer.iterations.assign(4)
    assert (optimizer.global_clipnorm, float(optimizer.learning_rate)) == (2.0, 0.25)
