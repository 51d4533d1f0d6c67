"""The executor's model, against TensorFlow's allocator."""

import dataclasses
import functools
import statistics

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from shrink.estimator.costs import cache_size
from shrink.estimator.profiles import profile_for
from shrink.estimator.simulate import simulate
from shrink.internals.deferred import deferred_weights
from shrink.worker import run_in_worker
from tests.helpers import holes_plugged, peak_of

CPU = profile_for("cpu", jit_compile=False)
ONE_THREAD = dataclasses.replace(CPU, threads=1)
MATRIX = tf.TensorSpec((1000, 1000))
UNIT = 4_000_000  # the bytes of MATRIX


def units(function, *specs, profile=ONE_THREAD):
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs or [MATRIX])
    return round(simulate(concrete, profile).peak_bytes / UNIT, 1)


def step_of(model, batch_size, loss="mse"):
    model.compile(optimizer="adam", loss=loss)
    model.optimizer.build(model.trainable_variables)
    shapes = model.input_shape, model.output_shape
    specs = tuple(tf.TensorSpec((batch_size, *shape[1:])) for shape in shapes)
    return tf.function(model.train_step).get_concrete_function(specs), specs


def convolutions():
    same = {"padding": "same", "activation": "relu"}
    stack = [layers.Conv2D(8, 3, **same), layers.MaxPooling2D(), layers.Conv2D(8, 3, **same)]
    return keras.Sequential([keras.Input((64, 64, 3)), *stack]), 256


def normalised():
    stack = [layers.Dense(256), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.5)]
    return keras.Sequential([keras.Input((16,)), *stack, layers.Dense(4)]), 16_384


def recurrent():
    return keras.Sequential([keras.Input((60, 8)), layers.LSTM(32), layers.Dense(1)]), 1024


def estimates_and_peaks():
    """Runs in a worker, since TensorFlow's threads are set once for a process."""
    tf.raw_ops.Empty(shape=[2**10, 2**20], dtype=tf.uint8)  # one region, as in conftest.py

    def peaks_of(build, runs):
        step, specs = step_of(*build())
        batch = tuple(tf.constant(np.ones(spec.shape, np.float32)) for spec in specs)
        step(batch)
        return [peak_of(lambda: step(batch), runs=1) for _ in range(runs)]

    def measure(build, traces, runs):
        simulation = simulate(step_of(*build())[0], CPU)
        resident = sum(simulation.parts[part] for part in ("weights", "batch"))
        peaks = [peak + resident for _ in range(traces) for peak in peaks_of(build, runs)]
        return simulation.peak_bytes, simulation.margin_bytes, peaks

    # Even on one thread, the order of the convolutions' gradients differs from trace to trace.
    samples = (convolutions, 11, 3), (normalised, 1, 11), (recurrent, 1, 11)
    return {build.__name__: measure(build, traces, runs) for build, traces, runs in samples}


@functools.cache
def measured_with(threads):
    environment = {"TF_NUM_INTEROP_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": "-1"}
    function = "tests.estimator.test_simulate:estimates_and_peaks"
    return run_in_worker(function, environment=environment)


@pytest.mark.parametrize(
    ("name", "threads", "lowest", "highest"),
    [
        ("convolutions", 1, 1.0, 1.08),
        pytest.param("convolutions", 2, 0.94, 1.08, marks=pytest.mark.slow),
        ("recurrent", 1, 1.0, 1.04),
        ("recurrent", 2, 1.0, 1.04),
        # Both are off by one activation of the five at the peak. With one thread the estimator
        # tries one order, which draws the dropout mask first, where TensorFlow draws it last.
        ("normalised", 1, 0.81, 1.04),
        ("normalised", 2, 0.98, 1.2),
    ],
)
def test_the_peak_is_near_what_the_allocator_reports(name, threads, lowest, highest):
    estimate, margin, peaks = measured_with(threads)[name]
    # Racing threads move the peak from run to run, and the estimate is for an unlucky run.
    assert lowest < estimate / statistics.median(peaks)
    assert estimate / max(peaks) < highest
    assert estimate + margin >= statistics.median(peaks)


def test_a_model_too_big_to_build_is_split_into_parts_that_sum_to_the_peak():
    with deferred_weights():
        wide = layers.Dense(100_000, name="wide")
        model = keras.Sequential([keras.Input((100_000,)), wide, layers.Dense(4)])
        step, _ = step_of(model, 8)
    roles = {id(variable.value.handle): "optimizer" for variable in model.optimizer.variables}
    simulation = simulate(step, CPU, roles=roles, layers=["wide"])
    weights = 4 * model.count_params()
    assert simulation.parts["weights"] == pytest.approx(weights, abs=100)
    assert simulation.parts["optimizer"] == pytest.approx(2 * weights, abs=100)
    assert simulation.parts["gradients"] >= weights * 0.99
    assert simulation.parts["batch"] == 8 * 4 * (100_000 + 4)
    assert sum(simulation.parts.values()) == simulation.peak_bytes == max(simulation.timeline)
    assert simulation.live[0].shape == (100_000, 100_000)
    sizes = [tensor.bytes for tensor in simulation.live]
    assert sizes == sorted(sizes, reverse=True)


def test_live_tensors_name_their_layer():
    stack = [layers.Dense(4096, name="first_1"), layers.Dense(1, name="second")]
    step, _ = step_of(keras.Sequential([keras.Input((2,)), *stack]), 4096)
    largest = simulate(step, CPU, layers=["first_1", "second"]).live[:2]
    assert {(tensor.layer, tensor.part) for tensor in largest} == {
        ("first_1", "activations"),
        ("second", "gradients"),
    }


def test_pointwise_operations_reuse_a_buffer_that_nothing_else_holds():
    assert units(lambda x: tf.tanh(tf.reshape(tf.exp(x) + 1, [-1]))) == 2


def test_equal_operations_are_merged_and_unused_ones_dropped():
    assert units(lambda x: (x @ x, x @ x, tf.exp(x))[:2]) == 2


def test_a_control_dependency_holds_an_operation_back():
    def ordered(x):
        first = tf.reduce_sum(tf.tile(x, [4, 1]))
        with tf.control_dependencies([first]):
            return first + tf.reduce_sum(tf.tile(x, [1, 4]))

    def racing(x):
        return tf.reduce_sum(tf.tile(x, [4, 1])) + tf.reduce_sum(tf.tile(x, [1, 4]))

    two_threads = dataclasses.replace(CPU, threads=2)
    assert units(ordered, profile=two_threads) == 5
    assert units(racing, profile=two_threads) == 9


def repeat(body, initial, trips):
    return tf.while_loop(
        lambda i, _: i < trips,
        lambda i, x: (i + 1, body(i, x)),
        (0, initial),
        parallel_iterations=1,
    )[1]


def test_a_loop_takes_the_memory_of_one_trip_and_the_time_of_all():
    def trace(trips):
        function = tf.function(lambda x: repeat(lambda _, y: y @ x, x, trips), autograph=False)
        return simulate(function.get_concrete_function(MATRIX), ONE_THREAD)

    short, long = trace(5), trace(50)
    assert short.peak_bytes == long.peak_bytes == pytest.approx(3 * UNIT, rel=0.01)
    assert long.seconds == pytest.approx(10 * short.seconds, rel=0.01)


def test_a_differentiated_loop_keeps_a_tensor_for_each_trip():
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = repeat(lambda _, y: tf.tanh(y), x, 20)
        return tape.gradient(y, x)

    assert 21 <= units(gradient) <= 25


def test_a_carried_tensor_is_updated_in_place():
    def fill(x):
        return repeat(lambda i, y: tf.tensor_scatter_nd_update(y, [[i]], x[:1]), tf.exp(x), 9)

    assert units(fill) == 2


def test_calls_and_the_costlier_branch_count():
    inner = tf.function(lambda x: tf.reduce_sum(tf.tile(x, [3, 1])))
    assert units(lambda x: tf.cond(x[0, 0] > 0, lambda: x[0, 1], lambda: inner(x))) == 4


def test_a_shape_that_depends_on_the_data_is_taken_at_its_largest():
    assert units(lambda x: tf.boolean_mask(x, x[:, 0] > 0)) == 2


def test_a_shape_that_tensorflow_leaves_open_is_worked_out():
    @tf.function(input_signature=[tf.TensorSpec((None, None))], autograph=False)
    def grow(x):
        return tf.tile(x, tf.stack([tf.shape(x)[0] // 250, 1]))

    assert units(lambda x: grow(x)) == 5


def test_an_operation_waits_for_what_its_constants_wait_for():
    def in_turn(x):
        sums = []
        for source in (x, x[::-1]):
            with tf.control_dependencies(sums):
                sums.append(tf.reduce_sum(tf.tile(source, [4, 1])))
        return sums

    assert units(in_turn, profile=dataclasses.replace(CPU, threads=2)) == 6


@pytest.mark.parametrize(("width", "expected"), [(1024, 1), (1000, 1.5)])
def test_a_run_of_aligned_rows_shares_the_buffer(width, expected):
    def upper_half(x):
        return tf.reduce_sum(tf.slice(x, [0, 0], [500, width]))

    x = tf.ones((1000, width))
    function = tf.function(upper_half, autograph=False).get_concrete_function(x)
    assert units(upper_half, tf.TensorSpec(x.shape)) == expected
    assert round(1 + peak_of(lambda: function(x)) / UNIT) == round(expected + 0.1)


def test_a_volumes_scratch_is_that_of_this_processor():
    x = tf.ones((256, 16, 16, 16, 8))

    def gradient(x):
        return tf.raw_ops.Conv3DBackpropFilterV2(
            input=x, filter_sizes=(1, 1, 1, 8, 8), out_backprop=x, strides=[1] * 5, padding="VALID"
        )

    function = tf.function(gradient, autograph=False).get_concrete_function(x)
    estimated = simulate(function, CPU).parts["scratch"]
    assert peak_of(lambda: function(x)) == pytest.approx(estimated, rel=0.05, abs=2_000_000)


def test_holes_in_the_allocator_do_not_change_the_cache_size_found():
    def allocate(size):
        return tf.raw_ops.Empty(shape=[int(size)], dtype=tf.uint8)

    with holes_plugged():
        expected = cache_size.working_set_3d.__wrapped__()
        sizes = [cache_size._buffer_bytes(filters) for filters in cache_size._FILTERS]
        held = [allocate(times * size) for size in sizes for times in (1.2, 3, 1.5, 3) * 3]
        del held[::2]
        found = cache_size.working_set_3d.__wrapped__()
    assert found == pytest.approx(expected, rel=0.035)  # the probes are 3% apart


def test_a_lists_earlier_elements_are_there_all_through_the_last_trip():
    def collect(x):
        def trip(i, rows):
            large = tf.tile(x + tf.cast(i, x.dtype), [6, 1])
            return i + 1, rows.write(i, x * tf.reduce_sum(large))

        rows = tf.TensorArray(x.dtype, 4, element_shape=x.shape)
        return tf.while_loop(lambda i, _: i < 4, trip, (0, rows), parallel_iterations=1)[1].read(0)

    assert units(collect) == 1 + 3 + 1 + 6
