"""The pair of stock layers that replaces a layer at low rank.

One factor has orthonormal vectors and the other carries the scale, so that the product has the
same L2 penalty and the same norms as that factor alone. It inherits the regularizer and the
constraint. The other is then held at unit norm, or it could grow and let the product evade them.
"""

import math
import string
from dataclasses import dataclass
from typing import Any

import keras
from keras import constraints, layers, regularizers

from shrink.ir.weights import Matrix, is_plain
from shrink.runtime.clones import remake

_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_REGULARIZERS = (regularizers.L1, regularizers.L2, regularizers.L1L2)
_NORMS = (constraints.MaxNorm, constraints.MinMaxNorm, constraints.UnitNorm)


@dataclass(frozen=True)
class Factorable:
    """A layer that multiplies by one matrix."""

    layer: keras.Layer
    matrix: Matrix
    # For EinsumDense: the letters of its input, of the kernel's two halves, and of its output.
    letters: tuple[str, str, str, str] | None = None

    @property
    def is_table(self) -> bool:
        return isinstance(self.layer, layers.Embedding)

    @property
    def kernel(self) -> keras.Variable:
        return self.layer.weights[0]

    @property
    def input_axes(self) -> int:
        """How many of the kernel's leading axes make up the matrix's rows."""
        return len(self.letters[1]) if self.letters else len(self.kernel.shape) - 1

    @property
    def keeps_its_rules(self) -> bool:
        """Whether the regularizer and the constraint mean the same on a factor."""
        regularizer, constraint = self.kernel.regularizer, self.kernel.constraint
        if regularizer is not None and type(regularizer) not in _REGULARIZERS:
            return False
        if constraint is None:
            return True
        if type(constraint) not in _NORMS:
            return False
        shape = self.kernel.shape
        axes = {axis % len(shape) for axis in keras.tree.flatten(constraint.axis)}
        wanted = {1} if self.is_table else set(range(self.input_axes))
        return {a for a in axes if shape[a] > 1} == {a for a in wanted if shape[a] > 1}

    def pair(self, rank: int, first_name: str) -> list[keras.Layer]:
        """Two unbuilt layers, whose fresh product has the spread of the original's initializer."""
        layer, (rows, columns) = self.layer, self.matrix.shape
        regularizer, constraint = self.kernel.regularizer, self.kernel.constraint
        span = columns if self.is_table else rows  # the length of the orthonormal vectors
        growth = math.sqrt(span / rank)
        if getattr(regularizer, "l1", 0):
            # Fewer and larger entries: this keeps the penalty's size.
            l1, l2 = float(regularizer.l1), float(getattr(regularizer, "l2", 0))
            regularizer = regularizers.L1L2(l1 * growth, l2)
        scaled = _uniform(math.hypot(*self.matrix.initial_spread()) * growth)
        unit = _uniform(1 / math.sqrt(span))
        ruled = regularizer is not None or constraint is not None
        axes = [1] if self.is_table else list(range(self.input_axes))
        held = {
            "kernel_initializer": unit,
            "kernel_regularizer": None,
            "kernel_constraint": constraints.UnitNorm(axes) if ruled else None,
        }
        bare = {"name": first_name, "activity_regularizer": None}
        if self.is_table:
            # Not from its config, which may spell out a whole pretrained table.
            own = {"dtype": layer.dtype_policy, "trainable": layer.trainable}
            rules = scaled, regularizer, constraint, layer.mask_zero
            named = {"name": layer.name, "activity_regularizer": layer.activity_regularizer}
            return [
                layers.Embedding(rows, rank, *rules, **own, **bare),
                layers.Dense(columns, use_bias=False, **held, **own, **named),
            ]
        first = {**held, **bare, "activation": None, "bias_regularizer": None}
        second: dict[str, Any] = {"kernel_initializer": scaled, "kernel_regularizer": regularizer}
        second |= {"kernel_constraint": constraint}
        if self.letters:
            inputs, summed, made, outputs = self.letters
            middle = "".join(c for c in inputs if c not in summed)
            new = next(c for c in string.ascii_letters if c not in inputs + outputs)
            shape = (*[None] * (len(middle) - 1), rank)
            first |= {"equation": f"{inputs},{summed}{new}->{middle}{new}", "output_shape": shape}
            first |= {"bias_axes": None}
            sizes = dict(zip(made, self.kernel.shape[len(summed) :], strict=True))
            second |= {"equation": f"{middle}{new},{new}{made}->{outputs}"}
            second |= {"output_shape": tuple(sizes.get(c) for c in outputs[1:])}
            if constraint is not None:
                config = {**constraint.get_config(), "axis": 0}
                second["kernel_constraint"] = type(constraint).from_config(config)
        elif isinstance(layer, layers.Dense):
            first |= {"units": rank, "use_bias": False}
        else:
            first |= {"filters": rank, "use_bias": False}
            second |= {"strides": 1}
        return [remake(layer, **first), remake(layer, **second)]


def _uniform(deviation: float) -> keras.Initializer:
    return keras.initializers.RandomUniform(-deviation * math.sqrt(3), deviation * math.sqrt(3))


def factorable(layer: Any, input_rank: int) -> Factorable | None:
    kind = type(layer)
    pointwise = kind in _CONVOLUTIONS and set(layer.kernel_size) == {1} and layer.groups == 1
    if not (pointwise or kind in (layers.Dense, layers.Embedding, layers.EinsumDense)):
        return None
    if not is_plain(layer):
        return None
    kernel = layer.weights[0]
    if kind is not layers.EinsumDense:
        return Factorable(layer, Matrix(layer, kernel, kernel.shape[-1]))
    letters = _einsum_letters(layer.equation, input_rank)
    if letters is None:
        return None
    columns = math.prod(kernel.shape[len(letters[1]) :])
    return Factorable(layer, Matrix(layer, kernel, columns), letters)


def _einsum_letters(equation: str, input_rank: int) -> tuple[str, str, str, str] | None:
    """None unless the kernel's axes are those summed over, followed by those it adds."""
    unused = "".join(c for c in string.ascii_lowercase if c not in equation)
    named = len(equation.split(",")[0].replace("...", ""))
    operands, outputs = equation.replace("...", unused[: input_rank - named]).split("->")
    inputs, kernel = operands.split(",")
    summed = "".join(c for c in kernel if c in inputs and c not in outputs)
    made = "".join(c for c in kernel if c in outputs and c not in inputs)
    if not summed or not made or kernel != summed + made or inputs[0] != outputs[0]:
        return None
    return inputs, summed, made, outputs
