"""Each file is run on inputs that the export never saw, and compared with Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from shrink.inference.api import export_onnx

pytestmark = pytest.mark.usefixtures("in_process")


def random(*shape):
    return np.random.default_rng(1).normal(size=shape).astype("float32")


def test_a_convolutional_model_folds_its_normalisation_and_stays_channels_first(stack, file):
    model = stack(
        (17, 16, 3),
        layers.Normalization(mean=[1, 2, 3], variance=[1, 2, 3]),
        layers.Conv2D(8, 3, padding="same", strides=2),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Conv2D(8, 3, groups=2),
        layers.Conv2D(8, 3, dilation_rate=2, padding="same"),
        layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2),
        layers.Conv2DTranspose(8, 3, strides=2, padding="same"),
        layers.BatchNormalization(),
        layers.SeparableConv2D(8, 3),
        layers.BatchNormalization(),
        layers.Dropout(0.5),
        layers.Flatten(),
        layers.Dense(40),
        layers.BatchNormalization(),
    )
    export_onnx(model, file.path, measure=False)
    file.assert_matches(model, random(5, 17, 16, 3))
    assert [value.name for value in file.graph.input] == ["x"]
    assert file.operators.count("Transpose") == 2
    assert file.operators.count("Mul") == 1  # the Normalization's, which padding keeps apart
    assert not {"BatchNormalization", "Cast", "Dropout", "Shape"} & set(file.operators)


def test_a_channels_first_model_is_compared_on_a_cpu(stack, file):
    first = {"data_format": "channels_first"}
    model = stack((2, 8, 8), layers.Conv2D(4, 3, **first), layers.MaxPooling2D(**first))
    export_onnx(model, file.path, measure=False)
    file.assert_matches(tf.function(model, jit_compile=True), random(2, 2, 8, 8))


def test_free_axes_stay_free_and_are_named(stack, file):
    model = stack(
        (None, None, 3),
        layers.Conv2D(4, 3, padding="same", strides=2),
        layers.PReLU("random_normal", shared_axes=[1, 2]),
        layers.UpSampling2D(interpolation="bilinear"),
        layers.AveragePooling2D(2, padding="same"),
        layers.UpSampling2D(3),
        layers.LayerNormalization(),
        layers.Dense(2, activation="gelu", name="y"),
    )
    export_onnx(model, file.path, input_shape=(16, 16, 3), measure=False)
    file.assert_matches(model, random(2, 13, 22, 3))
    dims = file.graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_param or dim.dim_value for dim in dims] == ["batch", "x_axis1", "x_axis2", 3]
    assert file.graph.output[0].name == "y"
    assert file.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"


def test_every_padding_of_a_transposed_convolution_lines_up(file):
    image = keras.Input((None, 6, 3))
    settings = [(3, 2, "same", None), (2, 3, "same", None), (2, 3, "valid", None)]
    settings += [(3, 2, "valid", 1), (3, 2, "same", 0), (4, 2, "same", 1), (5, 3, "same", 1)]
    outputs = [
        layers.Conv2DTranspose(2, size, strides=stride, padding=padding, output_padding=extra)(
            image
        )
        for size, stride, padding, extra in settings
    ]
    model = keras.Model(image, outputs)
    export_onnx(model, file.path, input_shape=(4, 6, 3), measure=False)
    file.assert_matches(model, random(2, 5, 6, 3))


def test_signals_and_volumes_convert(stack, file):
    model = stack(
        (31, 3),
        layers.Conv1D(8, 3, padding="causal", dilation_rate=2),
        layers.Conv1D(8, 4, padding="same", strides=2),
        layers.UpSampling1D(),
        layers.Reshape((4, 4, 4, 4)),
        layers.Conv3D(4, 3, padding="same"),
        layers.MaxPooling3D(),
        layers.Conv3DTranspose(4, 2, strides=2),
        layers.GroupNormalization(2),
    )
    export_onnx(model, file.path, measure=False)
    file.assert_matches(model, random(2, 31, 3))


def test_recurrent_layers_become_operators_and_honour_any_mask(file):
    tokens = keras.Input((None,), dtype="int32")
    h = layers.Embedding(9, 6, mask_zero=True)(tokens)
    start = layers.Dense(5)(layers.GlobalAveragePooling1D()(keras.ops.one_hot(tokens, 9)))
    old_gate = lambda x: keras.ops.clip(0.2 * x + 0.5, 0, 1)  # noqa: E731
    outputs = [
        layers.Bidirectional(layers.LSTM(4, return_sequences=True))(h),
        *layers.GRU(5, return_sequences=True, return_state=True)(h, initial_state=start),
        layers.GRU(3, reset_after=False, go_backwards=True, recurrent_activation=old_gate)(h),
        layers.SimpleRNN(3, activation="relu", use_bias=False)(h),
    ]
    model = keras.Model(tokens, outputs)
    export_onnx(model, file.path, input_shape=(6,), measure=False)
    rows = [[1, 2, 3, 4, 5], [1, 2, 0, 0, 0], [0, 0, 3, 4, 5], [0, 7, 0, 8, 0], [0, 0, 0, 0, 0]]
    file.assert_matches(model, np.array(rows, "int32"))
    counts = [file.operators.count(kind) for kind in ("LSTM", "GRU", "RNN", "Loop")]
    assert counts == [2, 2, 1, 0]


def test_a_visible_gpu_does_not_bring_cudnn_into_the_graph(stack, file, monkeypatch):
    model = stack((5, 3), layers.Bidirectional(layers.LSTM(4)))
    expected = np.asarray(model(x := random(2, 5, 3)))
    listed = tf.config.list_logical_devices
    card = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    monkeypatch.setattr(
        tf.config,
        "list_logical_devices",
        lambda kind=None: [card] if kind == "GPU" else listed(kind),
    )
    traced = tf.function(model).get_concrete_function(tf.TensorSpec((None, 5, 3)))
    assert "CudnnRNN" in str(traced.graph.as_graph_def())
    export_onnx(model, file.path, measure=False)
    np.testing.assert_allclose(file.run(x)[0], expected, atol=1e-5)
    assert model.layers[0].forward_layer.use_cudnn == "auto"


def test_a_cell_without_an_operator_becomes_a_loop(stack, file):
    model = stack((4, 3), layers.LSTM(20, activation="swish", return_sequences=True))
    export_onnx(model, file.path, measure=False)
    file.assert_matches(model, random(2, 4, 3))
    assert "Loop" in file.operators


def test_attention_with_dict_inputs_and_outputs_keeps_their_names(file):
    tokens, extra = (
        keras.Input((None,), dtype="int32", name="tokens"),
        keras.Input((5,), name="extra"),
    )
    h = layers.Embedding(50, 16, mask_zero=True)(tokens)
    h = layers.MultiHeadAttention(2, 8)(h, h, use_causal_mask=True)
    h = layers.Concatenate()([layers.GlobalAveragePooling1D()(h), extra])
    outputs = {"score": layers.Dense(1)(h), "kind": layers.Dense(3, activation="softmax")(h)}
    model = keras.Model({"tokens": tokens, "extra": extra}, outputs)
    export_onnx(model, file.path, measure=False)
    assert [value.name for value in file.graph.input] == ["extra", "tokens"]
    assert [value.name for value in file.graph.output] == ["kind", "score"]
    assert "Einsum" not in file.operators
    file.assert_matches(model, random(2, 5), np.array([[3, 4, 0], [5, 6, 7]], "int32"))


def test_a_lookup_table_is_stored_in_the_file(stack, file):
    model = stack(
        (2,), layers.StringLookup(vocabulary=["a", "b"]), layers.Embedding(3, 4), dtype="string"
    )
    words = np.array([["a", "b"], ["stranger", "a"]], object)
    export_onnx(model, file.path, data=words[:1], measure=False)
    np.testing.assert_allclose(file.run(words)[0], model(tf.constant(words)), atol=1e-6)


def test_a_model_that_samples_still_samples(stack, file):
    class Sample(keras.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator(1)

        def call(self, mean):
            return mean + keras.random.normal(keras.ops.shape(mean), seed=self.seeds)

    report = export_onnx(stack((50,), Sample()), file.path, measure=False)
    assert "random" in report.notes[0]
    assert file.run(np.zeros((200, 50), "float32"))[0].std() == pytest.approx(1, abs=0.05)
