"""Reads a Keras SavedModel as data: its configuration and its checkpoint. No graph in it runs."""

import functools
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import descriptor_pool, message_factory, unknown_fields

from shrink.errors import InputError
from shrink.read.files import containers, limits
from shrink.read.legacy.weight_trees import Tree
from shrink.read.legacy.weights import StoredArray


@functools.cache
def _empty_message() -> Any:
    """Not `empty_pb2`, which TensorFlow leaves unloaded: an install may have replaced it since."""
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(b"\x0a\x01f\x22\x07\x0a\x05Empty")  # a file "f" with `message Empty {}`
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Empty"))


def _fields(message: bytes, *numbers: int) -> list[Any]:
    """The values at a path of field numbers in a protocol buffer, whose classes are private."""
    found: list[Any] = [message]
    for number in numbers:
        parsed = [_empty_message().FromString(value) for value in found]
        fields = (field for one in parsed for field in unknown_fields.UnknownFieldSet(one))
        found = [field.data for field in fields if field.field_number == number]
    return found


def _field(message: bytes, number: int, default: Any) -> Any:
    return next(iter(_fields(message, number)), default)


def read_metadata(folder: Path) -> dict[str, Any]:
    """What Keras recorded about the model: `model_config`, `training_config` and its version."""
    containers.check_no_links_out(folder)
    if (separate := folder / "keras_metadata.pb").is_file():
        # SavedMetadata.nodes, of which the root has node_id 0; then its metadata.
        nodes = _fields(separate.read_bytes(), 1)
        texts = [_field(node, 5, b"") for node in sorted(nodes, key=lambda n: _field(n, 2, 0))]
    else:
        # Before TensorFlow 2.5: meta_graphs, object_graph_def, nodes; then user_object, metadata.
        nodes = _fields((folder / "saved_model.pb").read_bytes(), 2, 7, 1)
        texts = [b"".join(_fields(node, 4, 3)) for node in nodes[:1]]
    if not any(texts[:1]):
        raise InputError(
            f"{folder} is a TensorFlow SavedModel without Keras's record of its layers, as "
            "`tf.saved_model.save` and `model.export` write. Save it with `model.save` instead."
        )
    return dict(limits.parse_config(texts[0]))


def read_checkpoint(prefix: Path) -> tuple[Tree, dict[int, dict[str, StoredArray]]]:
    """The objects in a checkpoint, and the optimizer's slots for the id of each stored array."""
    try:
        reader = tf.train.load_checkpoint(str(prefix))
        nodes = _fields(reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH"), 1)
    except (tf.errors.OpError, ValueError) as error:
        raise containers.damaged(prefix, error) from None
    shapes = reader.get_variable_to_shape_map()
    trees = [Tree() for _ in nodes]
    for tree, node in zip(trees, nodes, strict=True):
        for child in _fields(node, 1):
            tree.children[_field(child, 2, b"").decode()] = trees[_field(child, 1, 0)]
        for key in map(bytes.decode, _fields(node, 2, 3)):
            if key.endswith("VARIABLE_VALUE"):
                read = functools.partial(reader.get_tensor, key)
                tree.array = StoredArray(key, tuple(shapes[key]), read)
    slots: dict[int, dict[str, StoredArray]] = {}
    for slot in (slot for node in nodes for slot in _fields(node, 3)):
        weight, state = (trees[_field(slot, number, 0)].array for number in (1, 3))
        if state is not None:
            slots.setdefault(id(weight), {})[_field(slot, 2, b"").decode()] = state
    return trees[0], slots
