import itertools
import pickle

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from keras import layers

from shrink.errors import InputError
from shrink.read.data import sources as data_sources
from shrink.read.data.matching import read_data
from shrink.read.shapes import input_shapes, with_input_shapes

X = np.random.default_rng(0).random((6, 4, 4))
LABELS = np.arange(6) % 3
ONE_HOT = np.eye(3)[LABELS]


def classifier(classes=3):
    stack = [layers.Flatten(), layers.Dense(classes, name="label")]
    return keras.Sequential([keras.Input((4, 4, 1), name="image"), *stack])


def convolution(shape):
    return keras.Sequential([keras.Input(shape, name="image"), layers.Conv2D(1, 3, padding="same")])


def two_by_two():
    b, a = keras.Input((2,), name="b"), keras.Input((None,), dtype="int32", name="a")
    words = layers.GlobalAveragePooling1D()(layers.Embedding(3, 2)(a))
    return keras.Model([b, a], [layers.Dense(3, name="z")(words), layers.Dense(1, name="y")(b)])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "keys", [("x", "y"), ("x_train", "y_train"), ("image", "label"), ("X", "Y")]
)
def test_an_npz_file_is_read_under_its_usual_names_and_adapted(tmp_path, save, keys):
    save(tmp_path / "mes données.npz", **dict(zip(keys, (X, LABELS), strict=True)), x_test=X[:1])
    data = read_data(tmp_path / "mes données.npz", classifier(), loss="categorical_crossentropy")
    (x,), (y,) = data.take([4, 1])
    assert (x.dtype, x.shape, data.rows) == (np.float32, (2, 4, 4, 1), 6)
    np.testing.assert_allclose(x[..., 0], X[[4, 1]], rtol=1e-6)
    np.testing.assert_array_equal(y, ONE_HOT[[4, 1]])


@pytest.mark.parametrize(
    ("classes", "given", "loss", "expected"),
    [
        (3, ONE_HOT, keras.losses.SparseCategoricalCrossentropy(), LABELS),
        (3, LABELS[:, None] * 1.0, "sparse_categorical_crossentropy", LABELS),
        (3, LABELS, None, LABELS),
        (3, ONE_HOT, None, ONE_HOT),
        (3, X, lambda y, guess: y, X.astype("float32")),
        (1, LABELS > 0, "binary_crossentropy", LABELS[:, None] > 0),
        (1, np.eye(2)[LABELS % 2], "binary_crossentropy", LABELS[:, None] % 2),
    ],
)
def test_labels_take_the_form_that_the_loss_needs(classes, given, loss, expected):
    _, (y,) = read_data((X, given), classifier(classes), loss=loss).take(slice(None))
    np.testing.assert_array_equal(y, expected)


def test_an_npy_file_is_mapped_and_serves_as_an_autoencoders_target(tmp_path):
    np.save(tmp_path / "x.npy", X)
    data = read_data(tmp_path / "x.npy", convolution((None, None, 1)))
    assert isinstance(data.x[0], np.memmap)
    assert "x is the target" in data.notes[-1]
    (x,), (y,) = pickle.loads(pickle.dumps(data.subset([5, 2]))).take([0])
    np.testing.assert_allclose(x[0, ..., 0], X[5], rtol=1e-6)
    np.testing.assert_array_equal(x, y)
    assert read_data(tmp_path / "x.npy", classifier()).y is None


def test_a_sparse_matrix_is_dense_only_in_the_rows_taken(tmp_path):
    matrix = scipy.sparse.coo_matrix(([2.0], ([7], [9])), shape=(10**6, 10**5))
    scipy.sparse.save_npz(tmp_path / "s.npz", matrix)
    model = keras.Sequential([keras.Input((10**5,)), layers.Identity()])
    (x,), _ = read_data(tmp_path / "s.npz", model).subset([0, 7]).take([1])
    assert (x.shape, x[0, 9], x.sum()) == ((1, 10**5), 2, 2)


def test_several_inputs_and_outputs_are_put_in_the_models_order():
    b, a, y = X[:, 0, :2], np.ones((6, 5), int), X[:, 0, 0]
    losses = {"y": "mse", "z": "categorical_crossentropy"}
    for source in (({"a": a, "b": b}, {"y": y, "z": LABELS}, y), ([b, a], [LABELS, y], y)):
        data = read_data(source, two_by_two(), loss=losses).subset([0, 1])
        assert [part.shape for part in keras.tree.flatten(data.take([1]))] == [
            (1, 2),
            (1, 5),
            (1, 3),
            (1, 1),
        ]
        np.testing.assert_allclose(data.sample_weight, y[:2])
    assert read_data([b, a], two_by_two()).shapes == ((2,), (5,))


class Batches(keras.utils.PyDataset):
    num_batches = None

    def __getitem__(self, index):
        return X[:3], LABELS[:3]


@pytest.mark.parametrize(
    "make",
    [
        lambda: tf.data.Dataset.from_tensor_slices((X, LABELS)).batch(3).repeat(),
        lambda: itertools.repeat((X[:3], LABELS[:3])),
        Batches,
    ],
)
def test_only_the_start_of_an_endless_data_set_is_taken(monkeypatch, make):
    monkeypatch.setattr(data_sources, "DATA_SET_ROWS", 9)
    data = read_data(make(), classifier())
    assert (data.rows, data.batch_size) == (9, 3)
    np.testing.assert_array_equal(data.take([7])[1], [[1]])


def test_a_function_in_a_file_supplies_the_data(tmp_path):
    pair = "(numpy.ones((5, 16)), numpy.zeros(5))"
    (tmp_path / "d.py").write_text(f"import numpy\ndef both(): return {pair}, {pair}")
    data = read_data(f"{tmp_path / 'd.py'}:both", classifier())
    assert (data.rows, data.shapes) == (5, ((4, 4, 1),))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (X[:, :3], r"\(3, 4\), but the model needs \(4, 4, 1\)"),
        ((X, X), r"\(4, 4\), but the model needs \(3,\)"),
        (np.where(X > 0.9, np.nan, X), "NaNs"),
        ((X, LABELS + 1), "holds 3, but the model has 3 classes"),
        ((X, LABELS[:4]), "different numbers of rows"),
        (X[:0], "no rows"),
        (X.astype(str), "Encode it"),
        ({"a": X, "b": X}, r"\['a', 'b'\].*unclear"),
        (iter([]), "empty"),
        (tf.data.Dataset.from_tensor_slices((X, LABELS)), "Batch it"),
        ("missing.npz", "does not exist"),
    ],
)
def test_data_that_cannot_be_right_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        read_data(source, classifier(), loss="categorical_crossentropy")


def test_pickles_truncated_files_and_words_outside_the_table_are_refused(tmp_path):
    np.savez(tmp_path / "o.npz", x=np.array([{}, {}]))
    np.save(tmp_path / "t.npy", X)
    (tmp_path / "t.npy").write_bytes((tmp_path / "t.npy").read_bytes()[:-8])
    for name, message in (("o.npz", "pickled"), ("t.npy", "truncated")):
        with pytest.raises(InputError, match=message):
            read_data(tmp_path / name, classifier())
    with pytest.raises(InputError, match="holds 3, but the model has 3 rows"):
        read_data([X[:, 0, :2], np.full((6, 5), 3)], two_by_two())


@pytest.mark.parametrize("given", ["2;7", [(2,), (7,)], {"a": 7}, "a=7", " (2,); [7]"])
def test_shapes_are_given_in_order_or_by_name(given):
    assert input_shapes(two_by_two(), given, None) == ((2,), (7,))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "free dimensions.*--input-shape"),
        ("8,8", "does not suit"),
        ("8,-8,1", "not a shape"),
        ("8,8,1;3", "2 input shapes"),
        ({"picture": "8,8,1"}, "no input 'picture'"),
    ],
)
def test_shapes_that_are_missing_or_wrong_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        input_shapes(convolution((None, None, 1)), given, None)


def test_free_dimensions_come_from_the_data_which_must_agree_with_a_given_shape():
    model = convolution((None, None, 1))
    data = read_data(X, model)
    assert input_shapes(model, None, data) == input_shapes(model, "4x4x1", data) == ((4, 4, 1),)
    with pytest.raises(InputError, match=r"\(8, 8, 1\).*\(4, 4, 1\)"):
        input_shapes(model, (8, 8, 1), data)


def test_a_model_is_rebuilt_for_another_size_only_if_its_weights_allow():
    model = convolution((4, 4, 1))
    model.compile("sgd", "mae")
    assert with_input_shapes(model, [(4, 4, 1)]) is model
    larger = with_input_shapes(model, [(9, 7, 1)])
    assert (larger.output.shape, larger.loss) == ((None, 9, 7, 1), "mae")
    assert larger.weights[0] is model.weights[0]
    for fixed, shape in ((classifier(), (9, 7, 1)), (model, (4, 4, 3))):
        with pytest.raises(InputError, match="cannot take"):
            with_input_shapes(fixed, [shape])
