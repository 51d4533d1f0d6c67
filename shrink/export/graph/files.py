"""Reads and writes ONNX files. Large weights stay on disk, so a model's size is no obstacle."""

import functools
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import onnx_ir as ir

from shrink.export.graph.edit import forget_types, layer_of

INLINE_LIMIT = 2_000_000_000  # a protocol buffer holds 2 GiB, the graph included
_SMALL_BYTES = 1024  # shape inference reads these, so they stay inline
_PAGE = 65536  # onnxruntime maps external weights that start on a page
_BLOCK_BYTES = 32 * 2**20


def data_path(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def file_size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, data_path(path)) if file.exists())


def weight_bytes(model: ir.Model) -> int:
    return sum(weight.nbytes for weight in model.graph.initializers.tensors())


def save(model: ir.Model, path: Path, *, external: bool) -> None:
    """Write `path`, and with `external` the large weights to `data_path(path)`."""
    model = _tidied(model)
    large = [(v, w) for v, w in _weights(model) if external and _is_large(w)]
    if large:
        # `ir.save` packs small weights end to end, which would misalign floats after int8 ones.
        with data_path(path).open("wb") as file:
            for value, weight in large:
                file.write(bytes(-file.tell() % (_PAGE if weight.nbytes > _PAGE else 64)))
                value.const_value = _append(read_blocks(weight), weight.shape.numpy(), file)
    for value, weight in _weights(model):
        if isinstance(weight, ir.ExternalTensor) and Path(weight.path) != data_path(path):
            read = functools.partial(_in_memory, weight)
            value.const_value = ir.LazyTensor(read, weight.dtype, weight.shape)
    ir.save(model, path, format="protobuf")


def save_draft(model: ir.Model, path: Path) -> Path:
    """Like `save`, for a model whose external weights already lie in `path`'s folder."""
    ir.save(_tidied(model), path)
    return path


def _weights(model: ir.Model) -> list[tuple[ir.Value, ir.TensorProtocol]]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return [(value, value.const_value) for value in values if value.const_value is not None]


def _is_large(weight: ir.TensorProtocol) -> bool:
    return weight.nbytes > _SMALL_BYTES and weight.dtype != ir.DataType.STRING


def _in_memory(weight: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(array_of(weight))


def _tidied(model: ir.Model) -> ir.Model:
    """A copy with short, unique names. In a small model, names and types outweigh the weights."""
    model = model.clone()
    graph, weights = model.graph, list(model.graph.initializers.values())
    # onnxruntime optimizes a weight only in the innermost graph that holds all its readers.
    for body in graph.subgraphs():
        inside = set(body.all_nodes())
        for value in weights:
            if inside.issuperset(value.consumers()) and not value.is_graph_output():
                assert value.graph is not None
                body.initializers.add(value.graph.initializers.pop(str(value.name)))
    values = [v for each in model.graphs() for v in (*each.initializers.values(), *each.inputs)]
    for number, node in enumerate(graph.all_nodes()):
        node.name = f"{layer_of(node)}/{number}"
        values += [value for value in node.outputs if value.name]
    public = {*graph.inputs, *graph.outputs}
    private = [value for value in dict.fromkeys(values) if value not in public]
    ir.convenience.rename_values(private, [f"/{number}" for number in range(len(private))])
    for each in model.graphs():
        each.name, each.doc_string = "graph", None
    forget_types(model)
    return model


def blocks(shape: Sequence[int]) -> Iterator[slice]:
    """Runs of rows, small enough that a copy of one costs nothing."""
    step = max(1, _BLOCK_BYTES // max(1, 4 * math.prod(shape[1:])))
    return (slice(start, start + step) for start in range(0, shape[0], step))


def array_of(weight: ir.TensorProtocol) -> np.ndarray:
    """The weight's values. `ExternalTensor.numpy` would keep every page that is read resident."""
    if not isinstance(weight, ir.ExternalTensor):
        return weight.numpy()
    dtype, shape = weight.dtype.numpy(), weight.shape.numpy()
    return np.asarray(np.memmap(weight.path, dtype, "r", weight.offset or 0, shape))


def read_blocks(weight: ir.TensorProtocol) -> Iterator[np.ndarray]:
    """A weight, some rows at a time."""
    if not weight.shape.rank():
        return iter([array_of(weight)])
    return (array_of(weight)[rows] for rows in blocks(weight.shape.numpy()))


def from_blocks(
    parts: Iterable[np.ndarray], shape: Sequence[int], folder: Path
) -> ir.TensorProtocol:
    """The inverse of `read_blocks`. The weight lies in a new file in `folder`."""
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".data", delete=False) as file:
        return _append(parts, shape, file)


def _append(
    parts: Iterable[np.ndarray], shape: Sequence[int], file: IO[bytes]
) -> ir.TensorProtocol:
    path, start = Path(file.name), file.tell()
    for part in parts:
        file.write(part.tobytes())
    dtype, length = ir.DataType.from_numpy(part.dtype), file.tell() - start
    return ir.ExternalTensor(
        path.name, start, length, dtype, shape=ir.Shape(shape), name="", base_dir=path.parent
    )
