"""Loads a model's weights from any file that holds them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shrink.errors import InputError
from shrink.read import keras3
from shrink.read.files import containers, formats
from shrink.read.files.containers import text
from shrink.read.files.opened import Reading
from shrink.read.legacy import saved_model, weight_trees
from shrink.read.legacy import weights as legacy_weights
from shrink.read.legacy.config import Origin
from shrink.read.legacy.graph import Part
from shrink.read.legacy.weights import Sources, StoredArray

# The kinds of slot in a checkpoint, in the order in which an .h5 file lists them.
_SLOT_NAMES = "m v vhat rms momentum mg accumulator linear accum_grad accum_var"


@dataclass(frozen=True)
class LoadedWeights:
    """A weights file and, once it is loaded, where each variable's value came from."""

    path: Path
    suffix: str  # by which Keras 2 would know the format; none for a checkpoint
    origin: Origin | None = None
    sources: Sources = field(default_factory=dict)
    state: list[StoredArray] = field(default_factory=list)  # the optimizer's


def origin_of_hdf5(file: Any) -> Origin:
    group = file.get("model_weights", file)
    attributes = {**group.attrs, **file.attrs}
    origin = Origin.of(text(attributes.get("keras_version", 1)), text(attributes.get("backend")))
    if origin.major == 1 and "backend" not in attributes:
        # Keras 1 did not record its backend, but only TensorFlow ends names with ":0".
        layers = legacy_weights.names_in(group, "layer_names")
        names = [a.name for layer in layers for a in legacy_weights.arrays_in(group[layer])]
        is_named = bool(names) and not names[0].startswith("param_")
        return dataclasses.replace(origin, is_theano=is_named and ":" not in names[0])
    return origin


def locate(path: Path) -> LoadedWeights:
    kind, path = formats.recognise(path, "weights file")
    if kind == "saved_model":
        return LoadedWeights(path / "variables" / "variables", "")
    if kind == "checkpoint":
        return LoadedWeights(path, "")
    if kind == "archive":
        return LoadedWeights(path, ".keras")
    if kind != "hdf5":
        raise InputError(f"{path} holds no weights. Give the file that `save_weights` wrote.")
    with containers.open_hdf5(path, path) as file:
        attributes = file.get("model_weights", file).attrs
        if "layer_names" in attributes or "layer_names0" in attributes:
            return LoadedWeights(path, ".h5", origin_of_hdf5(file))
    return LoadedWeights(path, ".weights.h5")


@contextlib.contextmanager
def load(model: Part, path: Path, reading: Reading, *, is_keras3: bool) -> Iterator[LoadedWeights]:
    """Assign the weights. The optimizer's state can be read until the context ends."""
    found = locate(path)
    if not found.suffix:
        tree, slots = saved_model.read_checkpoint(found.path)
        sources = weight_trees.load_tree(model, tree)
        state = _checkpoint_state(tree.at("optimizer"), slots, model, sources)
        yield dataclasses.replace(found, sources=sources, state=state)
        return
    with contextlib.ExitStack() as stack:
        assets = None
        if found.suffix == ".keras":
            archive = containers.Archive(found.path)
            stream, assets = map(stack.enter_context, (archive.weights(), archive.assets()))
        else:
            stream = stack.enter_context(found.path.open("rb"))
        file = stack.enter_context(containers.open_hdf5(stream, found.path))
        if found.origin is not None:
            group = file.get("model_weights", file)
            sources = legacy_weights.load_lists(model, group, found.origin)
            has_state = "optimizer_weights" in file
            state = legacy_weights.arrays_in(file["optimizer_weights"]) if has_state else []
        elif is_keras3 and not _needs_tree(file):
            file.close()
            keras3.load_weights(model.layer, stream, assets, reading)
            sources, state = {}, []
        else:
            tree = weight_trees.tree_of_hdf5(file)
            sources = weight_trees.load_tree(model, tree)
            state = [node.array for node in tree.at("optimizer", "vars").numbered() if node.array]
        yield dataclasses.replace(found, sources=sources, state=state)


def _needs_tree(file: Any) -> bool:
    """Whether the names are ones that Keras 3 would not find."""
    return any("\\" in name or name.startswith("_layer_checkpoint") for name in file)


def _checkpoint_state(
    optimizer: weight_trees.Tree, slots: dict[int, Any], model: Part, sources: Sources
) -> list[StoredArray]:
    """The optimizer's state, in the order that an .h5 file would have."""
    if "_variables" in optimizer.children:  # Keras 2.11 and later
        listed = [optimizer.at("_iterations"), *optimizer.at("_variables").numbered()]
        return [node.array for node in dict.fromkeys(listed) if node.array]
    counters = [optimizer.at(name).array for name in ("iter", "momentum_cache")]
    weights = [weight for leaf in model.leaves() for weight in leaf.layer.trainable_weights]
    own = [slots.get(id(sources.get(id(weight))), {}) for weight in weights]
    arrays = [found.get(kind) for kind in _SLOT_NAMES.split() for found in own]
    return [array for array in (*counters, *arrays) if array is not None]
