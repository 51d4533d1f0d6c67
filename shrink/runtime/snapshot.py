"""Makes a group of layers a pure function of tensors, so that it can run more than once."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import inlining, keras_api, tf_api

_ACTIVATIONS = {"Softmax": tf.nn.softmax, "Sigmoid": tf.sigmoid}


class Bundle:
    """Tensors taken apart into plain `parts`, and put together again with masks and logits.

    Keras stores both as attributes of a tensor, which any operation on the tensor drops.
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.parts: list[tf.Tensor] = []
        self.owners: list[int] = []  # for each part, the position of its tensor
        self._recipes: list[tuple[Any, dict[str, int], str | None]] = []
        self._tensors = list(tensors)
        for position, tensor in enumerate(tensors):
            roles, activation = _take_apart(tensor)
            indices = {role: len(self.parts) + offset for offset, role in enumerate(roles)}
            self.parts += roles.values()
            self.owners += [position] * len(roles)
            self._recipes.append((tensor, indices, activation))

    def rebuild(self, parts: Sequence[tf.Tensor]) -> list[Any]:
        return [self._put_together(parts, *recipe) for recipe in self._recipes]

    def follow_masks(self, rebuilt: Sequence[Any]) -> None:
        """MultiHeadAttention strips its inputs' masks in place. Later layers must see that."""
        for original, copy in zip(self._tensors, rebuilt, strict=True):
            if keras_api.mask_of(original) is not None and keras_api.mask_of(copy) is None:
                keras_api.set_mask(original, None)

    @staticmethod
    def _put_together(
        parts: Sequence[tf.Tensor], original: Any, indices: dict[str, int], activation: str | None
    ) -> Any:
        if not indices:
            return original
        if activation:
            tensor = _ACTIVATIONS[activation](parts[indices["logits"]])
        else:
            tensor = tf.identity(parts[indices["value"]])
        if keras_api.logits_of(original) is not None:
            keras_api.set_logits(tensor, parts[indices["logits"]])
        if "mask" in indices:
            keras_api.set_mask(tensor, parts[indices["mask"]])
        return tensor


def _take_apart(tensor: Any) -> tuple[dict[str, tf.Tensor], str | None]:
    if not isinstance(tensor, tf.Tensor):
        return {}, None
    logits, activation = keras_api.logits_of(tensor), None
    roles = {"value": tensor, "logits": logits}
    if tf.is_symbolic_tensor(tensor) and tensor.op.type in _ACTIVATIONS:
        source = tensor.op.inputs[0]
        if logits is None or logits is source:
            roles, activation = {"logits": source}, tensor.op.type
    roles["mask"] = keras_api.mask_of(tensor)
    return {role: part for role, part in roles.items() if part is not None}, activation


class Scope(keras.StatelessScope):
    """A stateless scope whose tensors behave as variables do: no gradient flows into a write."""

    def __init__(
        self, variables: Mapping[int, keras.Variable], values: Mapping[int, tf.Tensor]
    ) -> None:
        super().__init__(collect_losses=True)
        self.variables, self.state_mapping = dict(variables), dict(values)
        self.used: set[int] = set()
        self._keys = {_storage_key(variable): key for key, variable in variables.items()}

    def __enter__(self) -> "Scope":
        self._inlining = inlining.inlining_functions()
        self._inlining.__enter__()
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._inlining.__exit__(None, None, None)

    def read_unknown(self, variable: keras.Variable) -> tf.Tensor | None:
        """The value of a variable that the scope was not given. None stands for its real one."""
        return self.original_scope and self.original_scope.get_current_value(variable)

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | None:
        value = self.state_mapping.get(key := self._key(variable))
        return self.read_unknown(self.variables[key]) if value is None else value

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        old = self.get_current_value(variable)
        if value.dtype.is_floating:
            value = tf.stop_gradient(value)
            if variable.trainable and old is not None:  # a later read is still of this weight
                value += old - tf.stop_gradient(old)
        self.state_mapping[self._key(variable)] = value

    def _key(self, variable: keras.Variable) -> int:
        key = self._keys.setdefault(_storage_key(variable), id(variable))
        self.variables.setdefault(key, variable)
        self.used.add(key)
        return key


def _storage_key(variable: keras.Variable) -> int:
    """Equal for two names of one variable, as a layer and its float16 clone have."""
    storage = keras_api.storage_of(variable)
    return id(variable if storage is None else storage)


class Snapshot:
    """The values of some variables, read once. Layers run on these and change no variable."""

    def __init__(self, variables: Iterable[keras.Variable]) -> None:
        self._first: dict[int, keras.Variable] = {}
        for variable in variables:
            self._first.setdefault(_storage_key(variable), variable)
        self.variables = {id(variable): variable for variable in self._first.values()}
        self.values = {key: keras_api.current_value(v) for key, v in self.variables.items()}
        self.seeds = {key: self.values[key] for key, v in self.variables.items() if is_seed(v)}

    def key_of(self, variable: keras.Variable) -> int:
        return id(self._first[_storage_key(variable)])

    def has(self, variable: keras.Variable) -> bool:
        return _storage_key(variable) in self._first

    def watched(self) -> dict[int, tf.Tensor]:
        return {key: value for key, value in self.values.items() if tf_api.is_watched(value)}

    @contextlib.contextmanager
    def scope(self, replaced: Mapping[int, tf.Tensor] | None = None) -> Iterator[Scope]:
        values = {**self.values, **(replaced or {})}
        with Scope(self.variables, values) as scope, keras_api.inside_a_call():
            yield scope

    def changes(self, scope: Scope) -> dict[int, tf.Tensor]:
        """What differs from the snapshot after a run in `scope`, by the variable's id."""
        return {
            key: value
            for key, value in scope.state_mapping.items()
            if value is not self.values.get(key)
        }

    def commit(self, changes: Mapping[int, tf.Tensor]) -> None:
        for key, value in changes.items():
            self.variables[key].assign(value)


def is_seed(variable: keras.Variable) -> bool:
    """It may be a `tf.Variable`, whose name can be a path."""
    return str(variable.name).rpartition("/")[2].startswith("seed_generator_state")


def auxiliary_losses_in(
    scope: keras.StatelessScope, layers: Sequence[keras.Layer]
) -> list[tuple[keras.Layer, tf.Tensor]]:
    """What layers passed to `add_loss` in `scope`, each with its layer."""
    return [
        (next(layer for layer in layers if keras_api.added_loss(layer, loss)), loss)
        for loss in scope.losses
    ]


def barrier(tensors: Sequence[Any]) -> list[Any]:
    """The same tensors, none of them available before all are. Takes None and IndexedSlices."""
    present = [t.values if isinstance(t, tf.IndexedSlices) else t for t in tensors if t is not None]
    if tf.executing_eagerly() or not present:
        return list(tensors)
    if tf_api.tracing_for_xla():
        gated = iter(tf_api.xla_barrier(present))  # XLA ignores control dependencies
    else:
        with tf.control_dependencies([tf.group(*present)]):
            gated = iter([tf.identity(tensor) for tensor in present])

    def replace(tensor: Any) -> Any:
        if isinstance(tensor, tf.IndexedSlices):
            return tf.IndexedSlices(next(gated), tensor.indices, tensor.dense_shape)
        return None if tensor is None else next(gated)

    return [replace(tensor) for tensor in tensors]


@contextlib.contextmanager
def ops_made(*types: str) -> Iterator[list[tf.Operation]]:
    """Gives a list that, after the block, holds the operations of these types that it traced."""
    graph, found = tf.compat.v1.get_default_graph(), list[tf.Operation]()
    before = len(graph.get_operations())
    yield found
    found += [op for op in graph.get_operations()[before:] if op.type in types]


@contextlib.contextmanager
def loops_in_turn() -> Iterator[None]:
    """Loops traced inside run one iteration at a time.

    Otherwise a recurrent layer runs 32 steps ahead, each with its own weight gradients.
    """
    with ops_made("While", "StatelessWhile") as loops:
        yield
    for loop in loops:
        tf_api.serialize_loop(loop)


def after_softmaxes(softmaxes: Sequence[tf.Operation], tensors: Sequence[Any]) -> list[Any]:
    """`tensors`, held back until the softmaxes are done.

    XLA would otherwise fuse a recomputed softmax with its gradient, and hold it twice.
    """
    awaited = [op.outputs[0] for op in softmaxes if tf_api.tracing_for_xla()]
    return barrier([*tensors, *awaited])[: len(tensors)] if awaited else list(tensors)


def pending_filter_gradients() -> list[tf.Tensor]:
    """Those traced so far that nothing reads yet, for a barrier to await.

    XLA may otherwise put one off until the update, and hold both of its large operands until then.
    It drops from a barrier what nothing else ever reads, such as a frozen filter's gradient.
    """
    if not tf_api.tracing_for_xla():
        return []
    ops = tf.compat.v1.get_default_graph().get_operations()
    made = (op.outputs[0] for op in ops if "BackpropFilter" in op.type)
    return [gradient for gradient in made if not gradient.consumers()]


@loops_in_turn()
def gradients_of(
    tape: tf.GradientTape, seeds: Iterable[tuple[tf.Tensor, tf.Tensor | None]], sources: Any
) -> Any:
    """Backpropagate pairs of a target and its gradient."""
    pairs = [(target, seed) for target, seed in seeds if seed is not None]
    targets, incoming = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if not pairs:
        return tf.nest.map_structure(lambda _: None, sources)
    return tape.gradient(targets, sources, output_gradients=incoming)
