"""The estimator's short cuts must give the graph that TensorFlow and Keras would."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from shrink.estimator.profiles import profile_for
from shrink.estimator.simulate import simulate
from shrink.estimator.tracer import trace_for
from shrink.internals import tf_building
from shrink.internals.tf_api import traced_graph
from shrink.runtime.optimizers import CompactAdam

WITHOUT_XLA, WITH_XLA = (profile_for("gpu", jit_compile=xla) for xla in (False, True))
IMAGES = (tf.TensorSpec((4, 8, 8, 3)), tf.TensorSpec((4,), tf.int32))


def _is_numbered(key, value):
    return value.HasField("func") or key in ("_gradient_op_type", "_user_specified_name")


def structure(graph):
    """Each operation with its attributes, its shapes and the positions of what it waits for."""
    # TensorFlow converts some arguments twice, and leaves the first constant unused.
    ops = [op for op in graph.get_operations() if op.type != "Const" or op.outputs[0].consumers()]
    place = {op: index for index, op in enumerate(ops)}
    return [
        (
            op.type,
            {key: value for key, value in op.node_def.attr.items() if not _is_numbered(key, value)},
            [str(tensor.shape) for tensor in op.outputs],
            [(place[tensor.op], tensor.value_index) for tensor in op.inputs],
            sorted(place[other] for other in op.control_inputs),
            [
                structure(traced_graph(op, value.func.name))
                for _, value in sorted(op.node_def.attr.items())
                if value.HasField("func")
            ],
        )
        for op in ops
    ]


def built(optimizer, *middle):
    model = keras.Sequential([keras.Input((8, 8, 3)), *middle, layers.Flatten(), layers.Dense(5)])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.optimizer.build(model.trainable_variables)
    return model


def plainly(model, jit_compile=False):
    step = tf.function(
        lambda batch: model.train_step(batch), autograph=False, jit_compile=jit_compile
    )
    return step.get_concrete_function(IMAGES)


def test_recipes_give_the_same_graph_with_the_same_names():
    def block():
        return layers.Conv2D(3, 3, padding="same"), layers.BatchNormalization(), layers.Dropout(0.5)

    scaling = layers.Normalization(mean=[1, 2, 3], variance=[1, 2, 3])  # it holds eager tensors
    model = built(
        "sgd", scaling, *block(), *block(), layers.Reshape((8, 24)), layers.GRU(4, use_cudnn=False)
    )
    usual = plainly(model).graph
    with tf_building.reusing_recipes():
        quick = [plainly(model).graph for _ in range(2)][-1]  # the second knows every recipe
    assert structure(quick) == structure(usual)
    own = [[op.name for op in g.get_operations() if op.type != "Const"] for g in (usual, quick)]
    assert own[0] == own[1]


def test_values_that_compare_equal_get_recipes_of_their_own():
    values = [
        1,
        True,
        1.0,
        0.0,
        -0.0,
        np.int64(1),
        np.float16(1),
        [1],
        (1.0,),
        np.ones(1),
        "1",
        b"2",
    ]

    def constants():
        return [(tf.constant(value), tf.raw_ops.Identity(input=value)) for value in 2 * values]

    usual = tf.function(constants, autograph=False).get_concrete_function().graph
    assert structure(trace_for(WITHOUT_XLA, constants).graph) == structure(usual)


def test_a_recipe_still_refuses_shapes_that_do_not_match():
    with pytest.raises(ValueError, match="Dimensions must be equal"):
        trace_for(WITH_XLA, lambda a, b: (a + a) + b, tf.TensorSpec((3,)), tf.TensorSpec((4,)))


@pytest.mark.parametrize(
    "make",
    [
        *(
            getattr(keras.optimizers, n)
            for n in ["Adadelta", "Adagrad", "Adamax", "AdamW", "Lion", "Nadam"]
        ),
        lambda: keras.optimizers.Adam(amsgrad=True),
        lambda: keras.optimizers.SGD(momentum=0.9, nesterov=True),
        lambda: keras.optimizers.RMSprop(momentum=0.5, centered=True),
        keras.optimizers.Adafactor,  # its update depends on the rank
        CompactAdam,
    ],
)
def test_copied_updates_are_those_that_the_optimizer_traces(make):
    weights = [keras.Variable(np.ones(shape, "float32")) for shape in 2 * [(64, 64), (7,), (1, 3)]]
    optimizer, specs = make(), [tf.TensorSpec(weight.shape) for weight in weights]
    optimizer.build(weights)

    def update(gradients):
        optimizer.apply(gradients, weights)

    usual = tf.function(update, autograph=False).get_concrete_function(specs)
    quick = trace_for(WITHOUT_XLA, update, specs)
    assert structure(quick.graph) == structure(usual.graph)
    assert list(map(id, quick.captured_inputs)) == list(map(id, usual.captured_inputs))


def test_under_xla_the_updates_share_their_scalars_and_the_peak_stays():
    model = built("adam", *(layers.Dense(8) for _ in range(4)))
    usual = plainly(model, jit_compile=True)
    quick = trace_for(WITH_XLA, model.train_step, IMAGES, jit_compile=True)
    assert [op.type for op in quick.graph.get_operations()].count("Pow") == 2
    peaks = [simulate(function, WITH_XLA).peak_bytes for function in (usual, quick)]
    assert peaks[0] == pytest.approx(peaks[1], abs=64)


def test_a_variable_that_the_first_trace_makes_is_initialized():
    made = []

    def lazy(x):
        made[:] = made or [tf.Variable(3.0)]
        return x * made[0]

    traced = trace_for(WITH_XLA, lazy, tf.TensorSpec(()))
    assert made[0].numpy() == 3 and len(traced.captured_inputs) == 1


def test_a_weight_shaped_like_a_bias_is_no_pattern_for_the_others():
    model = built("rmsprop", layers.Conv2D(1, 1), layers.Conv2D(4, 1), layers.Conv2D(3, 3))
    copied = simulate(trace_for(WITHOUT_XLA, model.train_step, IMAGES), WITHOUT_XLA)
    assert copied.peak_bytes == simulate(plainly(model), WITHOUT_XLA).peak_bytes
