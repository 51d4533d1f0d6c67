"""What a user does in a process that holds the card. These run in workers, on a dry GPU."""

import gc
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import shrink
from benchmarks.workloads import CASES
from shrink.automatic.rescue import Checkpoint
from shrink.card import allocated_bytes
from shrink.pipeline.cost_model import CostModel
from shrink.validate import downscale
from tests import dry_gpu

SIDE = 256
downscale._COMFORTABLE_BYTES = 2e8  # so that the comparison on the CPU is quick


def known(xla=True):
    """A model whose weights are all 7. Small copies are real on the dry GPU."""
    stack = [layers.Conv2D(32, 3, padding="same", activation="relu") for _ in range(4)]
    stack += [layers.GlobalAveragePooling2D(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((SIDE, SIDE, 1)), *stack])
    model.compile("adam", "mse", jit_compile=xla)
    model.optimizer.build(model.trainable_variables)
    for variable in (*model.weights, *model.optimizer.variables[2:]):
        variable.assign(np.full(variable.shape, 7, "float32"))
    return model


def is_known(model):
    return all((v.numpy() == 7).all() for v in (*model.weights, *model.optimizer.variables[2:]))


def batch(rows):
    return np.zeros((rows, SIDE, SIDE, 1), "float32"), np.zeros((rows, 1), "float32")


def outcome(model, *budget, **options):
    try:
        small = shrink.rewrite(model, *budget, **options, allow="exact", verbose=False)
    except shrink.InputError as error:
        return str(error)
    return shrink.report(small).to_dict() | {"known": is_known(small) and is_known(model)}


def after_running_out(xla):
    """`rewrite` with no budget: on the model that failed, twice, and on one that is built anew."""
    model = known(xla)
    with tf.device("GPU:0"):
        beside = tf.zeros((2**24,))  # outweighs the weights, so that counting bytes shows nothing
    try:
        model.train_on_batch(*batch(128))
    except tf.errors.ResourceExhaustedError:
        found = [outcome(model, batch_size=128)]
    again = known(xla)
    found.append(outcome(model, batch_size=128) if xla else None)
    del model, beside
    gc.collect()  # freeing a freed variable would abort
    return [*found, outcome(again, batch_size=128) if xla else None]


def run_out(model):
    with pytest.raises(tf.errors.ResourceExhaustedError):
        model.train_on_batch(*batch(128))


def after_other_models_took_the_memory():
    """The failed model is refused, and those that have its addresses now are not."""
    model = known()
    run_out(model)
    others = [known() for _ in range(3)]
    average = known()
    for variable, source in zip(average.weights, others[0].weights, strict=True):
        variable.assign(source)  # which shares the buffer
    quick = {"batch_size": 2, "validate": False}
    return [outcome(each, **quick) for each in (others[0], average, model)]


def after_freezing_what_was_freed():
    model = known()
    run_out(model)
    model.trainable = False
    again = keras.Sequential([keras.Input((SIDE, SIDE, 1)), *model.layers[:-1], layers.Dense(1)])
    again.compile("sgd", "mse")
    found = outcome(again, batch_size=2, validate=False)
    del model, again
    gc.collect()  # the first optimizer and head were freed too
    return found


def after_the_result_ran_out(folder):
    small = shrink.rewrite(known(), batch_size=2, validate=False)
    run_out(small)
    uses = (
        lambda: small.fit(*batch(2), verbose=0),
        lambda: small.predict(batch(2)[0], verbose=0),
        lambda: small.save(folder / "model.keras"),
        lambda: small.save_weights(folder / "model.weights.h5"),
    )
    for use in uses:
        with pytest.raises(shrink.InputError, match="weights are gone"):
            use()


def with_large_weights(path, is_saved):
    """Their regions leave no block for the step's temporaries, if the allocator grows."""
    if is_saved:
        small = shrink.load(path)
    else:
        stack = [layers.Conv2D(32, 3, padding="same", activation="relu") for _ in range(6)]
        stack += [layers.GlobalAveragePooling2D(), *(layers.Dense(3000) for _ in range(6))]
        model = keras.Sequential([keras.Input((SIDE, SIDE, 1)), *stack, layers.Dense(1)])
        model.compile("adam", "mse")
        small = shrink.rewrite(model, batch_size=60, allow="exact", validate=False)
        small.save(path)
    small.fit(*batch(120), 60, verbose=0)
    return allocated_bytes(figure="peak")


def after_evaluate_ran_out():
    model = known()
    try:
        model.test_on_batch(*batch(256))
    except tf.errors.ResourceExhaustedError:
        found = outcome(model, batch_size=2, validate=False)
    model.reset_metrics()  # would abort, since XLA has freed their sums
    return found


def with_a_hopeful_estimate():
    """The first plan runs out of memory under XLA, in a trial on the user's own variables."""
    honest, model = CostModel.demand, known()
    CostModel.demand = lambda self, found: int(0.45 * honest(self, found))
    model.train_on_batch(*batch(1))
    for variable in (*model.weights, *model.optimizer.variables[2:]):
        variable.assign(np.full(variable.shape, 7, "float32"))
    found = outcome(model, batch_size=128, passes="microbatch")
    shrink.strip(model)  # which would refuse freed weights
    del model
    gc.collect()
    return found


def batches_moved_near_the_limit():
    model = keras.Sequential([keras.Input((256,))])
    for _ in range(3):
        for layer in (layers.Dense(4096), layers.BatchNormalization(), layers.ReLU()):
            model.add(layer)
    model.add(layers.Dense(1))
    model.compile("sgd", "mse", jit_compile=False)
    x, y = np.zeros((2**14, 256), "float32"), np.zeros((2**14, 1), "float32")
    small = shrink.rewrite(model, batch_size=len(x), allow="exact", validate=False)
    small.fit(x, y, len(x), verbose=0)
    before = dry_gpu.counters()
    small.fit(x, y, len(x), verbose=0)
    moved = dry_gpu.counters() - before
    return (moved.bytes_to_card + moved.bytes_to_host) / (x.nbytes + y.nbytes)


def estimate_over_peak(name, budget):
    case = CASES[name](False)
    options = {"batch_size": case.batch_size, "reserve": 0, "validate": False}
    small = shrink.rewrite(case.model, budget, allow="exact", **options)
    small.fit(*case.batch(), case.batch_size, verbose=0)
    return shrink.report(small).to_dict()["after"]["peak_bytes"] / allocated_bytes(figure="peak")


def on_two_cards():
    strategy = tf.distribute.MirroredStrategy(cross_device_ops=tf.distribute.ReductionToOneDevice())
    with strategy.scope(), warnings.catch_warnings(action="error", category=shrink.ShrinkWarning):
        small = shrink.rewrite(known("auto"), batch_size=256, allow="exact", validate=False)
        small.optimizer.build(small.trainable_variables)
        # `fit` would ask the cards whether any data is left, and they compute nothing.
        halves = strategy.experimental_distribute_values_from_function(
            lambda _: tuple(map(tf.constant, batch(128)))
        )
    tf.function(lambda data: strategy.run(small.train_step, (data,)))(halves)
    peaks = [tf.config.experimental.get_memory_info(f"GPU:{n}")["peak"] for n in range(2)]
    return shrink.report(small).to_dict(), peaks


def from_the_host():
    """The float32 weights' bytes, and the card's peak from building the model to training it."""
    tf.config.experimental.reset_memory_stats("GPU:0")
    with keras.device("cpu"):
        stack = [layers.Dense(1024, "tanh") for _ in range(12)]
        model = keras.Sequential([keras.Input((4, 1024)), *stack])
        for layer in stack:
            layer.enable_lora(2)
        model.compile("adam", "mse")
    size = 4 * model.count_params()
    options = {"batch_size": 2, "reserve": 0, "passes": "int8", "verbose": False}
    small = shrink.rewrite(model, size * 3 // 4, **options, validate=False)
    small.fit(*np.ones((2, 2, 4, 1024), "float32"), verbose=0)
    devices = {v.value.device[-5:] for v in (*small.weights, *small.optimizer.variables[2:])}
    assert devices == {"GPU:0"}, devices
    assert small.trainable_weights[-1].value is model.trainable_weights[-1].value
    return size, tf.config.experimental.get_memory_info("GPU:0")["peak"]


def auto_after_running_out():
    """The cell is run again. Its first plan is too hopeful, so XLA frees the weights once more."""
    model = known()
    run_out(model)
    shrink.auto(validate=False)
    with pytest.raises(shrink.InputError, match="weights are gone"):
        model.train_on_batch(*batch(128))
    model = known()
    gc.collect()  # freeing a freed variable would abort

    honest, restore, restored = CostModel.demand, Checkpoint.restore, []

    def restore_and_look(checkpoint):
        restore(checkpoint)
        restored.append(is_known(model))
        CostModel.demand = honest

    CostModel.demand, Checkpoint.restore = lambda *_: 0, restore_and_look
    model.fit(*batch(256), batch_size=128, verbose=0)
    assert restored == [True]
    shrink.strip(model)  # which would refuse freed weights
