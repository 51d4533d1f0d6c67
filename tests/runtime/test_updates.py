import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

from shrink.runtime.scheduling.lean_update import (
    OuterProduct,
    apply_in_blocks,
    is_large,
    why_not_in_blocks,
)

ROWS, COLUMNS = 701, 400  # four blocks and a shorter one


def make_variables():
    random = np.random.default_rng(0)

    def variable(name, *shape):
        return keras.Variable(random.normal(size=shape).astype("float32") / 10, name=name)

    table, kernel, dense = (variable(name, ROWS, COLUMNS) for name in ("table", "kernel", "dense"))
    small = variable("small", COLUMNS, 3)
    kernel.regularizer = keras.regularizers.L1L2(1e-3, 1e-2)
    small.regularizer = keras.regularizers.L2(1e-2)
    dense.constraint = keras.constraints.MaxNorm(2.6)
    return [table, kernel, dense, small, variable("bias", COLUMNS)]


def take_step(optimizer, variables, x, words, in_blocks):
    table, kernel, dense, small, bias = (variable.value for variable in variables)
    with tf.GradientTape() as tape:
        product = x @ kernel
        hidden = tf.tanh(product + x @ dense + tf.gather(table, words) + bias)
        outputs = hidden @ small
        loss = tf.reduce_sum(tf.square(outputs - 1))
        if not in_blocks:
            loss += variables[1].regularizer(kernel) + variables[3].regularizer(small)
        loss = optimizer.scale_loss(loss)
    if not in_blocks:
        gradients = tape.gradient(loss, variables)
        if optimizer.loss_scale_factor:  # Keras cannot divide slices
            gradients[0] = tf.convert_to_tensor(gradients[0])
        optimizer.apply(gradients, variables)
        return
    gradients = tape.gradient(loss, [table, product, dense, outputs, bias])
    gradients[1] = OuterProduct(x, gradients[1])
    gradients[3] = OuterProduct(hidden, gradients[3], after=[loss])
    apply_in_blocks(optimizer, gradients, variables)


def train(make_optimizer, in_blocks, wrap):
    optimizer, variables = make_optimizer(), make_variables()
    optimizer.build(variables)
    before = [variable.numpy() for variable in variables]
    step = wrap(lambda x, words: take_step(optimizer, variables, x, words, in_blocks))
    random = np.random.default_rng(1)
    for _ in range(3):
        x = random.normal(size=(6, ROWS)).astype("float32") / 4
        step(tf.constant(x), tf.constant([0, 700, 700, 163, 162, random.integers(ROWS)]))
    changes = [variable.numpy() - old for variable, old in zip(variables, before, strict=True)]
    return changes + [variable.numpy() for variable in optimizer.variables]


def assert_same_training(make_optimizer, wrap):
    expected = train(make_optimizer, False, lambda step: step)
    for ours, theirs in zip(train(make_optimizer, True, wrap), expected, strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs)


def adamw_sparing_the_table():
    schedule = optimizers.schedules.ExponentialDecay(1e-2, 1, 0.5)
    optimizer = optimizers.AdamW(schedule, weight_decay=0.5, epsilon=1e-3)
    optimizer.exclude_from_weight_decay(var_names=["table"])
    return optimizer


OPTIMIZERS = {
    "sgd": lambda: optimizers.SGD(),
    "momentum": lambda: optimizers.SGD(momentum=0.9, weight_decay=0.1, clipvalue=0.05),
    "nesterov": lambda: optimizers.SGD(momentum=0.9, nesterov=True, loss_scale_factor=64.0),
    "rmsprop": lambda: optimizers.RMSprop(1e-2, epsilon=1e-5, clipnorm=1.0),
    "centered": lambda: optimizers.RMSprop(momentum=0.5, centered=True, epsilon=1e-3),
    "amsgrad": lambda: optimizers.Adam(1e-2, beta_2=0.5, amsgrad=True, epsilon=1e-3),
    "global clipping": lambda: optimizers.Adam(1e-2, epsilon=1e-4, global_clipnorm=2.0),
    "adamw": adamw_sparing_the_table,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_and_state_change_as_in_keras(name):
    assert_same_training(OPTIMIZERS[name], lambda step: step)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("name", ["adamw", "global clipping"])
def test_a_traced_step_is_the_same(name, jit_compile):
    assert_same_training(OPTIMIZERS[name], tf.function(jit_compile=jit_compile, autograph=False))


def test_a_step_of_only_large_weights_is_counted_and_builds_the_optimizer():
    used, unused = make_variables()[:2]
    optimizer, before = optimizers.Adam(), unused.numpy()
    apply_in_blocks(optimizer, [tf.ones(used.shape), None], [used, unused])
    assert int(optimizer.iterations) == 1
    np.testing.assert_array_equal(unused.numpy(), before)


def test_adam_needs_little_beyond_its_three_copies_step_after_step():
    kernels = [keras.Variable("glorot_uniform", shape=(2000, 2000)) for _ in range(2)]
    optimizer = optimizers.Adam()
    optimizer.build(kernels)

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            hidden = x @ kernels[0].value
            outputs = hidden @ kernels[1].value
        first, second = tape.gradient(outputs, [hidden, outputs])
        apply_in_blocks(optimizer, [OuterProduct(x, first), OuterProduct(hidden, second)], kernels)

    resident = tf.config.experimental.get_memory_info("CPU:0")["current"]
    tf.config.experimental.reset_memory_stats("CPU:0")
    for _ in range(3):
        step(tf.ones((8, 2000)))
    extra = tf.config.experimental.get_memory_info("CPU:0")["peak"] - resident
    assert 0 < extra < 0.5 * 2000 * 2000 * 4


class OwnRule(optimizers.SGD):
    pass


@pytest.mark.parametrize(
    ("make_optimizer", "cause"),
    [
        (optimizers.Lion, "Lion"),
        (OwnRule, "OwnRule"),
        (lambda: optimizers.Adam(use_ema=True), "use_ema"),
        (lambda: optimizers.Adam(gradient_accumulation_steps=2), "accumulation"),
        (lambda: optimizers.LossScaleOptimizer(optimizers.Adam()), "loss scaling"),
    ],
)
def test_what_cannot_be_done_in_blocks_is_refused_with_a_reason(make_optimizer, cause):
    assert cause in why_not_in_blocks(make_optimizer())
    with pytest.raises(ValueError, match=cause):
        apply_in_blocks(make_optimizer(), [], [])


def test_only_weights_with_many_elements_in_several_rows_are_large():
    assert [is_large(variable) for variable in make_variables()] == [True] * 3 + [False] * 2
