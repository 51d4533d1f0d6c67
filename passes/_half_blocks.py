"""For float16: which dtype the code between a block's layers gets.

A layer casts its inputs, and `keras.ops` promotes them, but `x + y` on TensorFlow's tensors does
neither. So that code must see one dtype. It runs in 16 bits where all its operands have them, and
its block then takes 16-bit inputs. Otherwise its 16-bit operands are widened to float32.
"""

from collections.abc import Collection, Hashable, Sequence

import keras

from shrink.internals import keras_api
from shrink.ir.reach import Nesting, block_of
from shrink.runtime.analysis.graph import Graph, Node
from shrink.runtime.capture.instructions import Fragment, Instruction
from shrink.runtime.wrappers import LayerChain

# TensorFlow's names for the simple arithmetic and reshaping that may be handed 16 bits.
_SAFE = frozenset({
    "Add", "AddV2", "Sub", "Mul", "Neg", "Maximum", "Minimum", "ConcatV2", "Pack", "Unpack",
    "Split", "SplitV", "StridedSlice", "Slice", "Reshape", "Transpose", "ExpandDims", "Squeeze",
    "Pad", "PadV2", "Relu", "Relu6", "LeakyRelu", "Tanh", "Erf", "Erfc", "Identity", "swish_impl",
    "set_mask",
})  # fmt: skip
# Gelu is made of such operations, and of a power or a division by a constant.
_IN_GELU = {"Pow": "Tanh", "RealDiv": "Erf"}


def operands(node: Node, graph: Graph) -> list[int]:
    """The float32 inputs whose numbers the node reads, and not only their shapes or masks."""
    floats = [v for v in node.inputs if graph.tensors[v].dtype == "float32"]
    if not isinstance(fragment := node.operation, Fragment):
        return floats
    read = {slot for each in _on_numbers(fragment) for slot in each.inputs}
    return [
        v for v, s in zip(node.inputs, fragment.inputs, strict=True) if v in floats and s in read
    ]


def _on_numbers(fragment: Fragment) -> list[Instruction]:
    return [each for each in fragment.instructions if each.kind != "shape" and each.name != "mask"]


def is_safe(node: Node, graph: Graph) -> bool:
    """Whether a fragment does nothing to its operands that needs float32."""
    fragment, given = node.operation, operands(node, graph)
    data = {slot for v, slot in zip(node.inputs, fragment.inputs, strict=True) if v in given}
    names = {each.name for each in fragment.instructions}
    for each in _on_numbers(fragment):
        if not data.isdisjoint(each.inputs):
            in_gelu = _IN_GELU.get(each.name) in names and each.inputs[1] not in data
            if each.name not in _SAFE and not in_gelu:
                return False
            data.update(each.outputs)
    return True


def place_of(fragment: Fragment) -> Hashable:
    """It is the same in each trace of the fragment's block."""
    return block_of(fragment), fragment.instructions[-1].name


class BlockTypes:
    """Settles the dtypes in an opened `graph`, whose `halved` layers compute in 16 bits.

    The values in `exact` must be float32, and so must the code of blocks of the `strict` classes.

    Attributes:
        mixed: The blocks that take 16-bit inputs. The others cast theirs to float32.
        widened: The halved layers whose results are cast to float32.
    """

    def __init__(
        self,
        graph: Graph,
        model: keras.Model,
        halved: Collection[keras.Layer],
        exact: Collection[int],
        strict: Collection[type],
    ) -> None:
        self._graph, self._halved = graph, halved
        self._blocks = Nesting(model).around
        self._makers = {value_id: node for node in graph.nodes for value_id in node.outputs}
        self._wide: set[Node] = set()  # fragments that must be given float32
        self.widened: set[keras.Layer] = set()
        entered = {block for node in graph.nodes for block in self._blocks(node)}
        self.mixed = {block for block in entered if _can_mix(block) and type(block) not in strict}
        for node in graph.nodes:
            if isinstance(node.operation, Fragment):
                block = block_of(node.operation)
                if node.variables or type(block) in strict:
                    self._wide.add(node)
                if node.variables or any(v in exact for v in operands(node, graph)):
                    self.mixed.discard(block)  # its policy would reach its weights and casts
        state = None
        while state != (state := (len(self.mixed), len(self._wide), len(self.widened))):
            self._fed: set[keras.Layer] = set()
            self._follow()
            self.mixed &= self._fed

    def _follow(self) -> None:
        """One pass forward. Each step only takes away 16 bits, so repeating it comes to rest."""
        narrow: set[int] = set()
        for node in self._graph.nodes:
            given = operands(node, self._graph)
            arriving = [v for v in given if self._arrives_narrow(v, v in narrow, node)]
            if isinstance(node.operation, keras.Layer):
                is_narrow = node.operation in self._halved and node.operation not in self.widened
            else:
                is_narrow = bool(given) and arriving == given and node not in self._wide
                if not is_narrow and isinstance(node.operation, Fragment):
                    for value_id in arriving:
                        self._widen(value_id, node)
            narrow.update(node.outputs if is_narrow else ())
        for value_id in self._graph.outputs:
            self._arrives_narrow(value_id, value_id in narrow, None)

    def _arrives_narrow(self, value_id: int, is_narrow: bool, reader: Node | None) -> bool:
        source, target = self._blocks(self._makers.get(value_id)), self._blocks(reader)
        if not is_narrow:  # Keras takes such a block's policy for the dtype of its results
            self.mixed -= {b for b in source if b not in target and _states_its_shape(b)}
        for block in _entered(source, target):
            self._fed.add(block)
            if not (is_narrow := is_narrow and block in self.mixed):
                self.mixed.discard(block)
        return is_narrow

    def _widen(self, value_id: int, reader: Node) -> None:
        maker = self._makers[value_id]
        if entered := _entered(self._blocks(maker), self._blocks(reader)):
            self.mixed.discard(entered[-1])
        elif isinstance(maker.operation, keras.Layer):
            self.widened.add(maker.operation)
        else:
            self._wide.add(maker)


def _entered(source: Sequence[keras.Layer], target: Sequence[keras.Layer]) -> list[keras.Layer]:
    """The blocks that cast a value on its way."""
    return [block for block in target if block not in source and type(block) is not LayerChain]


def _can_mix(block: keras.Layer) -> bool:
    return bool(block.autocast and block.dtype_policy.name == "float32")


def _states_its_shape(block: keras.Layer) -> bool:
    stock = (keras.Layer.compute_output_shape, keras.Model.compute_output_shape)
    return type(block).compute_output_shape not in stock and not keras_api.is_stock_graph(block)
