"""Rewritten models on two devices and on two workers. Each needs processes of its own."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import shrink
from shrink.worker import NO_GPU, run_in_worker

BATCH = 16


def convolutions(depth=3):
    stack = [layers.Conv1D(16, 3, padding="same", activation="tanh") for _ in range(depth)]
    return [keras.Input((512, 2)), *stack, layers.GlobalAveragePooling1D(), layers.Dense(2)]


def flattened():
    return [*convolutions(2)[:-2], layers.Flatten(), layers.Dense(2)]


def recurrent():
    return [keras.Input((128, 2)), layers.LSTM(32), layers.Dense(2)]


def wide():
    return [keras.Input((700,)), layers.Dense(700, "tanh"), layers.Dense(2)]


def frozen():
    base = [layers.Dense(700, "tanh", trainable=False) for _ in range(4)]
    return [keras.Input((700,)), *base, layers.Dense(2)]


# The layers that each pass is tried on, and the share of their peak that it has to reach.
EXACT = {
    "microbatch": (convolutions, 0.6),
    "tile": (convolutions, 0.6),
    "recompute": (lambda: convolutions(9), 0.9),
    "chunk": (recurrent, 0.6),
}
LOSSY = {
    "optimizer-state": (wide, 0.8),
    "low-rank": (wide, 0.4),
    "early-pool": (flattened, 0.7),
    "float16": (convolutions, 0.95),
    "int8": (frozen, 0.8),
}


def build(make_layers):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(make_layers())
    model.compile(keras.optimizers.Adam(epsilon=1e-3), "mse", metrics=["mae"])
    return model


def rewrite(model, name, share, **options):
    options |= {"batch_size": BATCH, "device": "gpu"}  # a CPU's scratch would dwarf these models
    budget = int(shrink.estimate(model, **options).peak_bytes * share)
    return shrink.rewrite(
        model, budget, passes=[name], reserve=0, validate=False, verbose=False, **options
    )


def train(model, rows=BATCH + 6):
    """A whole batch and a short one. Returns plain data."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, *model.input_shape[1:])).astype("float32")
    y = random.normal(size=(rows, 2)).astype("float32")
    before = model.get_weights()
    history = model.fit(x, y, BATCH, shuffle=False, validation_data=(x, y), verbose=0).history
    changes = [new - old for new, old in zip(model.get_weights(), before, strict=True)]
    return {
        "change": np.concatenate([change.ravel() for change in changes]),
        "history": np.array([history[name] for name in sorted(history)]),
        "outputs": model.predict(x[:7], verbose=0),
    }


def assert_close(ours, theirs):
    for name, expected in theirs.items():
        assert np.linalg.norm(ours[name] - expected) < 1e-3 * np.linalg.norm(expected), name


def passes_of(model):
    return [applied["name"] for applied in shrink.report(model).to_dict()["passes"]]


def on_two_devices(passes):
    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    strategy, found = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), {}
    for name, (make_layers, share) in passes.items():
        with strategy.scope():
            small = rewrite(build(make_layers), name, share)
        found[name] = {"passes": passes_of(small), "run": train(small)}
        found[name]["mirrored"] = all(
            isinstance(variable.value, tf.distribute.DistributedValues)
            for variable in (*small.weights, *small.optimizer.variables)
        )
    return strategy, found


def train_lossy_passes():
    return on_two_devices(LOSSY)[1]


def use_two_devices(folder):
    strategy, found = on_two_devices(EXACT)
    rewrite(build(convolutions), "microbatch", 0.6, replicas=2).save(folder / "small.keras")
    with strategy.scope():
        loaded = shrink.load(folder / "small.keras")
    found["loaded"] = train(loaded)
    found["one row"] = train(loaded, rows=BATCH + 1)
    return found


@pytest.fixture(scope="module")
def two_devices(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    return run_in_worker("tests.test_distribute:use_two_devices", folder, environment=NO_GPU)


@pytest.fixture(scope="module")
def lossy():
    return run_in_worker("tests.test_distribute:train_lossy_passes", environment=NO_GPU)


@pytest.fixture(scope="module")
def one_device():
    return train(build(convolutions))


@pytest.mark.parametrize("name", EXACT)
def test_two_replicas_take_the_step_that_plain_keras_takes_on_one(two_devices, name):
    assert two_devices[name]["passes"] == [name] and two_devices[name]["mirrored"]
    assert_close(two_devices[name]["run"], train(build(EXACT[name][0])))


@pytest.mark.parametrize("name", LOSSY)
@pytest.mark.slow
def test_a_lossy_pass_trains_on_two_replicas(lossy, name):
    assert lossy[name]["passes"] == [name] and lossy[name]["mirrored"]
    run = lossy[name]["run"]
    assert np.isfinite(run["history"]).all() and np.abs(run["change"]).max() > 0


def test_a_model_planned_for_two_replicas_trains_where_it_is_loaded(two_devices, one_device):
    assert_close(two_devices["loaded"], one_device)


def test_a_last_batch_that_leaves_one_replica_without_rows_does_no_harm(two_devices):
    assert all(np.isfinite(values).all() for values in two_devices["one row"].values())


def test_the_budget_is_for_one_device_and_the_batch_for_all():
    model = build(convolutions)
    shared = shrink.estimate(model, batch_size=64, replicas=4, device="cpu")
    assert shared.peak_bytes == pytest.approx(
        shrink.estimate(model, batch_size=16, device="cpu").peak_bytes, rel=0.05
    )


def work():
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        small = rewrite(build(convolutions), "microbatch", 0.6)
    run = train(small)
    traced = tf.function(lambda batch: small.distribute_strategy.run(small.train_step, (batch,)))
    graph = traced.get_concrete_function((tf.ones((8, 512, 2)), tf.ones((8, 2)))).graph
    definition = graph.as_graph_def()
    nested = [node.op for function in definition.library.function for node in function.node_def]
    return run, [node.op for node in definition.node], nested


@pytest.mark.slow
def test_two_workers_take_the_same_step_and_reduce_outside_the_loop(one_device):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]}

    def start(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        environment = NO_GPU | {"TF_CONFIG": config}
        return run_in_worker("tests.test_distribute:work", environment=environment)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(start, range(2)))
    for run, outer, nested in results:
        assert_close(run, one_device)
        assert any("While" in op for op in outer) and any("Collective" in op for op in outer)
        assert not any("Collective" in op for op in nested)
