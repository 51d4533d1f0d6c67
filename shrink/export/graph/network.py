"""An ONNX graph with its weights beside it as arrays, so that its size is no obstacle."""

import copy
import math
import mmap
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

OPSET = 18  # the highest that tf2onnx writes
IR_VERSION = 8
# A protocol buffer holds 2 GiB, the graph included.
INLINE_LIMIT = 2_000_000_000
_SMALL_BYTES = 1024  # shape inference reads these
_PAGE = 65536  # onnxruntime maps external weights that start on a page
_BLOCK_BYTES = 32 * 2**20


@dataclass
class Network:
    """`model` has no initializers at its top level: `weights` holds them, often mapped."""

    model: onnx.ModelProto
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    _names: set[str] = field(default_factory=set, repr=False)

    @classmethod
    def load(cls, path: Path) -> "Network":
        return cls.of(onnx.load(path, format="protobuf", load_external_data=False), path.parent)

    @classmethod
    def of(cls, model: onnx.ModelProto, folder: Path) -> "Network":
        weights = {tensor.name: _read(tensor, folder) for tensor in model.graph.initializer}
        del model.graph.initializer[:]
        for graph in graphs(model.graph):
            # By name, since onnxruntime writes those of a loop twice.
            inner = {tensor.name: _read(tensor, folder) for tensor in graph.initializer}
            del graph.initializer[:]
            graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in inner.items())
        return cls(copy.deepcopy(model), weights)  # the copy lets go of the deleted bytes

    @property
    def graph(self) -> GraphProto:
        return self.model.graph

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())

    def copy(self) -> "Network":
        return Network(copy.deepcopy(self.model), dict(self.weights))

    def save(self, path: Path, *, external: bool | None = None) -> None:
        """Write `path`, and `data_path(path)` for the weights where they are external."""
        external = self.weight_bytes > INLINE_LIMIT if external is None else external
        outside = {n: w for n, w in self.weights.items() if external and w.nbytes > _SMALL_BYTES}
        self._save(path, list(_write_external(outside, data_path(path))) if outside else [])

    def save_draft(self, path: Path) -> Path:
        """Like `save`, but refer to the weights that are mapped from files beside `path`."""
        places = {name: _mapping(weight) for name, weight in self.weights.items()}
        beside = {name: at for name, at in places.items() if at and at[0].parent == path.parent}
        self._save(path, [_external(name, self.weights[name], *at) for name, at in beside.items()])
        return path

    def _save(self, path: Path, external: list[TensorProto]) -> None:
        model, written = copy.deepcopy(self.model), {tensor.name: tensor for tensor in external}
        for name, home in _homes(model.graph, set(self.weights)):
            tensor = written.get(name) or numpy_helper.from_array(self.weights[name], name)
            home.initializer.append(tensor)
        path.write_bytes(model.SerializeToString())

    def fresh(self, stem: str) -> str:
        """A name that no tensor or node has."""
        if not self._names:
            self._names = {*self.weights, *(value.name for value in self.graph.input)}
            for node in nodes(self.graph):
                self._names.update((node.name, *node.output))
        number = len(self._names)
        while f"{stem}{number}" in self._names:
            number += 1
        self._names.add(f"{stem}{number}")
        return f"{stem}{number}"

    def constant(self, value: Any, dtype: Any = None) -> str:
        name = self.fresh("c")
        self.weights[name] = np.asanyarray(value, dtype)
        return name

    def producers(self) -> dict[str, NodeProto]:
        return {name: node for node in self.graph.node for name in node.output if name}

    def consumers(self) -> dict[str, list[NodeProto]]:
        """The readers of each tensor. An empty node stands for the graph's caller."""
        found = defaultdict(list)
        for node in self.graph.node:
            for name in dict.fromkeys(reads(node)):
                found[name].append(node)
        for value in self.graph.output:
            found[value.name].append(NodeProto())
        return found

    def set_nodes(self, unordered: Iterable[NodeProto]) -> None:
        """Keep the nodes and weights that the outputs need, each after what it reads."""
        kept = needed(unordered, [value.name for value in self.graph.output])
        kept = [copy.deepcopy(node) for node in kept]
        del self.graph.node[:]
        self.graph.node.extend(kept)
        used = {name for node in kept for name in reads(node)}
        used.update(value.name for value in self.graph.output)
        self.weights = {name: value for name, value in self.weights.items() if name in used}


class Builder:
    """Collects new nodes for a network. Arguments that are not names become constants."""

    def __init__(self, network: Network, layer: str = "") -> None:
        self.network = network
        self.layer = layer
        self.nodes: list[NodeProto] = []

    def __call__(
        self, kind: str, *inputs: Any, output: str | None = None, **attributes: Any
    ) -> str:
        return self.several(kind, [output or self.network.fresh("t")], *inputs, **attributes)[0]

    def several(self, kind: str, outputs: Sequence[str], *inputs: Any, **attrs: Any) -> list[str]:
        names = [i if isinstance(i, str) else self.network.constant(i) for i in inputs]
        name = self.network.fresh(f"{self.layer}/")
        self.nodes.append(helper.make_node(kind, names, outputs, name, **attrs))
        return list(outputs)


def data_path(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def file_size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, data_path(path)) if file.exists())


def layer_of(node: NodeProto) -> str:
    """The Keras layer that the node came from, or an empty string."""
    return node.name.rpartition("/")[0]


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def value_info(name: str, dtype: Any, shape: Sequence[Any] | None) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(object if dtype == "string" else dtype))
    return helper.make_tensor_value_info(name, kind, shape)


def declare_tokens(outer: GraphProto) -> None:
    """onnx cannot infer a Tokenizer's type, and up to 1.22 crashes on what reads its output."""
    for graph in graphs(outer):
        known = {value.name for value in (*graph.value_info, *graph.output)}
        tokens = (node.output[0] for node in graph.node if node.op_type == "Tokenizer")
        graph.value_info.extend(value_info(n, "string", None) for n in tokens if n not in known)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [a.g for a in node.attribute if a.HasField("g")]


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs(inner)


def nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Every node, those in loops and branches too."""
    return (node for inner in graphs(graph) for node in inner.node)


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, and whatever its loops and branches read."""
    inside = [n for graph in subgraphs(node) for inner in graph.node for n in reads(inner)]
    return [name for name in (*node.input, *inside) if name]


def needed(
    unordered: Iterable[NodeProto], outputs: Sequence[str], known: Iterable[str] = ()
) -> list[NodeProto]:
    """The nodes that compute `outputs` from `known`, in an order in which they can run."""
    makers = {name: node for node in unordered for name in node.output if name}
    ordered, seen = [], set(known)
    stack = [(name, False) for name in reversed(outputs)]
    while stack:
        name, ready = stack.pop()
        if ready:
            ordered.append(makers[name])
        elif name in makers and name not in seen:
            seen.update(makers[name].output)
            stack.append((name, True))
            stack.extend((source, False) for source in reversed(reads(makers[name])))
    return ordered


def rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    for inner in graphs(graph):
        values: list[Any] = [*inner.input, *inner.output, *inner.value_info, *inner.initializer]
        for value in values:
            value.name = names.get(value.name, value.name)
        for node in inner.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]


def _homes(graph: GraphProto, weights: set[str]) -> Iterator[tuple[str, GraphProto]]:
    """The innermost graph that holds each weight's readers. Only there is it optimised."""
    inner = [body for node in graph.node for body in subgraphs(node)]
    wanted = [weights.intersection(n for node in body.node for n in reads(node)) for body in inner]
    counts = Counter(name for names in wanted for name in names)
    direct = {name for node in graph.node for name in node.input}
    own = {name for name in weights if name in direct or counts[name] != 1}
    yield from ((name, graph) for name in sorted(own))
    for body, names in zip(inner, wanted, strict=True):
        yield from _homes(body, names - own)


def blocks(shape: Sequence[int]) -> Iterator[slice]:
    """Runs of rows, small enough that a copy of one costs nothing."""
    step = max(1, _BLOCK_BYTES // max(1, 4 * math.prod(shape[1:])))
    return (slice(start, start + step) for start in range(0, shape[0], step))


def _read(tensor: TensorProto, folder: Path) -> np.ndarray:
    if not tensor.external_data:
        return numpy_helper.to_array(tensor)
    place = {entry.key: entry.value for entry in tensor.external_data}
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    offset = int(place.get("offset", 0))
    return np.memmap(folder / place["location"], dtype, "r", offset, tuple(tensor.dims))


def _write_external(weights: Mapping[str, np.ndarray], path: Path) -> Iterator[TensorProto]:
    with path.open("wb") as file:
        for name, weight in weights.items():
            file.write(bytes(-file.tell() % (_PAGE if weight.nbytes > _PAGE else 64)))
            yield _external(name, weight, path, file.tell())
            for block in read_blocks(weight):
                file.write(block.tobytes())


def _external(name: str, weight: np.ndarray, path: Path, offset: int) -> TensorProto:
    kind = helper.np_dtype_to_tensor_dtype(weight.dtype)
    tensor = TensorProto(name=name, data_type=kind, dims=weight.shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": path.name, "offset": offset, "length": weight.nbytes}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def _mapping(weight: np.ndarray) -> tuple[Path, int] | None:
    """The file and offset of a mapped weight. A view of one has none."""
    if isinstance(weight, np.memmap) and weight.filename and isinstance(weight.base, mmap.mmap):
        return Path(weight.filename), weight.offset
    return None


def read_blocks(weight: np.ndarray) -> Iterator[np.ndarray]:
    """A weight, some rows at a time. A mapped one does not stay resident."""
    place = _mapping(weight)
    for rows in blocks(weight.shape):
        fresh = np.memmap(place[0], weight.dtype, "r", place[1], weight.shape) if place else weight
        yield np.asarray(fresh[rows])


def from_blocks(parts: Iterable[np.ndarray], shape: Sequence[int], folder: Path) -> np.ndarray:
    """The inverse of `read_blocks`, mapped from a new file in `folder`."""
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".data", delete=False) as file:
        for part in parts:
            file.write(part.tobytes())
    return np.memmap(file.name, part.dtype, "r", 0, tuple(shape))
