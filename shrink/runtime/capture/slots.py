"""Turns the operations of a trace in progress into instructions over numbered slots."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import tensorflow as tf

from shrink.internals import keras_api, tf_api, tf_ops
from shrink.runtime.capture.digests import SHAPE_OPS, Digests, digest_of
from shrink.runtime.capture.instructions import Frame, Instruction, Program

_ATTACHED = {"mask": keras_api.mask_of, "logits": keras_api.logits_of}
_HANDLES = (tf.resource, tf.variant)


class Slots:
    """The program so far. `refuse` is told why the code of the present frame cannot be one."""

    def __init__(self, refuse: Callable[[str], None]) -> None:
        self.graph, self._refuse = tf.compat.v1.get_default_graph(), refuse
        self.program: Program = []
        self.tensors: list[tf.Tensor] = []  # by slot
        # By slot: the mask that its tensor is made with. Keras keeps it in an attribute.
        self.masks: list[tf.Tensor | None] = []
        self.digests = Digests()
        self.frames: list[Frame] = []
        self._slots: dict[Any, int] = {}
        self._carried: dict[int, tf.Tensor | None] = {}  # the masks as they are by now
        self._seen = 0
        tf_ops.mark_seeds(self.graph)

    @property
    def frame(self) -> Frame | None:
        return self.frames[-1] if self.frames else None

    def new_ops(self) -> list[tf.Operation]:
        """Those that were traced since the last time."""
        ops = self.graph.get_operations()[self._seen :]
        self._seen += len(ops)
        return list(ops)

    def catch_up(self) -> None:
        for op in self.new_ops():
            if op.type not in ("Placeholder", "Const", "NoOp"):  # `_slot_of` adds those in use
                self._add_op(op)

    def add(
        self,
        name: str,
        function: Callable[..., Sequence[Any]],
        inputs: Sequence[Any],
        outputs: Sequence[tf.Tensor],
        key: Hashable = (),
        **fields: Any,
    ) -> None:
        read = tuple(map(self._slot_of, inputs))
        made = tuple(map(self.bind, outputs))
        self.program.append(
            Instruction(name, function, read, made, (name, key), self.frame, **fields)
        )

    def bind(self, tensor: tf.Tensor, mask: tf.Tensor | None = None) -> int:
        """A new slot, which stands for `tensor` from now on."""
        slot = self._slots[tensor.ref()] = len(self.tensors)
        self.tensors.append(tensor)
        self.masks.append(mask)
        self._carried[slot] = mask
        return slot

    def given(self, tensors: Sequence[tf.Tensor], label: Hashable) -> tuple[int, ...]:
        """The slots of inputs, or of a sublayer's results."""
        for index, tensor in enumerate(tensors):
            self.digests.name(tensor, (label, index))
        return tuple(self.bind(tensor, keras_api.mask_of(tensor)) for tensor in tensors)

    def unpack(self, tensors: Sequence[tf.Tensor], label: Hashable) -> None:
        """Give slots to their masks and logits at once, since a later layer may strip a mask."""
        for index, tensor in enumerate(tensors):
            for name, read in _ATTACHED.items():
                if tf.is_symbolic_tensor(part := read(tensor)) and part is not tensor:
                    self.digests.name(part, (label, index, name))
                    self.add(name, lambda t, f=read: [f(t)], [tensor], [part], kind="ordered")

    def use(self, tensor: tf.Tensor) -> int:
        """The slot of `tensor` together with the mask that it now has."""
        slot, mask = self._slot_of(tensor), keras_api.mask_of(tensor)
        if mask is not self._carried[slot]:
            operands = [tensor] if mask is None else [tensor, mask]
            self.add("set_mask", _with_mask, operands, [tensor], kind="ordered")
            slot = self._slot_of(tensor)
            self.masks[slot] = self._carried[slot] = mask
        return slot

    def follow_masks(self, slots: Sequence[int]) -> None:
        """After a sublayer has read these. It strips the same masks whenever it runs."""
        self._carried.update({slot: keras_api.mask_of(self.tensors[slot]) for slot in slots})

    def is_constant(self, tensor: tf.Tensor) -> bool:
        return tensor.op.type == "Const" or self._captured(tensor) is not None

    def _captured(self, tensor: tf.Tensor) -> Any:
        return next((outer for outer, inner in self.graph.captures if inner is tensor), None)

    def _slot_of(self, tensor: Any) -> int:
        if tensor.ref() in self._slots:
            return self._slots[tensor.ref()]
        if not tf.is_symbolic_tensor(tensor):
            value = tensor
        elif tensor.op.type == "Const":
            value = tf.get_static_value(tensor)
        else:
            value = self._captured(tensor)
        if value is None or tensor.dtype in _HANDLES:
            self._refuse("it uses a tensor from inside another layer, or from outside its call")
            return self.bind(tensor)
        dtype = tensor.dtype
        self.digests.constant(tensor, value)
        self.add(
            "constant", lambda: [tf.convert_to_tensor(value, dtype)], [], [tensor], digest_of(value)
        )
        return self._slots[tensor.ref()]

    def _add_op(self, op: tf.Operation) -> None:
        if reason := _why_not_repeated(op):
            self._refuse(reason)
            self.given(op.outputs, op.name)
            return
        kind, attrs, count, device = op.type, tf_ops.attributes_of(op), len(op.outputs), op.device

        def run(*inputs: tf.Tensor) -> list[tf.Tensor]:
            if not device:
                return tf_ops.run_op(kind, inputs, attrs, count)
            with tf.device(device):
                return tf_ops.run_op(kind, inputs, attrs, count)

        role = "shape" if kind in SHAPE_OPS else "ordered" if tf_api.is_stateful(kind) else "pure"
        key = (repr(attrs), device)
        self.add(kind, run, op.inputs, op.outputs, key, kind=role if count else "effect")
        self.digests.follow(op)
        for tensor in op.outputs:
            if (logits := keras_api.logits_of(tensor)) is not None:
                self.add("set_logits", _with_logits, [tensor, logits], [tensor])


def _why_not_repeated(op: tf.Operation) -> str:
    if tf_ops.calls_functions(op):
        return f"it has a loop, a branch or a compiled function of TensorFlow's ({op.type})"
    if any(tensor.dtype in _HANDLES for tensor in (*op.inputs, *op.outputs)):
        return f"it uses a tf.Variable, a table or a TensorArray ({op.type})"
    return "it replaces a gradient" if tf_api.has_custom_gradient(op) else ""


def _with_mask(tensor: tf.Tensor, mask: tf.Tensor | None = None) -> list[tf.Tensor]:
    copy = tf.identity(tensor)
    keras_api.set_mask(copy, mask)
    if (logits := keras_api.logits_of(tensor)) is not None:
        keras_api.set_logits(copy, logits)
    return [copy]


def _with_logits(tensor: tf.Tensor, logits: tf.Tensor) -> list[tf.Tensor]:
    keras_api.set_logits(tensor, logits)
    return [tensor]


def traced_in(structure: Any) -> list[tf.Tensor]:
    return [item for item in keras.tree.flatten(structure) if tf.is_symbolic_tensor(item)]
