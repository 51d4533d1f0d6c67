import keras
import numpy as np
import pytest
from keras import layers

from shrink.errors import InputError
from shrink.quality.scoring import Score, Scorer, predictor
from shrink.read.data.matching import read_data
from tests.quality.support import noise


def closeness(y, predicted):
    return -keras.ops.mean(keras.ops.abs(y - predicted), axis=-1)


def distance(y, predicted):
    return -closeness(y, predicted)


@pytest.mark.parametrize(
    ("metrics", "name", "higher"),
    [
        (None, "loss", False),
        (["mae"], "mae", False),
        ([keras.metrics.R2Score()], "r2_score", True),
        ([closeness], "closeness", True),
        ([distance], "distance", False),
    ],
)
def test_uneven_batches_score_as_evaluate_does_and_the_direction_is_known(metrics, name, higher):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    arguments, x, y = {"loss": "mse", "metrics": metrics}, noise(11, 3), noise(11, 2, seed=1)
    scorer = Scorer(model, arguments, read_data((x, y), model), rows=4)
    score = scorer.score(predictor(model))
    model.compile(**arguments)
    expected = model.evaluate(x, y, batch_size=11, verbose=0, return_dict=True)[name]
    assert score == Score(name, pytest.approx(expected, rel=1e-5), higher)
    assert scorer.score_predictions([y]).loss_from(score) < 0


def test_named_outputs_are_scored_by_their_weighted_loss():
    inputs = keras.Input((3,))
    model = keras.Model(inputs, {name: layers.Dense(1, name=name)(inputs) for name in "ab"})
    arguments = {"loss": {"a": "mse", "b": "mae"}, "loss_weights": {"a": 1.0, "b": 5.0}}
    data = noise(9, 3), {"a": noise(9, 1, seed=1), "b": noise(9, 1, seed=2)}, np.arange(9.0)
    score = Scorer(model, arguments, read_data(data, model), rows=4).score(predictor(model))
    model.compile(**arguments)
    expected = model.evaluate(*data[:2], sample_weight=data[2], verbose=0, return_dict=True)
    assert score.value == pytest.approx(expected["loss"], rel=1e-5)


def test_padding_does_not_count():
    table = layers.Embedding(3, 3, "identity", mask_zero=True)
    arguments = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
    model = keras.Sequential([keras.Input((4,), dtype="int32"), table])
    data = read_data(
        (np.array([[1, 2, 0, 0]]), np.array([[1, 2, 1, 1]])), model, loss=arguments["loss"]
    )
    assert Scorer(model, arguments, data).score(predictor(model)).value == 1


def test_a_result_that_is_not_a_number_is_the_worst_loss():
    assert Score("loss", np.nan, False).loss_from(Score("loss", 1.0, False)) == np.inf


def test_data_without_targets_cannot_be_scored():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    with pytest.raises(InputError, match="without targets"):
        Scorer(model, {"loss": "mse"}, read_data(noise(4, 3), model))
