"""From a Keras model to a float32 ONNX graph, and from there to a file."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from shrink.errors import ExportError
from shrink.export import session
from shrink.export.graph import files, loops
from shrink.export.reference import Reference, reference_for
from shrink.export.source import Source
from shrink.export.tracing.strips import StripSpan, with_ports
from shrink.export.tracing.trace import trace
from shrink.internals import deferred
from shrink.outputs import staged_file
from shrink.worker import NO_GPU, WorkerError, run_in_worker

CONVERTER = "shrink.export.graph.convert:convert"  # the function that a worker runs


@dataclass(frozen=True)
class Workspace:
    """Where an export works until its file has passed every check."""

    folder: Path  # for intermediate files; beside the target, since /tmp is often in memory
    file: Path  # becomes the target
    target: Path


@contextlib.contextmanager
def staging(path: str | os.PathLike[str]) -> Iterator[Workspace]:
    """A private folder, whose `file` takes the place of `path` if all goes well."""
    target = Path(path).expanduser()
    with staged_file(target, force=True) as (file, folder):
        yield Workspace(folder, file, target)


@dataclass(frozen=True)
class Converted:
    """A float32 ONNX model, and the means to run its variants and compare them with Keras."""

    source: Source
    reference: Reference
    model: ir.Model  # accepts the reference's inputs
    folder: Path  # holds the large weights of the model and its variants
    loop_ports: tuple[loops.LoopPorts, ...]

    def draft(self, model: ir.Model) -> Path:
        """A file for a variant of the model, which shares its weights."""
        return files.save_draft(model, self.folder / f"{uuid.uuid4().hex}.onnx")

    def run(self, model: ir.Model | Path, feeds: Sequence[session.Feed] = ()) -> list[np.ndarray]:
        """A variant's outputs for `feeds`, joined, or else for the reference's inputs."""
        paths = [model if isinstance(model, Path) else self.draft(model)]
        feeds = feeds or [self.reference.feed]
        (runs,) = session.call("predict", paths, feeds, options=session.LEAN)
        outputs = list(zip(*runs, strict=True))[: len(self.reference.outputs)]
        return [np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in outputs]

    def check(self, model: ir.Model) -> None:
        """Raise unless an exact variant agrees with Keras."""
        self.reference.check(self.run(model))

    def finish(self, model: ir.Model, path: Path, *, external: bool) -> list[np.ndarray]:
        """Save a variant with Keras's axes, and run it on the reference's inputs."""
        declared = model.clone()
        _name_axes(declared.graph, self.source, self.reference)
        files.data_path(path).unlink(missing_ok=True)
        files.save(declared, path, external=external)
        # A file with fixed axes would refuse a crop.
        return self.run(path if self.reference.signature is self.source.signature else model)


def build(source: Source, parent: Path, stretches: Sequence[StripSpan] = ()) -> Converted:
    """Convert the model, with `stretches` ready to run in strips."""
    if not all(map(deferred.has_value, source.signature.model.variables)):
        deferred.materialize(source.signature.model.variables)
    reference = reference_for(source.signature, source.sample())
    signature, ports = with_ports(reference.signature, stretches)
    folder = Path(tempfile.mkdtemp(dir=parent))
    traced, path = trace(signature, folder), folder / "float32.onnx"
    try:
        run_in_worker(CONVERTER, traced, path, environment=NO_GPU)
    except WorkerError as error:
        raise ExportError(f"The conversion to ONNX failed. {error}") from error
    return Converted(source, reference, loops.link(ir.load(path), ports), folder, tuple(ports))


def _name_axes(graph: ir.Graph, source: Source, reference: Reference) -> None:
    rows = len(next(iter(reference.feed.values())))
    for value, port in zip(graph.inputs, source.signature.inputs, strict=True):
        dims = [n or (f"{port.name}_axis{i}" if i else "batch") for i, n in enumerate(port.shape)]
        value.shape = ir.Shape(dims)
    declared = (tensor.shape for tensor in source.signature.model.outputs)
    for value, array, shape in zip(graph.outputs, reference.outputs, declared, strict=True):
        shape = shape if len(shape) == array.ndim else (None,) * array.ndim
        dims = [n or f"{value.name}_axis{i}" for i, n in enumerate(shape)]
        if array.ndim and not shape[0] and len(array) == rows:
            dims[0] = "batch"
        value.shape = ir.Shape(dims)
