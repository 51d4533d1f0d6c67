import os

import keras
import pytest

from shrink.automatic.fingerprint import fingerprint
from tests.automatic.models import X, Y, assert_same_state, auto, build, lines

SOURCE = """
import keras

class Block(keras.Layer):
    def call(self, x):
        return keras.ops.sin(x)

x = keras.Input((4,))
first, second = keras.layers.Dense(4), keras.layers.Dense(4, activation="relu")
model = keras.Model(x, Block()(second(first(x)) + x))
model.compile(keras.optimizers.SGD(0.1), "mse")
epochs = 3
"""


def test_a_model_that_is_built_again_takes_its_plan_from_the_cache(own_cache, capsys):
    def train(budget="2MB", rows=256):
        with auto(budget, passes="recompute,microbatch"):
            (model := build()).train_on_batch(X[:rows], Y[:rows])
        return model, "(cached)" in lines(capsys)[0]

    (first, was_cached), (second, is_cached) = train(), train()
    assert is_cached and not was_cached
    assert_same_state(first, second)
    (entry,) = own_cache.iterdir()
    entry.write_text(entry.read_text().replace('"peak_bytes": ', '"peak_bytes": 1'))
    assert not train()[1] and train()[1]
    assert not train(budget="1GB")[1] and not train(budget="1GB", rows=8)[1]


def test_a_plan_for_other_code_is_not_taken_though_its_key_is_the_same(capsys, monkeypatch):
    class Repeated(keras.Layer):
        def call(self, x):
            copies = keras.ops.repeat(x, int(os.environ["COPIES"]), axis=1)
            return keras.ops.mean(keras.ops.tanh(copies), axis=1)

    for copies in ("1", "1", "64"):
        monkeypatch.setenv("COPIES", copies)
        model = keras.Sequential([keras.Input((16, 4)), keras.layers.Dense(2), Repeated()])
        model.compile("sgd", "mse")
        with auto():
            model.train_on_batch(X, X[:, 0, :2])
    first, second, third = lines(capsys)
    assert "as it is" in first and "(cached)" in second
    assert "(exact)" in third and "(cached)" not in third


def test_a_cache_that_cannot_be_written_is_done_without(own_cache, capsys):
    own_cache.parent.write_text("in the way")
    with auto("1GB"):
        build().train_on_batch(X, Y)
    assert "as it is" in lines(capsys)[0]


def key_of(source):
    space = {"__name__": "__main__"}
    exec(source, space)
    return fingerprint(space["model"])


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("epochs = 3", "epochs = 4", True),
        ("SGD(0.1)", "SGD(0.2)", True),
        ("class Block", "\n\nclass Block", True),
        ("SGD(0.1)", "SGD(0.1, momentum=0.9)", False),
        ("ops.sin", "ops.cos", False),
        ('"relu"', '"gelu"', False),
        ('"mse"', '"mae"', False),
        ("second(first(x))", "first(second(x))", False),
        ("epochs = 3", "first.trainable = False", False),
        ("Dense(4), ", "Dense(4, dtype='mixed_float16'), ", False),
    ],
)
def test_the_key_follows_what_decides_memory(old, new, is_same):
    keras.utils.set_random_seed(len(new))
    assert old in SOURCE and (key_of(SOURCE) == key_of(SOURCE.replace(old, new))) == is_same
