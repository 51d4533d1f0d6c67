import re

import keras
import pytest
import tf_keras

from shrink.errors import InputError
from shrink.read.model import open_model


def with_custom_objects(library):
    class Gain(library.layers.Layer):
        def call(self, x):
            return 2 * x

        def compute_output_shape(self, shape):
            return shape

    class Shift(Gain):
        pass

    class Start(library.initializers.Ones):
        pass

    class Penalty(library.regularizers.L2):
        pass

    def bend(x):
        return x * x

    def distance(y, y_pred):
        return y - y_pred

    layers = library.layers
    inner = library.Sequential([library.Input((3, 2)), layers.TimeDistributed(Shift())])
    dense = layers.Dense(2, bend, kernel_initializer=Start(), kernel_regularizer=Penalty())
    x = library.Input((3, 2))
    model = library.Model(x, layers.GRU(2)(inner(dense(Gain()(x))) * 2))
    model.compile("adam", distance, metrics=["accuracy", library.metrics.MeanAbsoluteError()])
    return model, {each.__name__: each for each in (Gain, Shift, Start, Penalty, bend, distance)}


def named(path, **options):
    with pytest.raises(InputError, match="--custom-objects") as caught:
        open_model(path, **options)
    return set(re.findall(r"(\w+) '(\w+)'", str(caught.value)))


@pytest.mark.parametrize(
    ("library", "name"),
    [(keras, "m.keras"), (keras, "m.h5"), (keras, "m.json")]
    + [(tf_keras, name) for name in ("m.h5", "m.keras", "folder")],
)
def test_one_error_names_every_missing_object_and_no_other(library, name, tmp_path):
    (model, objects), path = with_custom_objects(library), tmp_path / name
    if name == "m.json":
        path.write_text(model.to_json())
    elif name == "folder":
        model.save(path, save_traces=False)
    else:
        model.save(path)
    given = {("layer", "Gain"), ("initializer", "Start"), ("loss", "distance")}
    others = {("layer", "Shift"), ("activation", "bend"), ("regularizer", "Penalty")}
    assert named(path) == given | others
    if library is keras:
        assert named(path, custom_objects={name: objects[name] for _, name in given}) == others
        assert open_model(path, custom_objects=objects).model.built


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_stored_code_does_not_hide_what_else_is_missing(name, tmp_path):
    stack = [keras.layers.Lambda(lambda x: x, name=each) for each in ("first", "second")]
    last = keras.layers.Dense(1, with_custom_objects(keras)[1]["bend"])
    keras.Sequential([keras.Input((2,)), *stack, last]).save(tmp_path / name)
    assert named(tmp_path / name) >= {
        ("layer", "first"),
        ("layer", "second"),
        ("activation", "bend"),
    }
