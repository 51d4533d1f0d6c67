import keras
import pytest
from keras import layers

from shrink.ir.strip import strip
from shrink.passes.float16 import Float16
from shrink.passes.int8 import Int8
from shrink.runtime.model import with_plan
from shrink.runtime.plan import Plan
from tests.quality.support import applied, error, noise, workload


def transfer_model():
    base = keras.Sequential([keras.Input((80,)), layers.Dense(80, "relu")], name="base")
    base.trainable = False
    return keras.Sequential([keras.Input((80,)), base, layers.Dense(8), layers.Dense(2)])


@pytest.mark.parametrize("nested", [False, True])
def test_nothing_of_shrink_or_of_float16_is_left(nested):
    model, x = transfer_model(), noise(4, 80)
    small = with_plan(applied(Float16(), applied(Int8(), workload(model))).model, Plan())
    if nested:
        inputs = keras.Input((80,))
        small = keras.Model(inputs, small(inputs))
    assert all(word in small.to_json() for word in ("shrink", "float16"))
    stock = strip(small)
    assert not any(word in stock.to_json() for word in ("shrink", "float16"))
    assert error(stock(x), model(x)) < 0.02
    assert [id(w.value) for w in stock.trainable_weights] == [
        id(w.value) for w in model.trainable_weights
    ]


def test_an_ordinary_model_comes_back_as_it_is():
    model = transfer_model()
    assert strip(model) is model
