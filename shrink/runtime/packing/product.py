"""The product of a layer's input with a packed kernel, whose float form is never kept."""

import math
from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from shrink.internals import tf_api
from shrink.runtime.lora import terms_of
from shrink.runtime.packing.matrix import PackedMatrix
from shrink.runtime.snapshot import barrier

# The elements that are expanded at once. Joining the results of several slabs costs time in
# proportion to the positions, so only a kernel that is applied once to each row is cut finely.
_LARGEST_SLAB, _SMALLEST_SLAB, _SLABS_FOR_ROWS = 2**25, 2**18, 16


def can_pack(equation: str) -> bool:
    """Whether the input's gradient is an einsum too, and no label is repeated."""
    given, kernel, output = (term.replace("...", ".") for term in terms_of(equation))
    is_simple = all(len(set(term)) == len(term) for term in (given, kernel, output))
    is_product = bool(set(kernel) - set(output)) and "." not in kernel
    return is_simple and is_product and set(given) <= {*kernel, *output}


class PackedKernel:
    """A kernel of `shape` for an einsum. It is stored with the summed axes last."""

    def __init__(
        self, layer: keras.Layer, prefix: str, equation: str, shape: Sequence[int], bits: int
    ) -> None:
        self._given, kernel, self._output = terms_of(equation)
        self._order = sorted(range(len(shape)), key=lambda axis: kernel[axis] not in self._output)
        self._labels = "".join(kernel[axis] for axis in self._order)
        self._shape = [shape[axis] for axis in self._order]
        rows = math.prod(n for n, label in zip(shape, kernel, strict=True) if label in self._output)
        self.matrix = PackedMatrix(layer, prefix, rows, math.prod(shape) // rows, bits)

    def assign(self, kernel: np.ndarray) -> None:
        self.matrix.assign(kernel.transpose(self._order).reshape(self.matrix.rows, -1))

    def expanded(self, dtype: str) -> tf.Tensor:
        stored = tf.reshape(self.matrix.expand(self.matrix.read(), dtype), self._shape)
        return tf.transpose(stored, np.argsort(self._order))

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        given, labels, output = self._given, self._labels, self._output
        slabs, stored = list(self._slabs(inputs)), self.matrix.read()

        def expand(slab: slice, *after: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            # Without the barrier, all layers would be expanded at the start, and only once.
            held = barrier([*after, *stored])
            parts, each = held[len(after) :], self.matrix.rows // self._shape[0]
            if len(slabs) > 1:
                parts = [part[slab.start * each : slab.stop * each] for part in parts]
            kernel = self.matrix.expand(parts, inputs.dtype)
            return held[0], tf.reshape(kernel, [slab.stop - slab.start, *self._shape[1:]])

        def backward(incoming: tf.Tensor) -> list[tf.Tensor]:
            parts, total = [tf.convert_to_tensor(incoming)], list[tf.Tensor]()
            if len(slabs) > 1:
                parts = tf.split(parts[0], [s.stop - s.start for s in slabs], self._axis())
            for slab, part in zip(slabs, parts, strict=True):
                term = tf.einsum(f"{output},{labels}->{given}", *expand(slab, part, *total))
                total = [total[0] + term if total else term]
            return total

        with tf_api.unrecorded():
            made: list[tf.Tensor] = []
            for slab in slabs:
                operands = expand(slab, inputs, *made[-1:])
                made.append(tf.einsum(f"{given},{labels}->{output}", *operands))
            outputs = tf.concat(made, self._axis()) if len(slabs) > 1 else made[0]
        tf_api.record_gradient([outputs], [inputs], backward)
        return outputs

    def _slabs(self, inputs: tf.Tensor) -> Iterator[slice]:
        """Ranges of the first stored axis."""
        length, elements, most = self._shape[0], math.prod(self._shape), _LARGEST_SLAB
        if inputs.shape.rank == 2:
            most = min(most, max(elements // _SLABS_FOR_ROWS, _SMALLEST_SLAB))
        count = 1 if self._labels[0] in self._given else -(-elements // most)
        step = -(-length // count)
        return (slice(start, min(start + step, length)) for start in range(0, length, step))

    def _axis(self) -> int:
        """The output's axis that the slabs lie along."""
        before, _, after = self._output.partition(self._labels[0])
        return -len(after) - 1 if "..." in before else len(before)
