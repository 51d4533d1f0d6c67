"""Compares a model's training step with the same step under a schedule."""

import contextlib
import gc
import statistics

import keras
import numpy as np
import tensorflow as tf

from shrink.options import Options
from shrink.runtime.analysis.graph import Graph
from shrink.runtime.model import with_plan
from shrink.runtime.plan import Plan, Schedule

ROUNDING_MARGIN = 4  # times the typical rounding error of a sum


def scheduled(model, *blocks, conv_gradients=None, **schedule):
    order = tuple(node.name for node in Graph(model).nodes)
    return with_plan(
        model, Plan(Schedule(blocks, conv_gradients=conv_gradients, **schedule), order)
    )


def take_step(model, batch, optimizer, *, mode="graph", free_batch=False, **compile_arguments):
    """Each variable's change in one step, and the logs. The variables are then put back."""
    before = [variable.numpy().copy() for variable in model.variables]
    model.compile(optimizer, **compile_arguments)
    model.optimizer.build(model.trainable_variables)
    batch = tf.nest.map_structure(tf.constant, batch)
    step = model.train_step
    if mode != "eager":
        specs = tf.nest.map_structure(lambda t: tf.TensorSpec([None, *t.shape[1:]], t.dtype), batch)
        signature = [specs] if free_batch else None
        step = tf.function(step, signature, autograph=False, jit_compile=mode == "xla")
    logs = {name: float(value) for name, value in step(batch).items()}
    changes = {}
    for variable, value in zip(model.variables, before, strict=True):
        if variable.dtype.startswith("float"):
            changes[variable.path, id(variable)] = variable.numpy() - value
        variable.assign(value)
    return changes, logs


def assert_same_step(model, rewritten, batch, *, optimizer=None, tolerance=1e-4, **arguments):
    optimizer = optimizer or (lambda: keras.optimizers.SGD(1.0))
    arguments.setdefault("loss", "mse")
    expected, expected_logs = take_step(model, batch, optimizer(), **arguments)
    found, logs = take_step(rewritten, batch, optimizer(), **arguments)
    terms = max(np.size(array) for array in tf.nest.flatten(batch))
    assert_same_updates(model, expected, found, terms, tolerance)
    assert logs.keys() == expected_logs.keys()
    np.testing.assert_allclose(list(logs.values()), list(expected_logs.values()), rtol=1e-4)


def assert_same_updates(model, expected, found, terms, tolerance):
    """Each variable's update must be right to `tolerance` of its own size, but for rounding.

    An update is read as the difference of two stored values, and so is off by their spacing.
    A gradient is also a sum of about `terms` products, whose rounding errors grow as the root of
    their number, and do not shrink where the products cancel. The largest update in the same layer
    gives the products' size. Where all of a bias's gradient cancels, as before
    BatchNormalization, only noise is left, and the largest update in the model gives its size.
    """
    sizes = {key: np.abs(change).max() for key, change in expected.items()}
    largest = max(sizes.values())
    assert largest > 0
    rounding = ROUNDING_MARGIN * np.finfo("float32").eps * np.sqrt(terms)
    values = {(variable.path, id(variable)): variable for variable in model.variables}
    for key, change in expected.items():
        layer = key[0].rpartition("/")[0]
        beside = max(size for (path, _), size in sizes.items() if path.rpartition("/")[0] == layer)
        cancels = change.ndim == 1 and sizes[key] <= rounding * largest
        noise = rounding * (largest if cancels else beside)
        spacing = np.spacing(np.abs(values[key].numpy()) + np.abs(change))
        allowed = np.minimum(tolerance * sizes[key] + noise + spacing, tolerance * largest)
        assert np.all(np.abs(found[key] - change) <= allowed), key[0]


def random_batch(model, rows, seed=0, shape=None):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, *(shape or model.input_shape[1:]))).astype("float32")
    output = model.compute_output_shape(x.shape) if shape else (rows, *model.output_shape[1:])
    return x, rng.random(output, dtype="float32")


def training_peak(model, batch):
    model.optimizer.build(model.trainable_variables)
    batch = tf.nest.map_structure(tf.constant, batch)
    step = tf.function(model.train_step, autograph=False).get_concrete_function(batch)
    return peak_of(lambda: step(batch))


def peak_of(function, runs=5):
    """The allocator's measured peak over a call, above what was in use before it.

    On a busy CPU a thread can stall while the others run ahead, so this is the median of some runs.
    """
    peaks = []
    with holes_plugged():
        for _ in range(runs):
            resident = tf.config.experimental.get_memory_info("CPU:0")["current"]
            tf.config.experimental.reset_memory_stats("CPU:0")
            function()
            peaks.append(tf.config.experimental.get_memory_info("CPU:0")["peak"] - resident)
    return statistics.median(peaks)


def address_of(tensor):
    return np.asarray(memoryview(tf.convert_to_tensor(tensor))).ctypes.data


@contextlib.contextmanager
def holes_plugged():
    """The allocator pads a tensor to fill a hole, and earlier tests leave holes of any size."""

    def allocate(power):
        return tf.raw_ops.Empty(shape=[2**power], dtype=tf.uint8)

    gc.collect()
    plugs = []
    for power in range(26, 16, -1):
        free_end = address_of(allocate(28))
        for _ in range(64):
            plugs.append(allocate(power))
            if address_of(plugs[-1]) == free_end:
                plugs.pop()
                break
    yield


def fit_inference(model, path, budget, device="cpu", **options):
    from shrink.inference import planning  # it loads onnx

    return planning.fit_inference(model, path, budget, Options(device=device, **options))
