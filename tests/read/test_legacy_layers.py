import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers
from tf_keras.src.applications.convnext import LayerScale

from shrink.errors import InputError
from shrink.read.legacy import layers as legacy_layers
from shrink.read.model import open_model
from tests.cudnn import emulated_cudnn


def side_by_side(shape, branches):
    inputs = tf_keras.Input(shape)
    return tf_keras.Model(inputs, [branch(inputs) for branch in branches])


def is_stock(model):
    return "shrink" not in model.to_json()


def test_image_layers_answer_as_they_did(converted):
    branches = [
        layers.Conv2D(4, 3, groups=2, activation="hard_sigmoid", kernel_constraint="max_norm"),
        layers.Conv2D(2, 3, 2, "same", activation="swish", kernel_regularizer="l2"),
        layers.DepthwiseConv2D(3, depth_multiplier=2, activation=layers.LeakyReLU(0.1)),
        layers.SeparableConv2D(2, 3, activation=tf.nn.softmax),
        layers.Conv2DTranspose(2, 3, 2, "same"),
        layers.Conv2DTranspose(2, 3, 2, "same", output_padding=0),
        layers.Conv2DTranspose(2, 3, 2, output_padding=1),
        layers.LocallyConnected2D(2, (3, 2), (1, 2), activation="relu"),
        layers.BatchNormalization(),
        layers.LayerNormalization(axis=[1, 2]),
        layers.GroupNormalization(2),
        layers.Normalization(),
        layers.Softmax(axis=[1, 2]),
        layers.PReLU(shared_axes=[1, 2]),
        layers.ThresholdedReLU(0.4),
        layers.ReLU(6.0, 0.1, 0.2),
        layers.Activation(tf.nn.leaky_relu),
        layers.AveragePooling2D(3, 2, "same"),
        layers.UpSampling2D(2, interpolation="bilinear"),
        layers.ZeroPadding2D(((1, 0), (0, 2))),
        layers.Cropping2D(1),
        layers.Resizing(4, 9),
        layers.Rescaling(0.5, 1),
        layers.RandomFlip(),
        layers.RandomZoom(0.1),
        layers.SpatialDropout2D(0.5),
        layers.AlphaDropout(0.5),
    ]
    assert is_stock(converted(side_by_side((6, 6, 4), branches)).model)


@pytest.mark.parametrize("suffix", [".h5", ".keras", ""])
def test_sequence_layers_answer_as_they_did_in_every_format(converted, suffix):
    attention = layers.MultiHeadAttention(2, 3)
    inner = tf_keras.Sequential([layers.BatchNormalization(), layers.Dense(2)])
    branches = [
        layers.LSTM(3, recurrent_activation="hard_sigmoid"),
        layers.GRU(3, reset_after=False, go_backwards=True),
        layers.Bidirectional(layers.SimpleRNN(2)),
        layers.RNN([layers.GRUCell(2), layers.GRUCell(2)]),
        layers.TimeDistributed(inner),
        layers.Conv1D(2, 2, padding="causal", dilation_rate=2),
        layers.DepthwiseConv1D(2),
        layers.LocallyConnected1D(2, 2),
        layers.Normalization(),
        lambda x: attention(x, x * 2, use_causal_mask=True),
    ]
    assert is_stock(converted(side_by_side((4, 3), branches), suffix).model)


def test_the_old_hard_sigmoid_survives_saving_with_stock_keras(converted, tmp_path):
    old = tf_keras.Sequential([layers.ConvLSTM2D(2, 2, input_shape=(2, 3, 3, 1))])
    converted(old).model.save(tmp_path / "new.keras")
    x = np.random.default_rng(0).normal(size=(2, 2, 3, 3, 1)).astype("float32")
    np.testing.assert_allclose(
        keras.saving.load_model(tmp_path / "new.keras")(x), old(x), atol=1e-5
    )


@pytest.mark.parametrize(
    "gate",
    [
        lambda: layers.Dense(3, "hard_sigmoid", activity_regularizer="l2"),
        lambda: layers.Activation("hard_sigmoid"),
        lambda: layers.Conv1D(3, 2, activation="hard_sigmoid"),
        lambda: layers.LocallyConnected1D(3, 2, activation="hard_sigmoid"),
        lambda: layers.TimeDistributed(layers.Dense(3, "hard_sigmoid")),
        lambda: layers.SimpleRNN(3, "hard_sigmoid"),
    ],
)
def test_the_old_hard_sigmoid_leaves_a_plain_call_at_inference(converted, tmp_path, gate):
    stack = [gate(), layers.ReLU(name="re_lu"), layers.BatchNormalization(), layers.Dropout(0.5)]
    old = tf_keras.Sequential([tf_keras.Input((4, 3)), *stack])
    model = converted(old).model
    model.save(tmp_path / "new.keras")
    x = np.random.default_rng(0).normal(size=(1, 4, 3)).astype("float32")
    for new in (model, keras.saving.load_model(tmp_path / "new.keras")):
        np.testing.assert_allclose(new(x), old(x), atol=1e-5)
        np.testing.assert_allclose(new.losses, old.losses, rtol=1e-5)


def test_a_conversion_that_answers_differently_names_the_first_layer_that_differs(
    converted, monkeypatch
):
    monkeypatch.setattr(legacy_layers, "_activation", lambda name, *_: name)
    inner = [layers.Dense(3), layers.Dense(3, "hard_sigmoid", name="gate"), layers.Dense(3)]
    old = tf_keras.Sequential([tf_keras.Input(3), tf_keras.Sequential(inner, name="block")])
    with pytest.raises(InputError, match="first layer that differs is 'block/gate'"):
        converted(old)


def test_channels_first_is_verified_on_a_cpu(tmp_path, keras2_here):
    first = {"data_format": "channels_first"}
    stack = [layers.Conv2DTranspose(2, 2, **first), layers.BatchNormalization(axis=1)]
    stack += [layers.Conv2D(2, 2, **first), layers.DepthwiseConv2D(2, **first)]
    stack += [layers.MaxPooling2D(**first), layers.Flatten(**first), layers.Dense(2)]
    tf_keras.Sequential([tf_keras.Input((3, 4, 5)), *stack]).save(tmp_path / "m.h5")
    assert "outputs match tf-keras" in open_model(tmp_path / "m.h5").notes[-1]


def test_initial_states_and_time_major_layers_are_carried(converted):
    inputs = tf_keras.Input((4, 3))
    sequence, *state = layers.LSTM(2, return_sequences=True, return_state=True)(inputs)
    decoded = layers.LSTM(2, return_sequences=True)(sequence, initial_state=state)
    swapped = layers.GRU(2, time_major=True, return_sequences=True)(
        tf.transpose(decoded, [1, 0, 2])
    )
    converted(tf_keras.Model(inputs, [decoded, swapped]))


def test_a_stateful_layer_opens_with_its_state_at_zero(converted):
    lstm = layers.LSTM(2, stateful=True, batch_input_shape=(2, 3, 1))
    converted(tf_keras.Sequential([lstm]))


@pytest.mark.parametrize("suffix", [".h5", ".keras", ""])
def test_nested_shared_and_frozen_layers_stay_so(converted, suffix):
    shared, frozen = layers.Dense(3), layers.Dense(3, trainable=False, name="frozen")
    block = side_by_side((3,), [lambda x: layers.Dense(3)(layers.BatchNormalization()(frozen(x)))])
    chain = tf_keras.Sequential([layers.Dense(3), layers.BatchNormalization()])
    inputs = {"b": tf_keras.Input(3, name="one"), "a": tf_keras.Input(3, name="two")}
    left, right = block(chain(inputs["a"])), block(shared(shared(inputs["b"])), training=False)
    old = tf_keras.Model(inputs, {"sum": layers.Add()([left, right]), "left": chain(left)})
    model = converted(old, suffix).model
    assert len(model.weights) == len(old.weights)
    assert len(model.trainable_weights) == len(old.trainable_weights)


def test_common_tensorflow_operations_become_stock_keras(converted):
    branches = [
        lambda x: (1 - x / 255.0) * [1.0, 2.0, 3.0, 4.0] + x,
        lambda x: tf.nn.softmax(tf.reduce_mean(x, axis=[1, 2])),
        lambda x: tf.concat([x[:, ::2, 0, :1], tf.square(x[..., 1:, 2, None, 0])], axis=1),
        lambda x: tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1] * 4, 4]),
        lambda x: tf.squeeze(tf.expand_dims(tf.transpose(x, [0, 3, 1, 2]), 1), 1),
        lambda x: tf.clip_by_value(tf.nn.leaky_relu(tf.nn.gelu(x, approximate=True)), -0.1, 1),
        lambda x: tf.stack([tf.maximum(x, 0.1), tf.abs(-x) ** 2], axis=-1),
    ]
    assert is_stock(converted(side_by_side((4, 4, 4), branches)).model)


@pytest.mark.parametrize("suffix", [".h5", ".keras", ""])
def test_other_operations_get_a_stand_in_that_can_be_saved(converted, tmp_path, suffix):
    branches = [
        lambda x: tf.image.resize(x, tf.shape(x)[1:3] * 2, "nearest"),
        lambda x: layers.Dense(2)(tf.split(tf.pad(x, [[0, 0], [1, 1], [0, 0], [0, 0]]), 2, -1)[1]),
        lambda x: tf.reshape(x, [tf.shape(x)[0], -1, 4]),
        lambda x: tf.nn.depth_to_space(x, 2)[:, : tf.shape(x)[1] - 1],
        lambda x: tf.linalg.matmul(x, x, transpose_a=True),
        lambda x: tf.cast(tf.unstack(tf.shape(x))[1], "float32") * x,
    ]
    opened = converted(side_by_side((None, None, 4), branches), suffix)
    assert any("needs shrink to load" in note for note in opened.notes)
    opened.model.save(tmp_path / "new.keras")
    x = np.random.default_rng(0).normal(size=(2, 3, 5, 4)).astype("float32")
    for found, expected in zip(
        open_model(tmp_path / "new.keras").model(x), opened.model(x), strict=True
    ):
        np.testing.assert_array_equal(found, expected)


def test_a_mask_ends_at_an_operation_as_it_did(converted):
    embed = layers.Embedding(5, 2, mask_zero=True, input_length=4)
    old = side_by_side((4,), [lambda x: layers.GlobalAveragePooling1D()(tf.tanh(embed(x)))])
    converted(old, x=np.array([[1.0, 2, 0, 0]]))


def test_a_variational_autoencoder_keeps_its_noise_and_its_added_loss(tmp_path, keras2_here):
    inputs = tf_keras.Input(3)
    mean = layers.Dense(2)(inputs)
    old = tf_keras.Model(inputs, layers.Dense(3)(mean + tf.random.normal(tf.shape(mean))))
    old.add_loss(tf.reduce_mean(tf.square(mean)))
    old.add_metric(tf.reduce_mean(mean), name="centre")
    old.save(tmp_path / "m.h5")
    opened, x = open_model(tmp_path / "m.h5"), np.ones((2, 3), "float32")
    assert "outputs are random" in opened.notes[-1]
    assert not np.allclose(opened.model(x), opened.model(x))
    old(x)
    np.testing.assert_allclose(opened.model.losses, old.losses, rtol=1e-5)


def test_an_argument_that_keras_3_lacks_is_refused_if_it_matters(converted):
    layer = layers.BatchNormalization(virtual_batch_size=2, input_shape=(3,), name="ghost")
    with pytest.raises(InputError, match="'ghost' has virtual_batch_size=2"):
        converted(tf_keras.Sequential([layer]))


def test_a_tf_keras_model_is_accepted_with_its_own_functions(keras2_here):
    def twice(x):
        return 2 * x

    def huge(y, guess):
        return 100 * tf.abs(y - guess)

    offset = tf.constant(3.0).numpy().item()
    stack = [layers.Dense(2, twice, input_shape=(3,)), layers.Lambda(lambda x: x + offset)]
    old, x = tf_keras.Sequential(stack), np.ones((2, 3), "float32")
    old.compile("sgd", huge)
    model = open_model(old).model
    assert isinstance(model, keras.Model)
    assert model.loss is huge
    np.testing.assert_allclose(model(x), old(x), rtol=1e-6)


def test_an_adapted_vocabulary_comes_from_an_archive_and_is_missed_in_a_saved_model(converted):
    lookup = layers.IntegerLookup()
    lookup.adapt([5, 5, 1])
    inner = tf_keras.Sequential([tf_keras.Input(3, dtype="int64"), lookup])
    old = tf_keras.Sequential([tf_keras.Input(3, dtype="int64"), inner, layers.Embedding(3, 2)])
    converted(old, ".keras", x=np.array([[1, 5, 7]]))
    with pytest.raises(InputError, match="does not hold the vocabulary"):
        converted(old, "")


@pytest.mark.parametrize("suffix", [".h5", ".keras", ""])
def test_a_custom_layer_with_layers_inside_gets_all_its_weights(converted, suffix):
    def block(library):
        class Block(library.layers.Layer):
            def __init__(self, **kwargs):
                super().__init__(**kwargs)
                self.norm = library.layers.BatchNormalization()
                self.steps = [library.layers.Dense(3) for _ in range(2)]

            def build(self, shape):
                self.gain = self.add_weight(name="scale", shape=(3,))

            def call(self, x):
                return self.steps[1](self.steps[0](self.norm(x) * self.gain))

            def get_config(self):
                return super().get_config()

        return Block

    old = tf_keras.Sequential([tf_keras.Input(3), block(tf_keras)()])
    converted(old, suffix, custom_objects={"Block": block(keras)})


def test_the_unexported_layers_of_keras_applications_are_known(converted):

    converted(tf_keras.Sequential([tf_keras.Input(3), LayerScale(0.5, 3)]))


def test_a_padded_sequence_is_verified_where_keras_would_use_cudnn(tmp_path, keras2_here):
    stack = [layers.Embedding(5000, 8, mask_zero=True), layers.LSTM(8, return_sequences=True)]
    tf_keras.Sequential([tf_keras.Input(12, dtype="int32"), *stack]).save(tmp_path / "m.h5")
    with emulated_cudnn():
        assert "outputs match tf-keras" in open_model(tmp_path / "m.h5").notes[-1]
