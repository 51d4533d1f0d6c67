import keras
import numpy as np
import pytest
import scipy.ndimage
from keras import layers

from shrink.internals import deferred
from shrink.ir import edit
from shrink.pass_api.rewrites import Declined, Rewrite
from shrink.passes.early_pool import EarlyPool
from tests.quality.support import applied, error, noise, reloaded, workload


def smooth(*shape):
    sigma = [0, *[6] * (len(shape) - 2), 0]
    field = scipy.ndimage.gaussian_filter(noise(*shape), sigma)
    return field / field.std()


def alternative(depth, factor=2, moved=False):
    settings = {"depth": depth, "factor": factor, "moved": moved}
    return Rewrite("early-pool", "structural", (), "", settings)


def classifier(shape, padding="valid", **options):
    conv, pool = (getattr(layers, f"{kind}{len(shape) - 1}D") for kind in ("Conv", "MaxPooling"))
    return keras.Sequential([
        keras.Input(shape),
        conv(4, 3, padding=padding, activation="relu", **options),
        conv(6, 3, padding=padding, activation="relu", **options),
        pool(2, **options),
        layers.Flatten(),
        layers.Dropout(0.1),
        layers.Dense(5, name="scores"),
    ])  # fmt: skip


def unet(shape):
    inputs = keras.Input(shape)
    skip = layers.Conv2D(4, 3, padding="same")(layers.Conv2D(4, 3, padding="same")(inputs))
    low = layers.SeparableConv2D(8, 3, strides=2, padding="same")(skip)
    up = layers.Conv2DTranspose(4, 2, strides=2)(layers.BatchNormalization()(low))
    merged = layers.Conv2D(4, 3, padding="same")(layers.Concatenate()([skip, up]))
    return keras.Model(inputs, layers.Conv2D(1, 1, name="mask")(merged))


def residual(shape):
    inputs = keras.Input(shape)
    h = layers.Conv2D(4, 3, padding="same")(inputs)
    h = h + layers.Conv2D(4, 3, padding="same", dilation_rate=2)(h)
    gate = layers.Dense(4, "sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(h))
    h = layers.ZeroPadding2D(((0, 1), (0, 1)))(layers.Multiply()([h, gate]))
    h = layers.DepthwiseConv2D(3, strides=2)(h)
    base = keras.Model(inputs, h, name="base")
    return keras.Sequential([keras.Input(shape), base, layers.Flatten(), layers.Dense(3)])


MODELS = {
    "1D": lambda: classifier((101, 2)),
    "2D, odd": lambda: classifier((37, 41, 1)),
    "3D": lambda: classifier((17, 20, 19, 1), "same"),
    "U-Net": lambda: unet((38, 42, 1)),
    "nested residual": lambda: residual((37, 40, 2)),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_alternative_keeps_the_shapes_and_names_and_the_gentlest_keeps_the_function(name):
    keras.utils.set_random_seed(0)
    model = MODELS[name]()
    x = smooth(4, *model.input_shape[1:])
    expected, before = model(x).numpy(), workload(model)
    rewrites = EarlyPool().propose(before).rewrites
    assert 2 <= len(rewrites) <= 8
    errors = []
    for rewrite in rewrites:
        small = applied(EarlyPool(), before, rewrite).model
        assert isinstance(small, keras.Sequential) == isinstance(model, keras.Sequential)
        assert small.layers[-1].name == model.layers[-1].name
        assert small.output_shape == model.output_shape
        assert keras.models.model_from_json(small.to_json()).count_params() == small.count_params()
        errors.append(error(small(x), expected))
    assert errors[0] < 0.4, errors
    np.testing.assert_array_equal(model(x), expected)


def test_a_dense_kernel_is_summed_over_the_pooled_positions():
    model = keras.Sequential(
        [keras.Input((6, 8, 2)), layers.Conv2D(3, 1), layers.Flatten(), layers.Dense(4)]
    )
    x = noise(2, 3, 4, 2).repeat(2, axis=1).repeat(2, axis=2)
    small = applied(EarlyPool(), workload(model), alternative(depth=1)).model
    assert small.layers[-1].kernel.shape == (3 * 4 * 3, 4)
    assert error(small(x), model(x)) < 1e-5


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(("size", "strides"), [(3, 1), (5, 1), (3, 2), (15, 1)])
def test_an_adapted_convolution_gives_the_pooled_output_of_the_original(padding, size, strides):
    conv = layers.Conv1D(3, size, strides=strides, padding=padding)
    model = keras.Sequential([keras.Input((32, 2)), conv, layers.Flatten(), layers.Dense(1)])
    small = applied(EarlyPool(), workload(model), alternative(depth=0)).model
    x = noise(2, 16, 2)
    expected = layers.AveragePooling1D(2)(conv(x.repeat(2, axis=1))).numpy()
    actual = small.get_layer(conv.name)(x)[:, : expected.shape[1]]
    assert error(actual, expected) < 1e-5


def test_moving_a_pooling_earlier_leaves_the_later_layers_as_they_are():
    model = classifier((20, 20, 1))
    small = applied(EarlyPool(), workload(model), alternative(depth=1, moved=True)).model
    assert small.layers[-1] is model.layers[-1]


def test_a_custom_layer_still_gets_the_size_that_it_was_built_for():
    class Positions(keras.Layer):
        def build(self, shape):
            self.table = self.add_weight(shape=shape[1:])

        def call(self, x):
            return x + self.table

    model = keras.Sequential([keras.Input((15, 15, 1)), layers.Conv2D(4, 3), Positions()])
    small = applied(EarlyPool(), workload(model), alternative(depth=0)).model
    assert small(noise(1, 15, 15, 1)).shape == (1, 13, 13, 4)


def test_a_shared_branch_is_pooled_once_for_both_calls_and_survives_saving(tmp_path):
    branch, inputs = classifier((16, 16, 1)), [keras.Input((16, 16, 1)) for _ in range(2)]
    model = keras.Model(inputs, layers.Subtract()([branch(x) for x in inputs]))
    small = applied(EarlyPool(), workload(model), alternative(depth=1)).model
    assert len(small.weights) == len(model.weights)
    assert small.count_params() < model.count_params()
    x = [noise(2, 16, 16, 1, seed=seed) for seed in range(2)]
    np.testing.assert_array_equal(reloaded(small, tmp_path)(x), small(x))


def test_a_model_of_any_size_is_planned_for_the_size_that_it_trains_on():
    before = workload(unet((None, None, 1)), input_shapes=((22, 26, 1),))
    small = applied(EarlyPool(), before, -1).model
    assert small.input_shape == (None, None, None, 1)
    assert small(noise(1, 22, 26, 1)).shape == (1, 22, 26, 1)


def test_channels_first_is_pooled_along_its_own_axes():
    model = classifier((2, 20, 24), "same", data_format="channels_first")
    small = applied(EarlyPool(), workload(model), alternative(depth=1)).model
    assert small.layers[-1].kernel.shape == (6 * 5 * 6, 5)


@pytest.mark.parametrize("kind", ["Max", "Average"])
def test_data_decides_the_place_and_the_kind_of_pooling(kind):
    scale = layers.DepthwiseConv2D(1, depth_multiplier=4, depthwise_initializer="ones")
    pool = getattr(layers, f"{kind}Pooling2D")(4)
    model = keras.Sequential([keras.Input((8, 8, 2)), scale, pool, layers.Flatten()])
    x = noise(16, 8, 8, 2)
    before = workload(model, data=x)
    first = EarlyPool().propose(before).rewrites[0]
    assert f"{kind.lower()} pooling" in first.summary
    assert error(applied(EarlyPool(), before, first).model(x), model(x)) < 1e-6


def test_a_giant_dense_layer_without_values_is_never_materialised():
    with deferred.deferred_weights():
        model = keras.Sequential(
            [keras.Input((418, 418, 1)), layers.Conv2D(16, 3), layers.Flatten(), layers.Dense(4096)]
        )
        before = workload(model)
        after = EarlyPool().apply(before, EarlyPool().propose(before).rewrites[0], values=True)
    assert after.model.count_params() < model.count_params() / 3
    assert not deferred.has_value(model.layers[-1].kernel)
    assert edit.own_weights(after.model, model)


def test_a_causal_model_is_never_shown_its_future():
    convs = [layers.Conv1D(8, 3, padding="causal") for _ in range(4)]
    model = keras.Sequential([keras.Input((64, 1)), *convs])
    assert isinstance(EarlyPool().propose(workload(model)), Declined)


def test_it_declines_a_model_without_convolutions():
    model = keras.Sequential([keras.Input((8,)), layers.Dense(2)])
    assert "convolution" in EarlyPool().propose(workload(model)).reason
