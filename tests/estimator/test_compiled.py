"""The models of a GPU. The recorded peaks come from benchmarks/measure.py."""

import keras
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

import shrink
from benchmarks.workloads import CASES
from shrink.estimator.allocators import heap_gaps
from shrink.estimator.profiles import profile_for
from shrink.estimator.program.nodes import Op, Value
from shrink.estimator.simulate import simulate
from shrink.estimator.trace import Buffer, MemoryTrace
from shrink.internals.deferred import deferred_weights

GPU = profile_for("gpu", jit_compile=True)
MATRIX = tf.TensorSpec((10_000, 10_000))
UNIT = 400_000_000  # the bytes of MATRIX


def units(function):
    traced = tf.function(function, jit_compile=True, autograph=False)
    return round(simulate(traced.get_concrete_function(MATRIX), GPU).peak_bytes / UNIT, 1)


def estimated(name, profile=GPU):
    with deferred_weights():
        case = CASES[name](False)
        model = case.model
        model.optimizer.build(model.trainable_variables)
    target = model.output_shape[1 : -1 if case.classes else None]
    batch = (
        tf.TensorSpec((case.batch_size, *model.input_shape[1:]), model.inputs[0].dtype),
        tf.TensorSpec((case.batch_size, *target), tf.int32 if case.classes else tf.float32),
    )
    step = tf.function(model.train_step, jit_compile=profile.xla).get_concrete_function(batch)
    simulation = simulate(step, profile)
    assert sum(simulation.parts.values()) == simulation.peak_bytes
    return simulation.peak_bytes


@pytest.mark.parametrize(
    ("name", "compiled_bytes"),
    [
        ("denoiser", 22_519_215_036),
        ("long_signal", 20_675_598_808),
        ("wide_autoencoder", 8_778_493_924),
        ("text_classifier", 5_630_270_528),
        ("volume_unet", 10_490_758_116),
        ("photograph", 143_333_760_036),
        ("long_attention", 52_457_457_080),
    ],
)
def test_a_training_step_is_within_five_percent_of_the_compiler(name, compiled_bytes):
    assert estimated(name) == pytest.approx(compiled_bytes, rel=0.05)


@pytest.mark.skipif(keras.__version__ < "3.16", reason="an older Keras has other graphs and peaks")
@pytest.mark.parametrize(
    ("name", "has_xla", "dry_bytes"),
    [
        ("dense_dropout", True, 3_515_217_664),  # concatenations are stored
        ("frame_predictor", True, 1_957_950_720),
        ("keyword_spotter", True, 8_664_781_056),  # a large broadcast is not read again
        ("heartbeat", True, 6_519_867_648),  # an average pooling's gradient
        ("video", False, 7_237_143_040),  # tensors in both layouts
        ("upscaler", False, 13_437_671_168),  # an input gradient's temporary
    ],
)
def test_a_training_step_is_not_below_its_peak_on_the_dry_gpu(name, has_xla, dry_bytes):
    assert 0.98 < estimated(name, profile_for("gpu", jit_compile=has_xla)) / dry_bytes < 1.07


def test_a_pooling_with_channels_first_is_not_below_its_peak_on_the_dry_gpu():
    first = {"data_format": "channels_first"}
    stack = [keras.Input((3, 128, 128))]
    for width, pool in zip((32, 64, 64), ("Max", "Max", "GlobalAverage"), strict=True):
        stack.append(keras.layers.Conv2D(width, 3, padding="same", activation="relu", **first))
        stack.append(getattr(keras.layers, f"{pool}Pooling2D")(**first))
    model = keras.Sequential([*stack, keras.layers.Dense(4)])
    model.compile("adam", "mse")
    assert 0.98 < shrink.estimate(model, batch_size=64, device="gpu").peak_bytes / 751e6 < 1.07


def test_what_fuses_into_a_reduction_is_never_stored():
    assert units(lambda x: tf.reduce_sum(tf.exp(x) * tf.square(x))) == 1


def test_a_library_call_needs_its_operands_stored():
    assert units(lambda x: tf.reduce_sum(tf.exp(x) @ x)) == 3


def test_a_barrier_keeps_recomputation_from_being_merged_away():
    def twice(x, fence):
        first = x @ x
        total = tf.reduce_sum(first @ x @ x @ x)
        again, total = fence(x, total)
        return tf.reduce_sum(again @ again * total)

    assert units(lambda x: twice(x, lambda *values: values)) == 4
    assert units(lambda x: twice(x, xla.optimization_barrier)) == 3


def test_kernels_that_share_a_small_input_have_their_results_at_once():
    def gated(x, other_gate):
        gate, first, second = x[:, :1] @ x[:1, :1], x @ x, tf.matmul(x, x, transpose_a=True)
        gates = gate, gate @ gate[:1] if other_gate else gate
        return [tf.reduce_sum((y * g) @ gate) for y, g in zip((first, second), gates, strict=True)]

    assert (units(lambda x: gated(x, True)), units(lambda x: gated(x, False))) == (3, 5)


def test_a_value_is_freed_after_a_barrier_that_was_the_last_to_read_it():
    def waiting(x):
        zero = xla.optimization_barrier(tf.reduce_sum(square := x @ x), square)[0]
        return tf.reduce_sum((x + zero) @ x)

    assert units(waiting) == 3


def test_a_barrier_drops_what_nothing_else_reads():
    assert units(lambda x: xla.optimization_barrier(tf.reduce_sum(x), x @ x)[0]) == 1


def test_a_variable_is_updated_in_place_even_inside_a_loop():
    with deferred_weights():
        weight = keras.Variable("zeros", MATRIX.shape).value

    def update(x):
        def block(i):
            rows = tf.range(10) + 10 * i
            weight.scatter_update(tf.IndexedSlices(tf.gather(weight, rows) - x[:10], rows))
            return (i + 1,)

        weight.assign_sub(x * 0.1)
        return tf.while_loop(lambda i: i < 1000, block, (0,), maximum_iterations=1000)

    assert units(update) == 2


def test_a_loop_adds_products_to_its_accumulator_in_place():
    def accumulate(x):
        def add(i, total):
            rows = xla.dynamic_slice(x, [i, 0], [10, 10_000])
            return i + 1, total + tf.matmul(rows, rows, transpose_a=True)

        return tf.while_loop(lambda i, _: i < 8, add, (0, tf.zeros_like(x)), maximum_iterations=8)

    assert units(accumulate) == 2


@pytest.mark.parametrize(("maker", "holes"), [("While", 0.5), ("MatMul", 0)])
def test_the_packing_of_tensors_that_a_loop_carries_counts_at_its_worst(maker, holes):
    value = Value((1,), "uint8", 1, Op(maker, "", [], []))
    lives = [(2, 0, 6), (2, 0, 1), (2, 6, 8), (1, 2, 8)]
    trace = MemoryTrace()
    trace.buffers = [
        Buffer(size * UNIT // 2, value, start=start, end=end, overwrites=((start, value),))
        for size, start, end in lives
    ]
    trace.now = 8
    assert heap_gaps(trace) == holes * UNIT


def test_a_thin_product_over_an_odd_length_copies_its_operands():
    def thin(length):
        return lambda x: tf.ones((64, length)) @ tf.reshape(x, (length, -1))

    assert (units(thin(50_000)), units(thin(25_000))) == (1, 2)
