"""The model to export, in stock layers, with the shapes and rows to run it on."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import keras
import numpy as np

from shrink.errors import ExportError, InputError
from shrink.export.reference import ROWS, Reference, as_text, reference_for, run_in_keras
from shrink.export.tracing.lookup import takes_text
from shrink.export.tracing.readers import Readers
from shrink.export.tracing.sample_text import sample_text
from shrink.export.tracing.signature import Port, Signature, signature_of, spatial_axes
from shrink.internals import hub, keras_api
from shrink.ir import wrap
from shrink.ir.data import Data
from shrink.ir.samples import random_inputs
from shrink.ir.strip import strip
from shrink.ir.workload import Shape
from shrink.options import Options
from shrink.read.data.matching import read_data
from shrink.read.data.preprocessing import load_for, preprocessed_sample
from shrink.read.files.user_code import read_custom_objects
from shrink.read.shapes import input_shapes, with_input_shapes
from shrink.runtime.model import planned_inputs

# For a free axis, by the number of spatial axes. The usual strides divide each.
_ASSUMED_SIZES = {1: 256, 2: 224, 3: 32}
_SAMPLE_ELEMENTS = 2**24


@dataclass(frozen=True)
class Source:
    """What an export starts from: the function to convert, and the rows to check it on."""

    original: keras.Model  # with its loss and metrics
    signature: Signature
    shapes: tuple[Shape, ...]  # of one sample
    data: Data | None
    notes: tuple[str, ...] = ()
    text_rows: list[np.ndarray] | None = None  # the sample, for a model that takes strings
    whole: "Source | None" = None  # where the file starts after the layers that read the text
    prepare: Callable[[Sequence[np.ndarray]], list[np.ndarray]] = list  # from `whole`'s inputs

    @property
    def fixed_batch(self) -> int | None:
        return next((port.shape[0] for port in self.signature.inputs if port.shape[0]), None)

    def batch_shapes(self, rows: int) -> dict[str, Shape]:
        ports = zip(self.signature.inputs, self.shapes, strict=True)
        return {port.name: (self.fixed_batch or rows, *shape) for port, shape in ports}

    def rows(self, indices: np.ndarray) -> list[np.ndarray]:
        """Those rows of the data, in the types that the model takes."""
        assert self.data is not None
        if self.whole:
            return self.prepare(self.whole.rows(indices))
        arrays = zip(self.data.take(indices)[0], self.signature.inputs, strict=True)
        return [
            as_text(a) if p.dtype == "string" else a.astype(p.dtype, copy=False) for a, p in arrays
        ]

    def sample(self) -> list[np.ndarray]:
        """A few rows of the data, or else random ones."""
        if self.text_rows is not None:
            return self.text_rows
        is_huge = sum(map(math.prod, self.shapes)) > _SAMPLE_ELEMENTS
        count = self.fixed_batch or (1 if is_huge else ROWS)
        if self.data is not None:
            return self.rows(np.linspace(0, self.data.rows - 1, count).astype(int))
        arrays = random_inputs(self.signature.model, self.shapes, count)
        if any(_makes_mask(layer) for layer in keras_api.all_layers(self.signature.model)):
            for array in (a for a in arrays if a.ndim > 1):  # padding at either end
                array[0, : array.shape[1] // 3] = 0
                array[-1, array.shape[1] - array.shape[1] // 3 :] = 0
        return arrays


def _makes_mask(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)


def source_of(model: keras.Model, options: Options) -> Source:
    if not isinstance(model, keras.Model):
        raise InputError(f"Expected a Keras 3 model, but received a {type(model).__name__}.")
    data, input_shape, notes = load_for(model, options.data), options.input_shape, []
    rows = None if data is None else read_data(data, model, loss=getattr(model, "loss", None))
    if hub.preprocesses(model):
        notes.append("The file takes what the task's preprocessor gives, and does not contain it.")
    if input_shape is None and rows is None and (assumed := _assumed_shapes(model)):
        input_shape = assumed
        shown = " and ".join(map(str, assumed))
        notes.append(
            f"The model has free axes, and was checked and measured on samples of {shown}."
        )
    shapes = input_shapes(model, input_shape, rows)
    with keras.saving.custom_object_scope(read_custom_objects(options.custom_objects)):
        if keras_api.functional(model) is None:
            signature = _wrapped(model, shapes, rows)
        else:
            signature = signature_of(with_input_shapes(strip(model), shapes))
    if any(getattr(layer, "stateful", False) for layer in keras_api.all_layers(model)):
        notes.append("Stateful layers start every run from the state that they have now.")
    source = Source(model, signature, shapes, rows, tuple(notes))
    return _reading_text(source) if any(p.dtype == "string" for p in signature.inputs) else source


def _reading_text(source: Source) -> Source:
    readers = Readers(source.signature)
    rows, reference = _text_rows(source, readers)
    source = replace(source, text_rows=rows)
    if (cut := readers.cut()) is None:
        return source
    prepared = cut.prepare(list(reference.feed.values()))
    reference.check(run_in_keras(cut.signature, [prepared])[0])
    return replace(
        source,
        signature=cut.signature,
        shapes=tuple(array.shape[1:] for array in prepared),
        notes=(*source.notes, *cut.notes),
        text_rows=prepared,
        whole=source,
        prepare=cut.prepare,
    )


def _text_rows(source: Source, readers: Readers) -> tuple[list[np.ndarray], Reference]:
    """Sample text, since the data's few rows would miss most rules, and then rows of the data."""
    signature = source.signature
    texts = {
        i: sample_text([call.layer for call in readers.calls if i in call.sources], shape)
        for i, shape in enumerate(source.shapes)
        if signature.inputs[i].dtype == "string"
    }
    count = source.fixed_batch or max(map(len, texts.values()))
    given = None if source.data is None else source.sample()
    rows = [
        texts[i] if i in texts else given[i] if given else _small_numbers(port, (count, *shape))
        for i, (port, shape) in enumerate(zip(signature.inputs, source.shapes, strict=True))
    ]
    rows = [array[np.arange(count) % len(array)] for array in rows]
    if given and not source.fixed_batch:
        rows = [np.concatenate(pair) for pair in zip(rows, given, strict=True)]
    try:
        return rows, reference_for(signature, rows)
    except ExportError as error:  # its strings may have to be numbers or dates
        if given is None:
            raise InputError(
                f"Pass --data (data= in Python): sample text does not suit this model. {error}"
            ) from error
        return given, reference_for(signature, given)


def _small_numbers(port: Port, shape: Shape) -> np.ndarray:
    """Below 2, so that any table has the row."""
    return (2 * np.random.default_rng(0).random(shape)).astype(port.dtype)


def _assumed_shapes(model: keras.Model) -> list[Shape] | None:
    shapes = [tensor.shape for tensor in model.inputs] if keras_api.functional(model) else []
    if not any(None in shape[1:] for shape in shapes):
        return None
    if example := preprocessed_sample(model):
        return list(example.shapes)
    sizes = [_ASSUMED_SIZES.get(len(spatial_axes(shape)), 16) for shape in shapes]
    return [tuple(n or size for n in shape[1:]) for shape, size in zip(shapes, sizes, strict=True)]


def _wrapped(model: keras.Model, shapes: tuple[Shape, ...], data: Data | None) -> Signature:
    """A subclassed model, as the only layer of a Functional one."""
    if not model.built:
        raise InputError("The model has not been built. Call it on a batch first.")
    planned, layers, dtypes = planned_inputs(model), keras_api.all_layers(model), None
    if data is not None:
        given = [array.dtype for array in data.take([0])[0]]
        dtypes = [{"f": "float32", "O": "string"}.get(dtype.kind, dtype.name) for dtype in given]
    elif planned is None and len(shapes) == 1:  # nothing records the type, so the layers hint at it
        if any(map(takes_text, layers)):
            dtypes = ["string"]
        elif len(shapes[0]) == 1 and any(isinstance(x, keras.layers.Embedding) for x in layers):
            dtypes = ["int32"]
    structure = wrap.recorded_dtypes(model, planned)
    inputs = wrap.symbolic_inputs(structure, shapes, dtypes, stem="input")
    graph = wrap.with_graph(strip(model), inputs)
    signature = signature_of(graph)
    if isinstance(graph.output, Mapping):
        return signature
    count = len(signature.output_names)
    numbered = tuple(f"output_{index}" for index in range(count))
    return replace(signature, output_names=numbered if count > 1 else ("output",))
