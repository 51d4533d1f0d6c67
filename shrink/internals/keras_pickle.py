"""Pickles Keras's objects by their state. Its own pickles hold a config, which many models lack."""

import functools
import io
import pickle
import threading
import weakref
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle
import keras
import tensorflow as tf
from keras.src.models.model import inject_functional_model_class
from keras.src.ops.function import make_node_key
from keras.src.ops.node import Node
from keras.src.utils import tracking
from tensorflow.python.trackable import data_structures

from shrink.internals import keras_api, keras_fit

_BY_STATE = (keras.Operation, keras.Variable, keras.Metric, keras.Loss, tracking.Tracker)
_LOCK, _REENTRANT_LOCK = type(threading.Lock()), type(threading.RLock())
# What tf.train.Checkpoint follows, and the data of the last `fit`. Both are made again on demand.
_LEFT_BEHIND = {
    "_self_unconditional_checkpoint_dependencies",
    "_self_unconditional_dependency_names",
    "_self_unconditional_deferred_dependencies",
    "_self_update_uid",
    "_self_name_based_restores",
    "_self_saveable_object_factories",
    "_eval_epoch_iterator",
}
_CLEARED = ("train_function", "test_function", "predict_function", "_distribute_strategy")
_EMPTIED = {"_outbound_nodes": list, "_losses": list, "_losses_override": list, "_loss_ids": set}


def dumps(root: Any, values: Path) -> bytes:
    """The variables' values go to the file `values`, one at a time. Optimizers lose their state."""
    contents = io.BytesIO()
    with values.open("wb") as file:
        _Pickler(contents, file).dump_whole(root)
    return contents.getvalue()


def loads(contents: bytes) -> Any:
    """It runs code from `contents`. The file of values must still be there."""
    unpickler = pickle.Unpickler(io.BytesIO(contents))
    root = unpickler.load()
    while steps := unpickler.load():
        for function, *arguments in steps:
            function(*arguments)
    return root


class _Pickler(cloudpickle.Pickler):
    def __init__(self, contents: BinaryIO, values: BinaryIO) -> None:
        super().__init__(contents)
        self._values = values
        self._seen: dict[int, Any] = {}
        self._graph_nodes: list[Node] = []
        self._tests: dict[Any, Any] = {}

    def dump_whole(self, root: Any) -> None:
        """Nodes are filled in afterwards, since following a deep graph would overflow the stack."""
        self.dump(root)
        filled = set()
        while nodes := [node for node in self._graph_nodes if node not in filled]:
            filled.update(nodes)
            self.dump([(_fill, node, vars(node)) for node in nodes])
        others = [node for node in self._all(Node) if node not in filled]
        steps: list[Any] = [(_fill, node, _detached(node)) for node in others]
        for members in self._all(weakref.WeakSet):
            steps.append(
                (
                    weakref.WeakSet.update,
                    members,
                    [each for each in members if id(each) in self._seen],
                )
            )
        steps += [(_renumber_tracker, tracker) for tracker in self._all(tracking.Tracker)]
        steps += [(_renumber_graph, graph) for graph in self._all(keras.Function)]
        if steps:
            self.dump(steps)
        self.dump(None)

    def _all(self, cls: type) -> list[Any]:
        return [each for each in self._seen.values() if issubclass(type(each), cls)]

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)  # TensorFlow's wrappers claim to be of the class that they wrap
        self._seen[id(obj)] = obj
        if issubclass(cls, keras.Optimizer):
            return _blank, (cls,), self._state_of_optimizer(obj), None, None, _fill
        if issubclass(cls, _BY_STATE):
            is_graph = issubclass(cls, keras_api.Functional)
            return _blank, (cls, is_graph), self._state_of(obj), None, None, _fill
        if cls is Node:
            return _blank, (cls,)
        if cls is data_structures.ListWrapper:  # these serve only checkpoints
            return _same, (obj._storage,)
        if cls in (data_structures._DictWrapper, data_structures._TupleWrapper):
            return _same, (obj.__wrapped__,)
        if cls is weakref.WeakSet:  # it gets only the members that something else brings along
            return cls, ()
        if cls.__module__ == tracking.__name__ and issubclass(cls, list | dict | set):
            items = dict(obj) if issubclass(cls, dict) else list(obj)
            return cls, (), (items, obj.tracker), None, None, _fill_container
        if issubclass(cls, tf.Variable):
            return self._reduce_variable(obj)
        return _reduce_by_making_anew(obj) or super().reducer_override(obj)

    def _state_of(self, obj: Any) -> dict[str, Any]:
        state = {name: value for name, value in vars(obj).items() if name not in _LEFT_BEHIND}
        if isinstance(obj, keras.Operation):
            state |= {name: None for name in _CLEARED if name in state}
            state |= {name: empty() for name, empty in _EMPTIED.items() if name in state}
        if isinstance(state.get("history"), keras.callbacks.History):
            del state["history"]
        if isinstance(obj, keras.Function):
            self._graph_nodes += [node for nodes in obj._nodes_by_depth.values() for node in nodes]
        if isinstance(obj, tracking.Tracker):  # every layer has the same lambdas, which are slow
            state["config"] = {
                name: (self._tests.setdefault((test.__code__, id(test.__closure__)), test), store)
                for name, (test, store) in obj.config.items()
            }
        return state

    def _state_of_optimizer(self, optimizer: keras.Optimizer) -> dict[str, Any]:
        state = self._state_of(keras_fit.copy_optimizer_settings(optimizer))
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            state["inner_optimizer"] = optimizer.inner_optimizer
        return state

    def _reduce_variable(self, variable: tf.Variable) -> Any:
        offset = self._values.tell()
        is_deferred = hasattr(variable, "make_initial_value") and not variable.is_initialized()
        value = tf.convert_to_tensor(variable.make_initial_value() if is_deferred else variable)
        pickle.dump(value.numpy(), self._values, pickle.HIGHEST_PROTOCOL)
        names = ("dtype", "shape", "trainable", "aggregation", "synchronization")
        settings = {name: getattr(variable, name) for name in names}
        settings["name"] = variable.name.rpartition(":")[0]
        return _read_variable, (self._values.name, offset, settings, variable._unique_id)


def _reduce_by_making_anew(obj: Any) -> Any:
    """For what belongs to one process. None for anything else."""
    cls = type(obj)
    if cls in (_LOCK, _REENTRANT_LOCK):
        return _new_lock, (cls is _REENTRANT_LOCK,)
    if issubclass(cls, tf.distribute.Strategy):
        return tf.distribute.get_strategy, ()
    if issubclass(cls, tf.Tensor) and tf.is_symbolic_tensor(obj):  # a trace left it behind
        return type(None), ()
    if issubclass(cls, tf.types.experimental.PolymorphicFunction):
        names = ("autograph", "jit_compile", "reduce_retracing")
        settings = {name: getattr(obj, f"_{name}") for name in names}
        untraced = functools.partial(tf.function, input_signature=obj.input_signature, **settings)
        return untraced, (obj.python_function,)
    if cls in (tf.lookup.StaticHashTable, tf.lookup.experimental.MutableHashTable):
        return _new_table, (cls, *obj.export(), obj._default_value)
    return None


def _detached(node: Node) -> dict[str, Any]:
    """A shared layer's call in another model, whose other layers must not come along."""

    def alone(tensor: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(tensor.shape, tensor.dtype, name=tensor.name)

    arguments = type(node.arguments)(*map(alone, node.input_tensors))
    return {**vars(node), "arguments": arguments}


def _blank(cls: type, is_graph: bool = False) -> Any:
    if is_graph and not issubclass(cls, keras_api.Functional):
        inject_functional_model_class(cls)  # as Keras does when the first such model is made
    return object.__new__(cls)


def _same(obj: Any) -> Any:
    return obj


def _fill(obj: Any, state: dict[str, Any]) -> None:
    vars(obj).update(state)


def _fill_container(container: Any, state: tuple[Any, Any]) -> None:
    """Before it has its tracker, which knows these items already and may be locked."""
    items, tracker = state
    (container.extend if isinstance(container, list) else container.update)(items)
    container.tracker = tracker


def _renumber_tracker(tracker: Any) -> None:
    tracker.stored_ids = {name: set(map(id, store)) for name, (_, store) in tracker.config.items()}


def _renumber_graph(graph: keras.Function) -> None:
    keys = {
        make_node_key(node.operation, node.operation._inbound_nodes.index(node))
        for nodes in graph._nodes_by_depth.values()
        for node in nodes
    }
    vars(graph)["_nodes"] = keys


def _read_variable(path: str, offset: int, settings: dict[str, Any], key: str) -> tf.Variable:
    with Path(path).open("rb") as file:
        file.seek(offset)
        value = tf.convert_to_tensor(pickle.load(file), settings["dtype"])
    if value.dtype.is_floating:  # it may share NumPy's memory, which no cap counts
        value = tf.raw_ops.DeepCopy(x=value)
    variable = tf.Variable(value, **settings)
    variable._unique_id = key  # by which an optimizer excludes it from weight decay
    return variable


def _new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def _new_table(cls: Any, keys: tf.Tensor, values: tf.Tensor, default: tf.Tensor) -> Any:
    if cls is tf.lookup.StaticHashTable:
        return cls(tf.lookup.KeyValueTensorInitializer(keys, values), default)
    table = cls(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table
