import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

from shrink.runtime.optimizers import CompactAdam, compact, why_not_compact
from shrink.runtime.scheduling.lean_update import apply_in_blocks
from shrink.runtime.updates.blocks import RowBlock


def descend(optimizer, shape, steps, jit_compile=False, apply=None):
    """Noisy descent on a bowl whose columns differ a hundredfold in steepness."""
    random = np.random.default_rng(0)
    start = random.normal(size=shape).astype("float32")
    variable = keras.Variable(start)
    steepness = np.geomspace(0.01, 1, shape[-1], dtype="float32")
    optimizer.build([variable])

    @tf.function(jit_compile=jit_compile, autograph=False)
    def step(noise):
        gradient = optimizer.scale_loss((variable.value + noise) * steepness)
        (apply or type(optimizer).apply)(optimizer, [gradient], [variable])

    for _ in range(steps):
        step(tf.constant(random.standard_normal(shape, dtype="float32")))
    return variable.numpy() - start


def error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.Adam(1e-2),
        lambda: optimizers.AdamW(1e-2, weight_decay=0.5, amsgrad=True),
        lambda: optimizers.RMSprop(1e-2, momentum=0.5),
        lambda: optimizers.LossScaleOptimizer(optimizers.Adam(1e-2)),
    ],
)
def test_eight_bits_follow_the_stock_optimizer(make):
    shape = (3, 5, 301)  # rows that need padding
    assert 0 < error(descend(compact(make()), shape, 100), descend(make(), shape, 100)) < 0.04


@pytest.mark.parametrize(("jit_compile", "apply"), [(True, None), (False, apply_in_blocks)])
def test_large_weights_follow_it_too(jit_compile, apply):
    ours = descend(compact(optimizers.AdamW(1e-2)), (701, 400), 5, jit_compile, apply)
    assert 0 < error(ours, descend(optimizers.AdamW(1e-2), (701, 400), 5)) < 0.04


def test_a_second_moment_follows_changes_far_smaller_than_one_code():
    variable = keras.Variable(np.zeros((16, 256), "float32"))
    optimizer = CompactAdam()
    optimizer.build([variable])
    whole = RowBlock(0, 16, is_whole=True)
    start, gradient = np.full((2, 16, 256), 0.01, "float32")
    start[:, 0] = gradient[:, 0] = 1  # holds the group's scale still
    gradient[:, 1::2] = 0.2
    optimizer.moments(variable)["velocity"].write(whole, tf.constant(start))
    step = tf.function(lambda: optimizer.apply([tf.constant(gradient)]), autograph=False)
    for _ in range(700):
        step()
    expected = gradient**2 + (start - gradient**2) * 0.999**700
    np.testing.assert_allclose(optimizer.moments(variable)["velocity"].read(whole), expected, 0.2)


def test_weights_whose_gradient_has_stopped_come_to_rest():
    variable = keras.Variable(np.zeros((16, 256), "float32"))
    optimizer = CompactAdam()
    optimizer.build([variable])
    step = tf.function(lambda gradient: optimizer.apply([gradient]), autograph=False)
    step(tf.ones((16, 256)))
    positions = []
    for _ in range(2):
        for _ in range(200):
            step(tf.one_hot([0] * 16, 256))
        positions.append(variable.numpy()[:, 1:])
    np.testing.assert_array_equal(*positions)


def test_the_state_takes_about_a_quarter_of_the_memory():
    optimizer = CompactAdam()
    optimizer.build([keras.Variable("zeros", shape=(100, 1000))])
    assert sum(variable.numpy().nbytes for variable in optimizer.variables) < 0.26 * 2 * 400_000


def test_a_saved_run_resumes_where_it_stopped(tmp_path):
    model = keras.Sequential(
        [keras.Input((2,), dtype="int32"), layers.Embedding(300, 70), layers.Dense(70)]
    )
    model.compile(compact(optimizers.Adam(1e-2)), "mse")
    random = np.random.default_rng(0)
    batch = random.integers(300, size=(8, 2)), random.normal(size=(8, 2, 70))
    model.train_on_batch(*batch)
    model.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    assert type(resumed.optimizer) is CompactAdam
    for each in (model, resumed):
        each.train_on_batch(*batch)
    for ours, theirs in zip(resumed.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_settings_survive_the_conversion_and_a_compact_optimizer_is_kept():
    schedule = optimizers.schedules.CosineDecay(0.1, 10)
    stock = optimizers.AdamW(schedule, weight_decay=0.5, beta_1=0.8, clipnorm=2.0)
    stock.exclude_from_weight_decay(var_names=["bias"])
    compacted = compact(stock)
    assert compact(compacted) is compacted
    assert compacted.get_config() == stock.get_config()
    kernel, bias = (keras.Variable([1.0], name=name) for name in ("kernel", "bias"))
    compacted.apply([tf.zeros(1)] * 2, [kernel, bias])
    assert (kernel.numpy()[0], bias.numpy()[0]) == (pytest.approx(0.95), 1)


@pytest.mark.parametrize(
    ("make", "cause"),
    [(optimizers.SGD, "SGD"), (lambda: optimizers.RMSprop(centered=True), "centered")],
)
def test_other_optimizers_are_refused_with_a_reason(make, cause):
    assert cause in why_not_compact(make())
    with pytest.raises(ValueError, match=cause):
        compact(make())
