"""Traces an optimizer's update once, and copies its operations for the other weights.

Updates are more than half of the operations in a convolutional model's step.
"""

import contextlib
import re
from collections.abc import Collection, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from tensorflow.python.eager import record
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from shrink.internals import tf_building
from shrink.internals.patching import Patch, overriding

_updating = Patch(TFOptimizer, "_backend_update_step")
# With a dense gradient, these update a weight by the same operations for nearly any shape.
_ELEMENTWISE = "Adadelta Adagrad Adam Adamax AdamW Lion Nadam RMSprop SGD"
_METHODS = ("update_step", "assign", "assign_add", "assign_sub")
_NUMBERS = re.compile(r"_\d+(?=/|$)")


def copying_updates(
    by_shape: Collection[type], *, share: bool
) -> contextlib.AbstractContextManager[None]:
    """For Keras's elementwise optimizers, and the classes that update weights of one shape alike.

    With `share`, what does not depend on the weight exists once, as it does after XLA has merged
    equal operations. Without, the graph is the same as Keras's, but for names.
    """
    elementwise = [getattr(keras.optimizers, name) for name in _ELEMENTWISE.split()]

    def update_all(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(optimizer)
        is_known = kind in (*elementwise, *by_shape) and vars(optimizer).keys().isdisjoint(_METHODS)
        if not is_known or tf.distribute.has_strategy() or record.could_possibly_record():
            return original(optimizer, *args, **kwargs)
        with overriding(optimizer, update_step=_Updates(optimizer, kind in by_shape, share)):
            return original(optimizer, *args, **kwargs)

    return _updating(update_all)


class _Updates:
    """Takes the place of `update_step` during one application of gradients."""

    def __init__(self, optimizer: Any, by_shape: bool, share: bool) -> None:
        self._optimizer, self._update = optimizer, optimizer.update_step
        self._by_shape, self._share = by_shape, share
        self._known: dict[Any, _Update] = {}
        self._slots = [  # each has an entry for each weight
            held
            for name, held in vars(optimizer).items()
            if isinstance(held, list)
            and len(held) == len(optimizer._trainable_variables)
            and name not in ("_variables", "_trainable_variables")
            and not name.startswith("_self_")
            and any(isinstance(each, keras.Variable) for each in keras.tree.flatten(held))
        ]

    def __call__(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        graph = tf.compat.v1.get_default_graph()
        index = self._optimizer._get_variable_index(variable)
        slots = keras.tree.flatten([held[index] for held in self._slots])
        state: list[Any] = [variable, *(getattr(slot, "value", None) for slot in slots)]
        if not (
            tf_building.is_plain(graph)
            and not graph._control_dependencies_stack
            and tf.is_symbolic_tensor(gradient)
            and gradient.graph is graph
            and all(isinstance(each, BaseResourceVariable) for each in state)
            and not _may_be_a_bias(variable.shape)
        ):
            self._update(gradient, variable, learning_rate)
            return
        types = [(t.dtype, self._by_shape and str(t.shape)) for t in (gradient, *state)]
        if (key := (graph, id(learning_rate), *types)) in self._known:
            self._known[key].copy(gradient, state, same_shapes=self._by_shape)
            return
        before = graph.version
        self._update(gradient, variable, learning_rate)
        self._known[key] = _Update(graph.get_operations()[before:], gradient, state, self._share)


def _may_be_a_bias(shape: tf.TensorShape) -> bool:
    """`keras.ops.add` squeezes such a term, and adds it with another operation."""
    return bool(shape.rank > 1 and sum(size != 1 for size in shape) <= 1)


class _Update:
    """The operations that were `made` to update one weight."""

    def __init__(
        self, made: Sequence[tf.Operation], gradient: tf.Tensor, state: Sequence[Any], share: bool
    ) -> None:
        self._gradient, graph = gradient, gradient.graph
        handles = (graph._function_captures.by_val_internal.get(id(v.handle)) for v in state)
        self._places = {id(handle): place for place, handle in enumerate(handles)}
        self._steps = []
        scope, captures = graph.get_name_scope(), set(map(id, graph.inputs))
        own = {id(gradient), id(gradient.op), *self._places}
        for op in made:
            depends = not own.isdisjoint(map(id, (*op.inputs, *op.control_inputs)))
            if (depends or not share) and captures.isdisjoint(map(id, op.outputs)):
                own.update(map(id, (op, *op.outputs)))
                name = _NUMBERS.sub("", op.name.removeprefix(scope).lstrip("/"))
                self._steps.append((op, tf_building.recipe_of(op), name, op.control_inputs))

    def copy(self, gradient: tf.Tensor, state: Sequence[Any], *, same_shapes: bool) -> None:
        graph = gradient.graph
        copies = {id(self._gradient): gradient, id(self._gradient.op): gradient.op}

        def copy_of(original: Any) -> Any:
            if id(original) in self._places and id(original) not in copies:
                graph.watch_variable(variable := state[self._places[id(original)]])
                copies[id(original)] = graph.capture(variable.handle, "resource")
            return copies.get(id(original), original)

        for op, recipe, name, awaited in self._steps:
            inputs, after = list(map(copy_of, op.inputs)), list(map(copy_of, awaited))
            if after:
                graph.control_dependencies(after)  # which marks them
            new = tf_building.create(graph, recipe, graph.unique_name(name), inputs, after)
            copies[id(op)] = new
            for old, tensor in zip(op.outputs, new.outputs, strict=True):
                copies[id(old)] = tensor
                if same_shapes and tensor._shape != old._shape:  # Python knew more
                    tensor.set_shape(old.shape)
