import h5py
import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from keras import layers

from shrink.runtime.feeding.host_fed import HostFed
from tests.helpers import peak_of

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(22, 5))
LABELS = RANDOM.integers(3, size=22)
WEIGHTS = RANDOM.uniform(size=22)


class Fed(HostFed, keras.Sequential):
    def _predict_rows(self):
        return 4

    def _default_batch_size(self):
        return 6


class FedGraph(HostFed, keras.Model):
    pass


def classifier(kind=Fed, **options):
    dense = layers.Dense(3, "softmax", kernel_initializer=keras.initializers.GlorotUniform(0))
    model = kind([keras.Input((5,)), dense])
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model


def recorder():
    """A model that learns nothing, and the batches of inputs that it sees."""
    seen = []

    def record(x):
        if tf.executing_eagerly():
            seen.append(x.numpy()[:, 0].tolist())
        return x

    model = Fed([keras.Input((1,)), layers.Lambda(record, output_shape=(1,)), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
    return model, seen


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 8, "validation_split": 0.3, "class_weight": {0: 3.0, 2: 0.5}},
        {"batch_size": 8, "sample_weight": WEIGHTS, "validation_data": (X, LABELS, WEIGHTS)},
        {"steps_per_epoch": 2, "validation_data": [X, LABELS], "validation_steps": 3},
    ],
)
def test_fit_gives_the_history_and_weights_that_keras_gives(options):
    ours, theirs = classifier(), classifier(keras.Sequential)
    for model in (ours, theirs):
        model.fit(X, LABELS, epochs=2, shuffle=False, verbose=0, **options)
    for name, values in theirs.history.history.items():
        np.testing.assert_allclose(ours.history.history[name], values, rtol=1e-5)
    np.testing.assert_allclose(ours.get_weights()[0], theirs.get_weights()[0], rtol=1e-5)


def test_every_kind_of_array_gives_the_same_result(tmp_path):
    np.save(tmp_path / "x.npy", X)
    model = classifier()
    loss, outputs = model.evaluate(X, LABELS, verbose=0), model(X).numpy()
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for x in (
            np.load(tmp_path / "x.npy", mmap_mode="r"),
            scipy.sparse.coo_matrix(X),
            scipy.sparse.csr_array(X),
            file.create_dataset("x", data=X),
            X.astype(">f8"),
            tf.constant(X),
        ):
            assert model.evaluate(x, LABELS, verbose=0) == pytest.approx(loss)
            np.testing.assert_allclose(model.predict(x, verbose=0), outputs, rtol=1e-5)


def test_each_epoch_sees_every_row_once_in_a_new_order():
    model, seen = recorder()
    x = np.arange(10.0)[:, None]
    model.fit(x, x, epochs=2, verbose=0)
    model.fit(x, x, verbose=0)
    assert [len(batch) for batch in seen] == [6, 4] * 3
    epochs = {tuple(seen[index] + seen[index + 1]) for index in (0, 2, 4)}
    assert [sorted(order) for order in epochs] == [list(range(10))] * 3
    model.fit(x, x, shuffle="batch", verbose=0)
    assert sorted(seen[-2]) == list(range(6))


def test_several_inputs_and_outputs_keep_their_structure():
    inputs = {"a": keras.Input((5,), name="a"), "b": keras.Input((1,), dtype="int32", name="b")}
    outputs = [layers.Dense(2)(inputs["a"]), layers.Embedding(3, 2)(inputs["b"])]
    ours, theirs = FedGraph(inputs, outputs), keras.Model(inputs, outputs)
    x, y = {"a": X, "b": LABELS[:, None]}, [X[:, :2], X[:, None, :2]]
    losses = []
    for model in (ours, theirs):
        model.compile("sgd", ["mse", "mae"])
        losses.append(model.evaluate(x, y, sample_weight=WEIGHTS, batch_size=8, verbose=0))
    assert losses[0] == pytest.approx(losses[1])
    predicted = ours.predict(x, batch_size=8, verbose=0)
    assert isinstance(predicted, list)
    for actual, expected in zip(predicted, theirs(x), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


class Batches(keras.utils.PyDataset):
    batch_size = 11

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[index * 11 :][:11].astype("float32"), LABELS[index * 11 :][:11]


def test_data_sets_work_as_before_and_their_batch_size_is_checked(monkeypatch):
    checked = []
    monkeypatch.setattr(Fed, "_check_batch", lambda _, *arguments: checked.append(arguments))
    model = classifier(steps_per_execution=2)
    dataset = tf.data.Dataset.from_tensor_slices((X, LABELS)).batch(9).prefetch(1)
    model.fit(dataset, epochs=2, validation_data=Batches(), shuffle=False, verbose=0)
    model.fit(X, LABELS, batch_size=100, validation_data=(X, LABELS), verbose=0)
    assert checked == [(9, True), (11, False), (22, True), (22, False)]
    assert int(model.optimizer.iterations) == 7
    for data in (dataset, Batches(), (Batches()[index] for index in range(2))):
        np.testing.assert_allclose(model.predict(data, verbose=0), model(X), rtol=1e-5)
    assert len(model.predict(dataset.repeat(), steps=4, verbose=0)) == 22 + 9


def test_predict_cuts_a_large_batch_into_micro_batches():
    model, seen = recorder()
    model.predict(tf.data.Dataset.from_tensors(np.zeros((10, 1))), verbose=0)
    assert [len(batch) for batch in seen] == [4, 4, 2]


def test_results_of_differing_lengths_come_back_ragged_as_in_keras():
    model = Fed([keras.Input((None, 1)), layers.Dense(1)])
    batches = ((np.ones((2, length, 1)),) for length in (3, 5))
    assert model.predict(batches, verbose=0).row_lengths().numpy().tolist() == [3, 3, 5, 5]


def test_the_device_holds_one_batch_and_not_the_data_or_the_predictions():
    x = np.ones((2048, 4096), "float32")
    batch_bytes = 128 * x[0].nbytes
    inputs = keras.Input(x.shape[1:])
    scorer, copier = FedGraph(inputs, layers.Dense(1)(inputs)), FedGraph(inputs, inputs * 2)
    scorer.compile("sgd", "mse")

    def batches_held(run):
        return peak_of(lambda: run(batch_size=128, verbose=0)) / batch_bytes

    assert batches_held(lambda **kw: scorer.fit(x, x[:, 0], validation_split=0.25, **kw)) < 1.5
    assert 0 < batches_held(lambda **kw: copier.predict(x, **kw)) < 2.5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"x": X, "y": LABELS[:5]}, "cardinality"),
        ({"x": X[:0], "y": LABELS[:0]}, "no rows"),
        ({"x": X, "y": LABELS, "batch_size": -1}, "positive"),
        ({"x": X, "y": LABELS, "validation_split": 0.99}, "not sufficient"),
        ({"x": X, "y": LABELS, "sample_weight": WEIGHTS, "class_weight": {0: 1}}, "same time"),
    ],
)
def test_bad_data_is_refused_with_its_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        classifier().fit(**options)
