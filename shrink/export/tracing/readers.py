"""The layers that turn a model's strings into numbers, and the model from those numbers on."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from shrink.errors import ExportError, InputError, first_line
from shrink.export.tracing import lookup, text
from shrink.export.tracing.signature import Port, Signature, unique
from shrink.internals import keras_api
from shrink.internals.patching import overriding

# The operations that move strings about, and leave each as it is.
_REARRANGING = frozenset({
    "Placeholder", "Const", "Identity", "EnsureShape", "Reshape", "Squeeze", "ExpandDims",
    "StridedSlice", "ConcatV2", "Pack", "Unpack", "Split", "SplitV", "Transpose", "GatherV2",
})  # fmt: skip


@dataclass(frozen=True)
class Reader:
    """One call of such a layer, in a trace."""

    layer: keras.Layer
    results: Any  # a structure of tensors
    sources: frozenset[int]  # the positions of the model's inputs that it reads
    obstacle: str | None  # why ONNX cannot do the same


@dataclass(frozen=True)
class Remainder:
    """The model after the readers that ONNX lacks. Their results are among its inputs."""

    signature: Signature
    prepare: Callable[[Sequence[np.ndarray]], list[np.ndarray]]  # from the whole model's inputs
    notes: tuple[str, ...]


class Readers:
    """Traces a model that takes strings, to find the `calls` that turn them into numbers."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._inputs: list[Any] = []
        self.calls: list[Reader] = []
        _check_vocabularies(signature.model)
        specs = [tf.TensorSpec(port.shape, port.dtype) for port in signature.inputs]
        try:
            traced = tf.function(self._observed, autograph=False)
            self._function = traced.get_concrete_function(specs)
        except Exception as error:
            raise ExportError(f"The model does not run in Keras: {first_line(error)}") from error
        for call in self.calls:
            if any(isinstance(t, tf.RaggedTensor) for t in keras.tree.flatten(call.results)):
                raise ExportError(
                    f"Layer {call.layer.name!r} gives a ragged tensor, which ONNX lacks. Have it "
                    "pad its output."
                )

    def _observed(self, inputs: list[Any]) -> list[Any]:
        model, self._inputs, self.calls = self._signature.model, inputs, []
        calls = {layer: self._recording(layer) for layer in _candidates(model)}
        with keras.StatelessScope(), keras_api.cudnn(False, model), _calling(calls):
            return self._signature.call(inputs)

    def _recording(self, layer: keras.Layer) -> Callable[..., Any]:
        call = layer.call

        def run(*args: Any, **kwargs: Any) -> Any:
            known, results = len(self.calls), call(*args, **kwargs)
            given = [t for t in keras.tree.flatten((args, kwargs)) if tf.is_tensor(t)]
            texts = [tensor for tensor in given if tensor.dtype == tf.string]
            made = [getattr(t, "dtype", tf.string) for t in keras.tree.flatten(results)]
            if texts and tf.string not in made and len(self.calls) == known:  # the innermost
                sources = self._sources(given)
                self.calls.append(Reader(layer, results, sources, _obstacle(layer, texts)))
            return results

        return run

    def _sources(self, tensors: Iterable[Any], ends: Iterable[Any] = ()) -> frozenset[int]:
        reached = {t.ref() for t in _upstream(tensors, {t.ref() for t in _parts(ends)})}
        return frozenset(i for i, tensor in enumerate(self._inputs) if tensor.ref() in reached)

    def cut(self) -> Remainder | None:
        """The model after the readers that ONNX lacks, or None where ONNX can take every string."""
        whole = self._signature
        reasons = {call.layer: call.obstacle for call in self.calls if call.obstacle}
        calls = [call for call in self.calls if call.layer in reasons]
        if not calls:
            return None
        made = [(call, t) for call in calls for t in keras.tree.flatten(call.results)]
        read = self._sources(self._function.outputs, (tensor for _, tensor in made))
        kept = [i for i, port in enumerate(whole.inputs) if port.dtype != "string" or i in read]
        taken = [*(whole.inputs[i].name for i in kept), *whole.output_names]
        # The calls of a shared layer are numbered in the order of their inputs, not of the trace.
        order = sorted(range(len(made)), key=lambda index: sorted(made[index][0].sources))
        numbered = unique((made[index][0].layer.name for index in order), taken)
        names = [numbered[order.index(index)] for index in range(len(made))]
        fed = [Port(n, t.dtype.name, tuple(t.shape)) for n, (_, t) in zip(names, made, strict=True)]
        # A new input takes the place of the text that it is made from.
        places = {whole.inputs[i]: i for i in kept}
        places |= {p: min(call.sources, default=0) for p, (call, _) in zip(fed, made, strict=True)}
        ports = tuple(sorted(places, key=places.__getitem__))

        def call_from_there(tensors: Sequence[Any]) -> list[Any]:
            given = dict(zip(ports, tensors, strict=True))
            feeds, queues = (given[port] for port in fed), defaultdict(list)
            for call in calls:
                queues[call.layer].append(
                    keras.tree.map_structure(lambda _: next(feeds), call.results)
                )
            rows = tf.shape(tensors[0])[0]
            inputs = [  # nothing that reaches an output reads the blanks
                given[p] if p in given else tf.fill([rows, *(n or 1 for n in p.shape[1:])], "")
                for p in whole.inputs
            ]
            with _calling({layer: _replaying(queue) for layer, queue in queues.items()}):
                return whole.call(inputs)

        def prepare(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            values = dict(zip(whole.inputs, arrays, strict=True))
            values |= zip(fed, _results(whole, reasons.keys(), arrays), strict=True)
            return [values[port] for port in ports]

        notes = tuple(
            _note(port, call, reasons[call.layer], whole)
            for port, (call, _) in zip(fed, made, strict=True)
        )
        return Remainder(replace(whole, inputs=ports, call=call_from_there), prepare, notes)


def _note(port: Port, call: Reader, reason: str, whole: Signature) -> str:
    sources = " and ".join(repr(whole.inputs[index].name) for index in sorted(call.sources))
    return (
        f"The file starts after the layer {call.layer.name!r}, which ONNX cannot match: {reason}. "
        f"Feed the input {port.name!r} the token ids or other numbers ({port.dtype}, of shape "
        f"{port.shape}) that this layer gives in Keras for {sources}."
    )


def _check_vocabularies(model: keras.Model) -> None:
    for layer in keras_api.all_layers(model):
        inner = text.lookup_of(layer) if isinstance(layer, layers.TextVectorization) else layer
        if lookup.takes_text(inner) and not inner.lookup_table.size():
            raise InputError(f"Layer {layer.name!r} has no vocabulary. Call its `adapt` first.")


def _results(
    signature: Signature, readers: Collection[keras.Layer], arrays: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """What the calls of `readers` give for these inputs. The rest of the model is pruned."""

    def run(inputs: list[Any]) -> list[Any]:
        made: list[Any] = []

        def keeping(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            made.append(call(*args, **kwargs))
            return made[-1]

        calls = {layer: functools.partial(keeping, layer.call) for layer in readers}
        with keras.StatelessScope(), keras_api.cudnn(False, signature.model), _calling(calls):
            signature.call(inputs)
        flat = keras.tree.flatten(made)
        return [tf.sparse.to_dense(t) if isinstance(t, tf.SparseTensor) else t for t in flat]

    tensors = [tf.constant(a, p.dtype) for a, p in zip(arrays, signature.inputs, strict=True)]
    return [tensor.numpy() for tensor in tf.function(run, autograph=False)(tensors)]


def _replaying(results: list[Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: results.pop(0)


@contextlib.contextmanager
def _calling(calls: dict[keras.Layer, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer, call in calls.items():
            stack.enter_context(overriding(layer, call=functools.wraps(layer.call)(call)))
        yield


def _candidates(model: keras.Model) -> list[keras.Layer]:
    """The layers that may be cut off. One with trained weights must stay in the file."""
    every = keras_api.all_layers(model)
    inner = [text.lookup_of(x) for x in every if isinstance(x, layers.TextVectorization)]
    return [x for x in every if not (isinstance(x, keras.Model) or x.weights or x in inner)]


def _obstacle(layer: keras.Layer, texts: list[Any]) -> str | None:
    for tensor in _upstream(texts):
        if tensor.dtype == tf.string and tensor.op.type not in _REARRANGING:
            return f"its text first goes through TensorFlow's {tensor.op.type}"
    if isinstance(layer, layers.TextVectorization):
        return text.obstacle(layer)
    if lookup.is_stock(layer):
        return lookup.obstacle(layer)
    return "it works on strings in TensorFlow's own operations"


def _parts(tensors: Iterable[Any]) -> list[Any]:
    return list(tf.nest.flatten(list(tensors), expand_composites=True))


def _upstream(tensors: Iterable[Any], ends: Collection[Any] = ()) -> Iterator[Any]:
    """`tensors` and those that they are computed from, back to the references in `ends`."""
    seen, stack = set(ends), _parts(tensors)
    while stack:
        tensor = stack.pop()
        if tf.is_symbolic_tensor(tensor) and tensor.ref() not in seen:
            seen.add(tensor.ref())
            stack.extend(tensor.op.inputs)
            yield tensor
