"""Loads weights that Keras 2 stored by attribute name: in .keras files and in checkpoints."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import h5py
import keras

from shrink.internals import keras_api
from shrink.read.legacy.graph import Part
from shrink.read.legacy.weights import Sources, StoredArray, assign, finish, mismatch

_ATTRIBUTES = {"depthwise_kernel": "kernel"}
_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies", "_self_tracked_trackables")


@dataclass(eq=False)
class Tree:
    """Stored arrays by their path of attribute names."""

    children: dict[str, "Tree"] = field(default_factory=dict, repr=False)
    array: StoredArray | None = None

    def at(self, *path: str) -> "Tree":
        return self.children.get(path[0], Tree()).at(*path[1:]) if path else self

    def numbered(self, prefix: str = "") -> list["Tree"]:
        """The children named prefix0, prefix1, ..."""
        names = (f"{prefix}{index}" for index in range(len(self.children)))
        return [self.children[name] for name in names if name in self.children]

    def add(self, path: list[str], array: StoredArray) -> None:
        node = self
        for name in path:
            node = node.children.setdefault(name, Tree())
        node.array = array


def tree_of_hdf5(file: h5py.File) -> Tree:
    root = Tree()

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):  # on Windows, Keras 2 joined names with backslashes
            root.add(re.split(r"[/\\]", name), StoredArray.of(item, name))

    file.visititems(visit)
    return root


def load_tree(model: Part, tree: Tree) -> Sources:
    sources: Sources = {}
    _load_part(model, tree, sources)
    for leaf in model.leaves():
        for variable in leaf.layer.weights:
            if id(variable) not in sources and variable.name != "rnn_state":
                raise mismatch(leaf, f"the file has no value for its {variable.name}")
        for layer in keras_api.all_layers(leaf.layer):
            finish(layer)
    return sources


def _load_part(part: Part, tree: Tree, sources: Sources) -> None:
    if not part.children or part.kind in ("Bidirectional", "RNN", "StackedRNNCells"):
        _load_object(part, part.layer, tree, sources)
    elif part.kind == "TimeDistributed":
        _load_part(part.children[0], tree.at("layer"), sources)
    else:
        for child, branch in _pair_layers(part, tree, sources):
            _load_part(child, branch, sources)


def _pair_layers(model: Part, tree: Tree, sources: Sources) -> Any:
    """Yields lazily, since a shared layer is stored only where it first occurs."""

    def is_pending(part: Part) -> bool:
        return any(id(v) not in sources for leaf in part.leaves() for v in leaf.layer.weights)

    if listed := tree.numbered("layer-"):  # a checkpoint
        parts = model.children
        if len(listed) == len(parts) + 1 and model.kind == "Sequential":
            listed = listed[1:]  # its InputLayer
        if len(listed) != len(parts):
            listed = tree.numbered("layer_with_weights-")
            parts = [part for part in parts if part.leaves()]
        yield from ((p, branch) for p, branch in zip(parts, listed, strict=False) if is_pending(p))
        return
    groups = _by_class(next((tree.at(n) for n in _LAYER_LISTS if n in tree.children), Tree()))
    for part in model.children:
        if is_pending(part) and groups[_class_key(part.kind)]:
            yield part, groups[_class_key(part.kind)].pop(0)


def _class_key(name: str) -> str:
    return name.split(">")[-1].replace("_", "").lower()


def _by_class(tree: Tree) -> dict[str, list[Tree]]:
    """The members of a list, which are named dense, dense_1, conv2d, ... with gaps."""
    members = []
    for name, branch in tree.children.items():
        match: Any = re.fullmatch(r"(.*?)(?:_(\d+))?", name, re.DOTALL)
        members.append((_class_key(match[1]), int(match[2] or 0), branch))
    groups = defaultdict(list)
    for key, _, branch in sorted(members, key=lambda member: member[:2]):
        groups[key].append(branch)
    return groups


def _load_object(part: Part, target: Any, tree: Tree, sources: Sources) -> None:
    """Walk the attributes of `target` that the file names."""
    if isinstance(target, keras.Variable):
        if tree.array is not None and id(target) not in sources:
            assign(part, target, tree.array.read())
            sources[id(target)] = tree.array
    elif isinstance(target, list | tuple | dict):
        groups = _by_class(tree)
        for key, item in target.items() if isinstance(target, dict) else enumerate(target):
            same_class = groups[_class_key(type(item).__name__)]
            if str(key) in tree.children:
                _load_object(part, item, tree.at(str(key)), sources)
            elif same_class and getattr(item, "weights", None):
                _load_object(part, item, same_class.pop(0), sources)
    elif isinstance(target, keras.Model) and keras_api.functional(target) is not None:
        _load_part(Part.of(target), tree, sources)
    elif isinstance(target, keras.Layer):
        inner = {id(v) for layer in keras_api.all_layers(target)[1:] for v in layer.weights}
        own = [v for v in target.weights if id(v) not in inner and v.name != "rnn_state"]
        for variable, branch in zip(own, tree.at("vars").numbered(), strict=False):
            _load_object(part, variable, branch, sources)
        for name, branch in tree.children.items():
            if name not in ("states", "_states") and not name.endswith(("variables", "weights")):
                _load_object(part, _attribute(target, name), branch, sources)
        for variable in own:
            _load_object(part, variable, tree.at(variable.name), sources)


def _attribute(layer: keras.Layer, name: str) -> Any:
    for spelling in (name, f"_{name}", name.lstrip("_"), _ATTRIBUTES.get(name, name)):
        if (found := getattr(layer, spelling, None)) is not None:
            return found
    return None
