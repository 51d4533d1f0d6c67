"""What Keras computes for a few rows, which every ONNX file is held to."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import psutil
import tensorflow as tf

from shrink.errors import ExportError, first_line
from shrink.export.tracing.signature import Signature, spatial_axes, with_free_axes
from shrink.internals import keras_api
from shrink.read.legacy.verify import full_precision, on_host
from shrink.sizes import format_size

ROWS = 3  # more than one, so that the free batch axis is exercised
_DRAWS = 6  # extra runs of a random model, to measure its noise
_NOISE_MARGIN = 4  # so few runs understate the largest difference
_LIVE_TENSORS = 3  # at once in a layer: its input, its output and a temporary
_CHEAP_BYTES = 96 * 2**20  # for the largest tensor
# By the number of spatial axes: a crop's least size, and the strides that it must respect.
_CROPS = {1: (1024, 256), 2: (128, 64), 3: (32, 32)}
_TOLERANCE = 1e-3  # of an output's largest value; rounding is about 1e-6
_ABSOLUTE_TOLERANCE = 1e-6  # onnxruntime's sigmoid and tanh are no closer than this near zero
_CHANGED_INTEGERS = 0.01  # rounding can break a tie in an argmax


@dataclass(frozen=True)
class Reference:
    """A batch and Keras's outputs for it."""

    signature: Signature  # the one to convert: a crop needs free axes
    feed: dict[str, np.ndarray]
    outputs: list[np.ndarray]
    noise: list[float]  # how far two runs in Keras lie apart, for each output
    notes: tuple[str, ...] = ()

    def check(self, outputs: Sequence[np.ndarray]) -> float:
        """Return the relative error, or raise where it is more than rounding."""
        names = self.signature.output_names
        for name, got, expected, noise in zip(
            names, outputs, self.outputs, self.noise, strict=True
        ):
            if got.shape != expected.shape:
                problem = f"has the shape {got.shape} in ONNX and {expected.shape} in Keras"
            elif (gap := _gap(got, expected)) > _NOISE_MARGIN * noise + _allowance(expected):
                problem = f"differs from Keras's by {gap / _scale(expected):.2g} (relative)"
            else:
                continue
            raise ExportError(f"The converted model is wrong: its output {name!r} {problem}.")
        return self.error(outputs)

    def error(self, outputs: Sequence[np.ndarray]) -> float:
        return relative_error(outputs, self.outputs)


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest difference as a share of the largest value, in the worst output."""
    return max(_gap(got, want) / _scale(want) for got, want in zip(outputs, expected, strict=True))


def _gap(got: np.ndarray, expected: np.ndarray) -> float:
    if expected.dtype.kind != "f":
        return float(np.mean(got != expected))
    same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    with np.errstate(invalid="ignore"):
        gap = float(np.max(np.abs(got - expected), where=~same, initial=0))
    return math.inf if math.isnan(gap) else gap


def _scale(expected: np.ndarray) -> float:
    if expected.dtype.kind != "f":
        return 1.0
    return float(np.max(np.abs(expected), where=np.isfinite(expected), initial=0)) or 1.0


def _allowance(expected: np.ndarray) -> float:
    if expected.dtype.kind != "f":
        return _CHANGED_INTEGERS
    return _TOLERANCE * _scale(expected) + _ABSOLUTE_TOLERANCE


def reference_for(signature: Signature, rows: Sequence[np.ndarray]) -> Reference:
    """Run `rows` in Keras: fewer of them, or a crop, where a whole sample is costly."""
    try:
        function = _traced(signature, rows)
    except Exception as error:
        raise ExportError(f"The model does not run in Keras: {first_line(error)}") from error
    if _largest_tensor(function) > _CHEAP_BYTES and all(
        p.shape[0] is None for p in signature.inputs
    ):
        costly = _largest_tensor(function) > _CHEAP_BYTES * len(rows[0])
        if costly and (cropped := _on_a_crop(signature, rows)):
            return cropped
        rows = [array[:1] for array in rows]
        function = _traced(signature, rows)
    if _LIVE_TENSORS * _largest_tensor(function) > psutil.virtual_memory().available:
        raise ExportError(
            f"One sample needs a tensor of {format_size(_largest_tensor(function))}, so this "
            "machine cannot compare the ONNX file with Keras. Export on a larger one."
        )
    try:
        return _run(signature, function, rows)
    except Exception as error:
        raise ExportError(f"The model does not run in Keras: {first_line(error)}") from error


def run_in_keras(signature: Signature, batches: Sequence[Sequence[np.ndarray]]) -> list[Any]:
    """The outputs for each batch."""
    function = _traced(signature, signature.inputs)
    return [_run(signature, function, batch).outputs for batch in batches]


def _on_a_crop(signature: Signature, rows: Sequence[np.ndarray]) -> Reference | None:
    crops = [_crop(array[:2]) for array in rows]
    fixed = any(p.shape[axis] for p in signature.inputs for axis in spatial_axes(p.shape))
    if fixed and not keras_api.is_stock_graph(signature.model):
        return None
    with contextlib.suppress(Exception):  # a Flatten or a Reshape ties the model to one size
        free = with_free_axes(signature) if fixed else signature
        note = f"Compared with Keras on a crop of the shape {crops[0].shape[1:]}."
        return _run(free, _traced(free, free.inputs), crops, note)
    return None


def _crop(array: np.ndarray) -> np.ndarray:
    axes = spatial_axes(array.shape)
    least, stride = _CROPS.get(len(axes), _CROPS[3])
    return array[(slice(None), *(slice(least + array.shape[axis] % stride) for axis in axes))]


def _traced(signature: Signature, examples: Sequence[Any]) -> Any:
    """A function that runs the model once, or several times if it draws random numbers."""

    def run(inputs: list[Any]) -> list[list[Any]]:
        with keras.StatelessScope(), on_host(signature.model):
            first = signature.call(inputs)
            operations = tf.compat.v1.get_default_graph().get_operations()
            repeats = _DRAWS if any("Random" in op.type for op in operations) else 0
            return [first, *(signature.call(inputs) for _ in range(repeats))]

    specs = [
        tf.TensorSpec(e.shape, p.dtype) for e, p in zip(examples, signature.inputs, strict=True)
    ]
    with keras_api.cudnn(False, signature.model):
        return tf.function(run, autograph=False).get_concrete_function(specs)


def _largest_tensor(function: Any) -> int:
    """In bytes, among those that depend on the inputs."""
    reached = {tensor.name for tensor in function.inputs if tensor.dtype != tf.resource}
    largest = 0
    for operation in function.graph.get_operations():
        if any(tensor.name in reached for tensor in operation.inputs):
            reached.update(tensor.name for tensor in operation.outputs)
            counts = (tensor.shape.num_elements() or 0 for tensor in operation.outputs)
            largest = max(largest, 4 * max(counts, default=0))
    return largest


def as_text(array: np.ndarray) -> np.ndarray:
    """Strings as onnxruntime takes and gives them. It would read b"a" as the text "b'a'"."""
    items = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in array.flat]
    return np.array(items, object).reshape(array.shape)


def _as_array(tensor: Any) -> np.ndarray:
    array = np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)
    return as_text(array) if tensor.dtype == tf.string else array


def _run(signature: Signature, function: Any, rows: Sequence[np.ndarray], *notes: str) -> Reference:
    with tf.device("CPU:0"):
        tensors = [tf.constant(a, p.dtype) for a, p in zip(rows, signature.inputs, strict=True)]
    with full_precision():
        try:
            results = function(tensors)
        except tf.errors.UnimplementedError:
            # On a CPU, Keras 3.13 runs channels-first convolutions only under XLA.
            results = tf.function(function, jit_compile=True, autograph=False)(tensors)
    runs = [[_as_array(t) for t in run] for run in results]
    noise = [max(_gap(d, draws[0]) for d in draws) for draws in zip(*runs, strict=True)]
    if any(noise):
        notes += ("The model draws random numbers, so it matches Keras only up to its own noise.",)
    if any("FakeQuant" in op.type for op in function.graph.get_operations()):
        noise = [max(n, _scale(output) / 255) for n, output in zip(noise, runs[0], strict=True)]
        notes += ("The model rounds its activations, so it may differ from Keras by a few steps.",)
    feed = {port.name: array for port, array in zip(signature.inputs, rows, strict=True)}
    return Reference(signature, feed, runs[0], noise, notes)
