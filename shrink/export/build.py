"""From a Keras model to a float32 ONNX graph, and from there to a file."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shrink.errors import ExportError
from shrink.export import session
from shrink.export.graph import loops
from shrink.export.graph.network import Network, declare_tokens, value_info
from shrink.export.reference import Reference, reference_for
from shrink.export.source import Source
from shrink.export.tracing.strips import Stretch, opened
from shrink.export.tracing.trace import trace
from shrink.internals import deferred
from shrink.outputs import staged_file
from shrink.worker import NO_GPU, WorkerError, run_in_worker


@dataclass(frozen=True)
class Stage:
    folder: Path  # for intermediate files; beside the target, since /tmp is often in memory
    file: Path  # becomes the target
    target: Path


@contextlib.contextmanager
def staging(path: str | os.PathLike[str]) -> Iterator[Stage]:
    """A private folder, whose `file` takes the place of `path` if all goes well."""
    target = Path(path).expanduser()
    with staged_file(target, force=True) as (file, folder):
        yield Stage(folder, file, target)


@dataclass(frozen=True)
class Converted:
    """`network` maps its weights from `folder`, and accepts the reference's inputs."""

    source: Source
    reference: Reference
    network: Network
    folder: Path
    openings: tuple[loops.LoopEntry, ...]

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.source.notes, *self.reference.notes)

    def draft(self, network: Network) -> Path:
        """A file for a variant of the network, which shares its weights."""
        return network.save_draft(self.folder / f"{uuid.uuid4().hex}.onnx")

    def run(self, path: Path, feeds: Sequence[session.Feed] = ()) -> list[np.ndarray]:
        """A variant's outputs for `feeds`, joined, or else for the reference's inputs."""
        options = session.SessionOptions(lean=True, prepack=False)
        (runs,) = session.call("predict", [path], feeds or [self.reference.feed], options=options)
        outputs = list(zip(*runs, strict=True))[: len(self.reference.outputs)]
        return [np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in outputs]

    def check(self, network: Network) -> None:
        """Raise unless an exact variant of the network agrees with Keras."""
        self.reference.check(self.run(self.draft(network)))

    def finish(self, network: Network, path: Path, *, external: bool | None = None) -> None:
        """Save a variant of the network, with the axes that the Keras model declares."""
        network = network.copy()
        _declare(network, self.source, self.reference)
        declare_tokens(network.graph)
        network.save(path, external=external)

    def run_finished(self, path: Path, network: Network) -> list[np.ndarray]:
        """`run` for the file that `finish` wrote. One with fixed axes would refuse a crop."""
        takes_reference = self.reference.signature is self.source.signature
        return self.run(path if takes_reference else self.draft(network))


def build(source: Source, parent: Path, stretches: Sequence[Stretch] = ()) -> Converted:
    """Convert the model, with `stretches` ready to run in strips."""
    if not all(map(deferred.has_value, source.signature.model.variables)):
        deferred.materialize(source.signature.model.variables)
    reference = reference_for(source.signature, source.sample())
    signature, openings = opened(reference.signature, stretches)
    folder = Path(tempfile.mkdtemp(dir=parent))
    traced, path = trace(signature, folder), folder / "float32.onnx"
    try:
        run_in_worker("shrink.export.graph.convert:convert", traced, path, environment=NO_GPU)
    except WorkerError as error:
        raise ExportError(f"The conversion to ONNX failed. {error}") from error
    network = Network.load(path)
    loops.link(network, openings)
    return Converted(source, reference, network, folder, tuple(openings))


def _declare(network: Network, source: Source, reference: Reference) -> None:
    """Name the free axes."""
    rows = len(next(iter(reference.feed.values())))
    for value, port in zip(network.graph.input, source.signature.inputs, strict=True):
        dims = [n or (f"{port.name}_axis{i}" if i else "batch") for i, n in enumerate(port.shape)]
        value.CopyFrom(value_info(port.name, port.dtype, dims))
    declared = (tensor.shape for tensor in source.signature.model.outputs)
    for value, array, shape in zip(network.graph.output, reference.outputs, declared, strict=True):
        shape = shape if len(shape) == array.ndim else (None,) * array.ndim
        dims = [n or f"{value.name}_axis{i}" for i, n in enumerate(shape)]
        if array.ndim and not shape[0] and len(array) == rows:
            dims[0] = "batch"
        value.CopyFrom(value_info(value.name, array.dtype, dims))
