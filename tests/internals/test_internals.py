"""Each private API that shrink leans on, so that a new Keras or TensorFlow fails here first."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.eager import context

from shrink.internals import (
    deferred,
    hub,
    inlining,
    keras_api,
    keras_calls,
    keras_copies,
    keras_fit,
    keras_hooks,
    keras_io,
    keras_pickle,
    keras_updates,
    patching,
    tf_api,
    tf_building,
    tf_graphs,
    tf_ops,
    tf_tracing,
)
from tests.helpers import address_of

X = tf.ones((2, 3))


def small_model():
    return keras.Sequential([keras.Input((3,)), layers.Dense(2, "softmax", name="only")])


@pytest.fixture
def model():
    return small_model()


def test_deferred_weights_take_no_memory_until_they_are_needed():
    with deferred.deferred_weights():
        first, second = (keras.Variable(keras.initializers.Ones(), (5000,)) for _ in range(2))
        assert deferred.is_deferring()
    assert not deferred.is_deferring()
    assert not deferred.has_value(first) and not keras_api.same_storage(first, second)
    (optimizer := keras.optimizers.SGD(0.0)).build([first])
    deferred.materialize([first])
    optimizer.apply([tf.ones(5000)], [first])
    keras_api.share_storage(second, first)
    assert keras_api.storage_of(second) is keras_api.storage_of(first)
    assert second.numpy().sum() == 5000
    with deferred.lazy_weights():
        assert keras.Variable(keras.initializers.Ones(), (5000,)).numpy().sum() == 5000


def test_a_model_is_pickled_by_its_state(model, tmp_path):
    model.compile("adam", "mse")
    model.train_on_batch(X, X[:, :2])
    copy = keras_pickle.loads(keras_pickle.dumps(model, tmp_path / "values"))
    assert copy.train_function is None and not copy.optimizer.built
    assert copy.get_config() == model.get_config()
    np.testing.assert_array_equal(copy(X), model(X))
    copy.layers[0].alias = copy.layers[0].kernel  # which its tracker must know already
    assert len(keras_api.own_variables(copy.layers[0])) == 2


def test_attributes_are_overridden_unseen_by_keras_and_put_back(model):
    (layer,) = model.layers
    extra = keras.Variable(np.ones(2, "float32"))
    with pytest.raises(KeyError), patching.overriding(layer, units=5, extra=extra):
        assert layer.units == 5 and layer.extra is extra and len(layer.weights) == 2
        raise KeyError
    assert layer.units == 2 and not hasattr(layer, "extra")
    with patching.overriding(layers.Dense, call=lambda self, x: -x):
        np.testing.assert_array_equal(layer.call(X), -X)
    assert layer.call(X).shape == (2, 2)


def test_a_graph_can_be_read(model):
    ((layer, arguments, _, results),) = keras_api.layer_calls(model)
    assert isinstance(keras_api.functional(model), keras_api.Functional)
    assert keras_api.is_stock_graph(model) and keras_api.all_layers(model)[-1] is layer
    assert arguments[0] is model.inputs[0] and results[0] is model.outputs[0]
    assert keras_api.origin_of(results[0]) == (layer, arguments, {}, 0)
    assert keras_api.standardize_inputs(model, np.ones((2, 3)))[0].dtype == tf.float32
    assert tuple(keras_api.built_shape(layer)) == (None, 3)
    keras_io.name_operation(results[0], "renamed")
    assert layer.name == "renamed"


def test_a_copy_shares_layers_and_has_its_own_flag(model):
    clone = keras_api.shallow_copy(model, keras.Sequential)
    keras_api.set_own_trainable(clone, False)
    assert clone.layers == model.layers and not clone.trainable and clone.layers[0].trainable
    assert keras_api.sources_of(clone) == [model]
    assert keras_api.unpickler(keras.Model)(*model.__reduce__()[1]).name == model.name


def test_a_stateless_scope_hides_a_variable():
    variable = keras.Variable(1.0)
    with keras.StatelessScope([(variable, 2.0)]) as scope:
        assert keras_api.current_value(variable) == 2 and keras_api.stateless_scope() is scope
    assert keras_api.current_value(variable) == 1 and keras_api.stateless_scope() is None


def test_a_layer_shows_how_it_was_made(model):
    class Untold(keras.Model):
        def call(self, x):
            assert self.gain.dtype == "float16" and keras_api.stored_dtype(self.gain) == "float32"
            return self.inner(x)

    untold = Untold(dtype="mixed_float16")
    untold.inner, untold.gain = model, untold.add_weight(shape=())
    untold(X)
    assert [id(variable) for variable in keras_api.own_variables(untold)] == [id(untold.gain)]
    assert keras_api.takes_training(model) and not keras_api.takes_training(untold)
    with keras.RematScope(mode="full"):
        layer = layers.Dense(1)
    assert (keras_api.remat_mode(layer), keras_api.remat_mode(model)) == ("full", None)


def test_auxiliary_losses_pile_up_within_a_call_and_name_their_layer():
    layer = layers.ActivityRegularization(l1=1)
    with keras_api.inside_a_call():
        layer(X), layer(X)
    assert len(layer.losses) == 2
    keras_api.clear_losses(layer)
    assert not layer.losses
    with keras.StatelessScope(collect_losses=True) as scope:
        layer(X)
        assert keras_api.added_loss(layer, scope.losses[0])


def test_masks_and_logits_ride_on_tensors(model):
    assert keras_api.mask_of(layers.Masking()(X)).numpy().all()
    x, hidden = tf.constant([[[1.0], [3.0]]]), tf.constant([[0.0, 50.0]])
    keras_api.set_mask(x, tf.constant([[True, False]]))
    assert layers.GlobalAveragePooling1D()(x) == 1
    assert keras_api.logits_of(model(X)).shape == (2, 2)
    keras_api.set_logits(even := tf.constant([[0.5, 0.5]]), hidden)
    assert keras.losses.sparse_categorical_crossentropy(tf.zeros(1), even) == 50


def test_what_compile_was_given_can_be_read_and_used(model):
    assert keras_fit.compile_arguments(model) == {}
    model.compile("sgd", "mse", metrics=["mae"])
    ones, zeros = tf.ones((2, 2)), tf.zeros((2, 2))
    assert keras_fit.compile_arguments(model)["loss"] == "mse"
    with keras_fit.sparing_loss_and_metrics(model):
        assert model.test_on_batch(X, ones, return_dict=True).keys() == {"loss", "mae"}
    assert not keras_fit.compiled_metrics(model).built and not keras_fit.compiled_loss(model).built
    model.reset_metrics()
    assert keras_fit.compiled_loss(model)(2 * ones, zeros) == 4
    assert isinstance(keras_fit.resolved_losses(model)[0], keras.Loss)
    keras_fit.compiled_metrics(model).update_state(ones, zeros)
    keras_fit.track_loss(model, keras_fit.auxiliary_term(model, tf.constant([1.0, 2.0])), 2)
    assert model.get_metrics_result() == {"loss": 3, "mae": 1}
    metric = keras.metrics.MeanMetricWrapper(keras.losses.huber, delta=0.5)
    assert keras_fit.wrapped_function(metric) == (keras.losses.huber, {"delta": 0.5})
    keras_fit.forget_compile(model)
    model.compile("sgd")
    assert keras_fit.compiled_loss(model) is None and [m.name for m in model.metrics] == ["loss"]


def test_attention_and_recurrence_run_in_parts():
    x = tf.random.normal((2, 5, 3))
    attention, lstm = layers.MultiHeadAttention(1, 4), layers.LSTM(2)
    expected, last = attention(x, x), lstm(x)
    projected = [getattr(attention, f"{name}_dense")(x) for name in ("query", "key", "value")]
    found = attention.output_dense(keras_api.attend(attention, *projected, None, False))
    np.testing.assert_allclose(found, expected, atol=1e-6)
    states = keras_api.run_recurrence(lstm, x[:, :2], lstm.get_initial_state(2), None, False)[2]
    found = keras_api.run_recurrence(lstm, x[:, 2:], states, None, False)[0]
    np.testing.assert_allclose(found, last, atol=1e-6)


def test_a_recurrent_layer_can_be_traced_with_or_without_cudnn():
    lstm = layers.LSTM(2, use_cudnn=True)
    lstm.build((None, 5, 3))
    for available in (True, False):
        with keras_api.cudnn(available, lstm):
            traced = tf.function(lambda x: lstm(x)).get_concrete_function(tf.ones((2, 5, 3)))
            assert keras_api.may_use_cudnn(lstm) is available
        assert ("CudnnRNNV3" in [op.type for op in traced.graph.get_operations()]) is available
    assert lstm.use_cudnn is True and lstm.supports_jit
    assert tf_api.is_started() and not tf_api.is_deterministic()


def test_xla_has_a_barrier_and_an_update():
    @tf.function(jit_compile=True)
    def compiled(x):
        assert tf_api.tracing_for_xla()
        (x,) = tf_api.xla_barrier([x])
        return tf_api.xla_update_slice(x, tf.zeros((1, 3)), tf.constant([1, 0]))

    assert compiled(X).numpy().sum(axis=1).tolist() == [3, 0] and not tf_api.tracing_for_xla()


def test_a_tape_takes_a_gradient_of_our_own():
    with tf.GradientTape() as tape:
        tape.watch(X)
        with tf_api.unrecorded():
            y = X * 2
        assert tf_api.is_watched(X) and not tf_api.is_watched(y)
        tf_api.record_gradient([y], [X], lambda gradient: [7 * gradient])
    assert tape.gradient(y, X)[0, 0] == 7


def test_a_new_tape_works_where_the_others_are_stopped():
    with tf_api.unrecorded(), tf_api.recording(), tf.GradientTape() as tape:
        tape.watch(X)
        y = 3 * X
    assert tape.gradient(y, X)[0, 0] == 3


def test_a_function_can_be_called_past_its_cache():
    @tf.function
    def inner(x):
        return x if x[0, 0] > 0 else -x  # which takes AutoGraph

    compiled = tf.function(lambda x: 2 * x, jit_compile=True)
    with inlining.inlining_functions():
        assert tf.function(lambda x: compiled(inner(x)), autograph=False)(-X)[0, 0] == 2
    assert inner.experimental_get_tracing_count() == compiled.experimental_get_tracing_count() == 0


def test_an_operation_can_be_replaced_or_run_by_its_name():
    with tf_graphs.replacing_results(lambda op: op.inputs[0] + 1 if op.type == "Sin" else None):
        traced = tf.function(lambda x: tf.sin(x), autograph=False).get_concrete_function(X)
    assert traced(X)[0, 0] == 2
    assert tf_graphs.run_kernel("Neg", [X], {"T": tf.float32.as_datatype_enum}, 1)[0][0, 0] == -1


def test_traces_and_handles_can_be_read():
    inner = tf.function(lambda x: tf.sin(x))
    graph = tf.function(lambda x: inner(x)).get_concrete_function(X).graph
    (call,) = (op for op in graph.get_operations() if "Call" in op.type)
    by_name = tf_api.traced_graph(call, call.get_attr("f").name)
    assert "Sin" in [op.type for op in by_name.get_operations()]
    with graph.as_default():
        tf.while_loop(lambda x: x[0, 0] < 3, lambda x: [x + 1], graph.inputs[:1])
        (loop,) = (op for op in graph.get_operations() if "While" in op.type)
        tf_api.serialize_loop(loop)
        assert loop.get_attr("parallel_iterations") == 1
        assert tf_api.folded(tf.shape(graph.inputs[0])[1] ** 2) == 9
        assert tf_api.folded(graph.inputs[0]) is None
    variable = tf.Variable(np.zeros((2, 3), np.float16))
    assert tf_graphs.handle_contents(variable.handle) == ((2, 3), tf.float16)
    assert tf_graphs.handle_contents(X) is None
    assert tf_api.is_stateful("RandomUniform") and not tf_api.is_stateful("Sin")
    assert tf_api.uses_onednn() is False  # conftest.py turns it off


def test_an_optimizer_shows_its_state_and_hands_on_its_settings(model):
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    original = keras.optimizers.AdamW(schedule)
    original.exclude_from_weight_decay(var_names=["bias"])
    clone, other = keras_fit.copy_optimizer_settings(original), keras.optimizers.AdamW()
    keras_fit.copy_decay_exclusions(original, other)
    kernel, bias = model.weights
    for optimizer in (clone, other):
        optimizer.build(model.weights)
        assert keras_fit.decays(optimizer, kernel) and not keras_fit.decays(optimizer, bias)
    assert keras_fit.learning_rate_setting(clone) is schedule
    assert keras_fit.plain_settings(clone)["beta_2"] == 0.999
    assert keras_fit.optimized_variables(clone)[keras_fit.variable_index(clone, bias)] is bias
    assert keras_fit.stock_slot(clone, kernel, "velocity").shape == kernel.shape
    assert not keras_fit.has_several_workers(keras_fit.optimizer_strategy(clone))
    (nadam := keras.optimizers.Nadam()).build(model.weights)
    assert keras_io.momentum_product(nadam).numpy() == 1


def test_batches_are_made_and_joined_as_keras_does():
    assert tf_api.declared_batch_size(tf.data.Dataset.range(9).batch(4)) == 4
    with keras_fit.keras_batches(np.ones((5, 2)), 2) as (batches, count):
        assert count == 3 and keras_fit.concatenate_like_keras(list(batches)).shape == (5, 2)


def test_the_methods_that_are_repaired_for_replicas_still_exist():
    for name in ("_maybe_symbolic_build", "_make_function"):
        ours, theirs = (getattr(cls, name) for cls in (keras_fit.ReplicaRepairs, keras.Model))
        assert list(inspect.signature(ours).parameters) == list(
            inspect.signature(theirs).parameters
        )


def test_a_model_is_rebuilt_from_its_config_and_weights(model, tmp_path):
    model.save_weights(tmp_path / "m.weights.h5")
    clone = keras_io.deserialize_model(keras.saving.serialize_keras_object(model), {}, False)
    with (tmp_path / "m.weights.h5").open("rb") as file:
        keras_io.load_state(clone, file, None)
    np.testing.assert_array_equal(clone(X), model(X))
    config = layers.Lambda(lambda x: x).get_config()
    with keras_io.safe_mode(True), pytest.raises(ValueError, match="Lambda"):
        layers.Lambda.from_config(config)
    assert keras_io.operation("Absolute", {})(-X)[0, 0] == 1
    assert issubclass(keras_io.application_layer("LayerScale"), keras.Layer)


def test_a_graphs_custom_gradients_can_be_traced_and_forgotten():
    doubled = tf.custom_gradient(lambda x: (x, lambda dy: 2 * dy))
    graph = tf.function(doubled, autograph=False).get_concrete_function(tf.TensorSpec(())).graph
    (op,) = filter(tf_api.has_custom_gradient, graph.get_operations())
    incoming, found = tf_api.trace_custom_gradient(op)
    assert found[-1].op.type == "Mul" and found[-1].op.inputs[1] is incoming[0]
    with graph.as_default():
        assert tf.gradients(graph.outputs, graph.inputs)[0] is not None
        tf_graphs.forget_custom_gradients(graph)
        with pytest.raises(LookupError):
            tf.gradients(graph.outputs, graph.inputs)


def test_buffers_and_variables_can_be_told_apart():
    first, second = tf.Variable(tf.ones(64)), tf.Variable(tf.zeros(64))
    assert tf_api.serial_number(first) < tf_api.serial_number(second)
    ones, zeros = first.value(), second.value()
    identity, address = tf_api.buffer_of(ones)
    assert address == address_of(ones) and identity != tf_api.buffer_of(zeros)[0]
    assert tf_api.buffer_of(tf.slice(ones, [32], [32])) == (identity, address + 128)


def test_swapping_is_off_only_inside_and_only_with_a_card(monkeypatch):
    def setting():
        text = context.context().function_call_options.config_proto_serialized
        return tf.compat.v1.ConfigProto.FromString(text).graph_options.rewrite_options

    for cards, expected in ((0, setting().DEFAULT_MEM_OPT), (1, setting().MANUAL)):
        monkeypatch.setattr(context.context(), "num_gpus", lambda cards=cards: cards)
        with tf_api.without_swapping():
            assert setting().memory_optimization == expected
        assert setting().memory_optimization == setting().DEFAULT_MEM_OPT


def test_a_keras_hub_task_is_told_by_the_name_of_its_base(model):
    """tests/hub holds this to the real class."""

    def checked_call(self, *args, **kwargs):
        return keras.Model.__call__(self, *args, **kwargs)

    members = {"__call__": checked_call, "__module__": "keras_hub.src.utils.pipeline_model"}
    task = type("PipelineModel", (keras.Model,), members)
    own = type("Own", (task,), {"__call__": checked_call})
    assert [hub.has_own_dunder_call(each) for each in (model, task(), own())] == [0, 0, 1]
    own.preprocess_samples = lambda self, x: x + 1
    found = own()
    assert hub.preprocesses(found) and not hub.preprocesses(model)
    with hub.without_preprocessing(found):
        assert found.preprocess_samples(X) is X
    assert found.preprocess_samples(1) == 2
    raw = tf.data.Dataset.range(9).batch(4)
    fed = raw.map(found.preprocess_samples, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    assert hub.before_preprocessing(found, fed) is raw
    assert hub.before_preprocessing(model, fed) is fed
    assert hub.lora_state(model) == {}
    model._lora_rank, model._lora_enabled_layers = 4, [1]
    assert hub.lora_state(model) == {"_lora_rank": 4, "_lora_enabled_layers": [1]}


def test_a_layers_call_can_be_watched_at_both_depths(model):
    seen = []

    def note(call, layer, *args, **kwargs):
        state = keras_calls.is_outermost(layer), keras_calls.is_inferring_shapes()
        seen.append((layer, *state, keras_calls.call_context()))
        return call(layer, *args, **kwargs)

    (only,) = model.layers
    with keras_calls.settled_call(note):
        model(X, training=True)
    assert seen == [(model, 1, 0, {"training": True}), (only, 0, 0, {"training": True})]
    with keras_calls.layer_call(note), keras_api.inside_a_call(training=False):
        only(X)
    assert seen[2] == (only, 0, 0, {"training": False}) and only in keras_calls.sublayers(model)
    with keras_calls.layer_call(note):
        block = type("Block", (keras.Layer,), {"call": lambda _, x: only(x)})()
        block.compute_output_spec(keras.KerasTensor((2, 3)))
    assert seen[-1][:3] == (only, 0, 1)


def test_a_dropout_layer_draws_through_the_back_ends_function():
    with keras_calls.dropout(lambda _, x, rate, noise_shape, seed: x * rate):
        np.testing.assert_array_equal(keras.layers.Dropout(0.5)(X, training=True), X / 2)


def test_a_tensor_that_a_forward_accumulator_follows_has_tangents():
    x, other = tf.ones(2), tf.zeros(2)
    with tf.autodiff.ForwardAccumulator(x, x):
        assert tf_api.has_tangents([other, x * 2]) and not tf_api.has_tangents([other])


def test_a_traced_operation_runs_again_with_its_gradient():
    graph = tf.function(lambda x: tf.concat([x, x], 1)).get_concrete_function(X).graph
    (op,) = (op for op in graph.get_operations() if op.type == "ConcatV2")
    assert not tf_ops.calls_functions(op) and not tf_api.is_recording()

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            assert tf_api.is_recording()
            (y,) = tf_ops.run_op(op.type, [x, x, 0], tf_ops.attributes_of(op), 1)
        assert y.shape == (4, 3)
        return tape.gradient(y, x)

    for run in (gradient, tf.function(gradient)):
        np.testing.assert_array_equal(run(X), 2 * X)


def test_only_seeds_that_tensorflow_made_up_are_drawn_anew():
    def draws():
        tf_ops.mark_seeds(tf.compat.v1.get_default_graph())
        ops = [tf.random.uniform([4], seed=seed).op for seed in (None, 5)]
        again = [(op.type, list(op.inputs), tf_ops.attributes_of(op), 1) for op in ops]
        return [[tf_ops.run_op(*each)[0] for _ in range(2)] for each in again]

    tf.random.set_seed(0)
    made_up, given = tf.function(draws)()
    assert not np.array_equal(*made_up) and np.array_equal(*given)


def test_a_copy_runs_another_graph_and_its_original_does_not(model):
    for original in (model, keras.Model(model.inputs[0], model.outputs[0])):
        old, new, inputs = original.layers[-1], layers.Dense(5), keras.Input((3,))
        copy = keras_api.shallow_copy(original, type(original))
        keras_copies.swap_sublayers(copy, {old: new})
        keras_copies.adopt_graph(copy, keras.Model(inputs, new(inputs)))
        assert copy(X).shape == (2, 5) and original(X).shape == (2, 2)
        assert copy.weights[0] is new.kernel and original.weights[0] is old.kernel


def test_a_copy_shares_an_attribute_that_is_named_like_checkpoint_state(model):
    tf.train.Checkpoint(model=model)
    ours = [name for name in vars(model) if name.startswith("_self_")]
    assert ours and all(map(keras_api.is_checkpoint_state, ours))
    block = keras.Layer()
    block._self_attention = layers.Dense(2)
    assert keras_api.shallow_copy(block, keras.Layer)._self_attention is block._self_attention


def test_a_wrapper_takes_the_arguments_of_its_layer():
    class Wrapper(keras.Layer):
        def call(self, *args, **kwargs):
            return kwargs

    keras_copies.take_arguments_of(wrapper := Wrapper(), layers.Dropout(0.5))
    assert wrapper(X, training=True) == {"training": True}


def test_a_layer_can_be_built_while_the_one_around_it_is_deserialized(model):
    class Holder(keras.Layer):
        @classmethod
        def from_config(cls, config):
            with keras_copies.building_at_once():
                return keras.saving.deserialize_keras_object(inner).kernel.shape

    inner = keras.saving.serialize_keras_object(model.layers[0])
    outer = {"class_name": "Holder", "config": {}}
    assert keras.saving.deserialize_keras_object(outer, {"Holder": Holder}) == (3, 2)


def test_a_deferred_weight_is_read_without_being_kept_and_a_weight_gets_new_memory():
    with deferred.deferred_weights():
        variable = keras.Variable(keras.initializers.Ones(), (5000,))
    assert deferred.value_on_host(variable).sum() == 5000 and not deferred.has_value(variable)
    deferred.materialize([variable])
    old = keras_api.storage_of(variable)
    deferred.remake(variable)
    assert keras_api.storage_of(variable) is not old and variable.numpy().sum() == 5000


def test_a_built_layer_takes_new_weights_only_for_a_while(model):
    (layer,) = model.layers
    with keras_api.adding_weights(layer):
        layer.add_weight(shape=(), trainable=False)
    with pytest.raises(ValueError, match="already built"):
        layer.add_weight(shape=())
    layer.trainable = False
    assert [weight.name for weight in keras_api.trainable_as_made(layer)] == ["kernel", "bias"]


def test_a_layers_call_and_a_trace_for_xla_can_be_told():
    seen = []

    @tf.function(jit_compile=True, autograph=False)
    def look(x):
        with tf_api.as_without_xla():
            seen.append(tf_api.tracing_for_xla())
        seen.extend([tf_api.tracing_for_xla(), keras_calls.is_in_a_call()])
        return x

    layers.Activation(look)(X)
    assert seen[:3] == [False, True, True] and not keras_calls.is_in_a_call()


def test_the_dtype_in_which_weights_are_read_can_be_told_and_set():
    weight = keras.Variable([1.0])
    assert keras_api.autocast_dtype() is None
    with keras_api.AutocastScope("float16"):
        assert keras_api.autocast_dtype() == weight.value.dtype.name == "float16"
        with keras_api.AutocastScope(None):
            assert keras_api.autocast_dtype() == "" and weight.value.dtype == tf.float32


def test_fit_and_predict_run_through_the_hooks_until_they_are_removed(model):
    called, rows = set(), []

    def hook(name):
        def call(original, *args):
            called.add(name)
            if name == "get_tf_dataset":
                assert keras.tree.flatten(keras_hooks.arrays_of(args[0]))[0] is x
                rows.append(
                    [b.numpy().tolist() for b in original(keras_hooks.over_row_numbers(*args))]
                )
            return original(*args)

        return call

    x = np.ones((3, 3))
    model.compile("sgd", "mse", metrics=["mae"], run_eagerly=True)
    remove = keras_hooks.install({name: hook(name) for name in keras_hooks.NAMES})
    try:
        model.fit(x, x[:, :2], 2, verbose=0, shuffle=False, validation_data=(x, x[:, :2]))
        model.predict(x, 2, verbose=0)
        assert len(tf.data.Dataset.from_tensor_slices(x)) == 3
    finally:
        remove()
    assert called == set(keras_hooks.NAMES) and rows == [[[0, 1], [2]]] * 3
    assert "make_train_function" not in vars(keras.Model)
    assert len(keras_hooks.compiled_state(model)) == 3

    follower = keras.optimizers.Adam()
    keras_hooks.share_progress(follower, model.optimizer)
    model.optimizer.learning_rate = 0.5
    assert (float(follower.learning_rate), int(follower.iterations)) == (0.5, 2)


def test_work_between_two_layers_changes_neither_their_seeds_nor_their_names():
    def draws():
        layer = layers.Dense(1)
        numbers = float(tf.random.uniform(())), float(keras.random.uniform(()))
        return int(layer.name.partition("_")[2] or 0), layer.kernel_initializer.seed, *numbers

    keras.utils.set_random_seed(0)
    first, second = draws(), draws()
    keras.utils.set_random_seed(0)
    third = draws()
    with keras_hooks.sparing_seeds_and_names():
        draws()
    fourth = draws()
    assert (third[1:], fourth[1:2]) == (first[1:], second[1:2]) and fourth[0] == third[0] + 1
    assert fourth[3] == second[3]


def test_a_function_that_makes_its_variables_outside_its_trace_is_traced_once():
    layer, traces = layers.Dense(2, kernel_initializer="ones"), []

    @tf.function(autograph=False)
    def call():
        traces.append(None)
        return layer(X)

    with deferred.outside_traces():
        np.testing.assert_array_equal(call(), np.full((2, 2), 3))
    assert len(traces) == 1


def test_a_trace_is_seen_before_it_runs_and_its_digest_covers_its_loops():
    digests = []

    def wrapper(make_graph):
        digests.append(tf_tracing.digest_of_shapes(graph := make_graph()))
        return graph

    def looped(copies):
        def body(total):
            return [total + tf.reduce_sum(tf.tile(X, (copies, 1)))]

        return tf.function(lambda: tf.while_loop(lambda t: t < 1, body, [0.0]), autograph=False)

    with tf_tracing.around_traces(wrapper):
        assert [float(looped(copies)()[0]) for copies in (2, 2, 3)] == [12, 12, 18]
    assert len(digests) == 3 and digests[0] == digests[1] != digests[2]


def test_an_operation_is_made_again_from_its_recipe():
    def twice(x):
        graph, first = tf.compat.v1.get_default_graph(), tf.sin(x)
        assert tf_building.is_plain(graph) and tf_graphs.static_type(first) == ((None, 3), 1)
        with tf.device("CPU:0"):
            assert not tf_building.is_plain(graph)
        return tf_building.create(graph, tf_building.recipe_of(first.op), "again", [first]).outputs

    with tf_building.reusing_recipes():
        (result,) = tf.function(twice, autograph=False).get_concrete_function(
            tf.TensorSpec((None, 3))
        )(X)
    np.testing.assert_allclose(result, np.sin(np.sin(X)), rtol=1e-6)


def test_an_update_is_copied_in_a_graph_that_is_only_traced():
    weights, optimizer = [keras.Variable(X), keras.Variable(X[0])], keras.optimizers.Adam()
    optimizer.build(weights)
    with keras_updates.copying_updates((), share=True):
        traced = tf_tracing.trace_only(
            lambda x: optimizer.apply([x, x[0]], weights), tf.TensorSpec((2, 3)), ordered=False
        )
    ops = traced.graph.get_operations()
    assert [[op.type for op in ops].count(kind) for kind in ("Pow", "Square")] == [2, 2]
    assert not any(op.control_inputs for op in ops if op.type == "AssignSubVariableOp")
