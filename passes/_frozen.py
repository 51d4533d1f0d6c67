"""What the passes that store frozen weights in fewer bits share."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import keras

from shrink.internals import keras_api
from shrink.ir import edit, faithful, packing, reach
from shrink.ir.workload import Workload
from shrink.pass_api import Alternatives, Declined, ModelPass, Rewrite
from shrink.runtime.memory.allowance import variable_bytes
from shrink.runtime.packing.layers import PackedLayer
from shrink.sizes import format_size

SMALLEST = 4096  # elements: smaller weights save nothing, and first layers are the most delicate
_BITS_FOR_A_WEIGHT = {16: 16, 8: 8, 4: 4.5}


class _Use(NamedTuple):
    owner: keras.Layer  # the layer itself, or the stock attention layer that holds it
    rank: int  # of its input


class FrozenWeights(ModelPass):
    """Replaces each frozen Dense, EinsumDense and Embedding layer by a packed one."""

    tier = "approximate"
    bits: ClassVar[int]
    handicap: ClassVar[float] = 1.0
    kinds: ClassVar[str] = "Embedding, Dense or EinsumDense"

    @abstractmethod
    def describe_storage(self) -> str:
        """The end of the summary."""

    def weights_of(self, layer: keras.Layer) -> Sequence[keras.Variable]:
        """Those that this pass could store in fewer bits."""
        kernels = packing.kernels_of(layer)
        return [w for w in kernels if 8 * variable_bytes(w) > self.bits * math.prod(w.shape)]

    def replacement(
        self, layer: keras.Layer, rank: int, new_name: Callable[[str], str]
    ) -> list[keras.Layer]:
        """The layers in place of one whose input has this `rank`."""
        return [packing.packed(layer, self.bits)]

    def fill(self, layer: keras.Layer, new: Sequence[keras.Layer]) -> None:
        assert isinstance(new[0], PackedLayer)
        packing.pack_values(new[0], layer)

    def why_not_with_own_step(self, workload: Workload) -> str:
        return edit.obstacle(workload) or ""

    def propose(self, workload: Workload) -> Alternatives | Declined:
        if reason := edit.obstacle(workload):
            return Declined(reason)
        if not any(map(self._is_frozen, keras_api.all_layers(workload.model))):
            return Declined(f"no large {self.kinds} layer is frozen")
        calls, names = _calls(workload), reach.names_of(workload)
        frozen = {names[each]: each for each in calls if each in names and self._is_frozen(each)}
        if not frozen:
            return Declined(f"no large {self.kinds} layer is frozen, and called on dense tensors")
        tied = edit.tied_layers(workload)
        free = [n for n, layer in frozen.items() if id(calls[layer].owner) not in tied]
        if not free:
            return Declined(
                "the frozen weights are tied to other layers, which need them as floats"
            )
        kept = faithful.unreplaceable(
            workload,
            free,
            lambda name: self.replacement(frozen[name], calls[frozen[name]].rank, str),
        )
        if not (chosen := tuple(name for name in free if name not in kept)):
            return Declined(faithful.why_none(kept))
        weights = [weight for name in chosen for weight in self.weights_of(frozen[name])]
        after = sum(math.prod(w.shape) for w in weights) * _BITS_FOR_A_WEIGHT[self.bits] / 8
        summary = (
            f"Stores {format_size(sum(map(variable_bytes, weights)))} of frozen weights as "
            f"{format_size(int(after))} of {self.describe_storage()}.{faithful.note_on(kept)}"
        )
        rewrite = Rewrite(self.name, self.tier, chosen, summary)
        return Alternatives([rewrite], handicap=self.handicap)

    def apply(self, workload: Workload, rewrite: Rewrite, *, values: bool) -> Workload:
        calls, new_name = _calls(workload), edit.name_maker(workload.model)
        names = reach.names_of(workload)
        chosen = [layer for layer in calls if names.get(layer) in rewrite.layers]
        edits = {
            id(layer): edit.Edit(self.replacement(layer, calls[layer].rank, new_name))
            for layer in chosen
        }
        result = edit.rewritten(workload, edits)
        for layer in chosen if values else ():
            self.fill(layer, edits[id(layer)].layers)
        return result

    def _is_frozen(self, layer: keras.Layer) -> bool:
        weights, trained = self.weights_of(layer), set(map(id, layer.trainable_weights))
        is_large = sum(math.prod(weight.shape) for weight in weights) >= SMALLEST
        return is_large and trained.isdisjoint(map(id, weights))


def _calls(workload: Workload) -> dict[keras.Layer, _Use]:
    """The layers that an edit can replace, but for those that get sparse or ragged tensors."""
    graph, found, irregular = reach.graph_of(workload), {}, set()
    for node in (node for node in graph.nodes if isinstance(node.operation, keras.Layer)):
        tensors = graph.tensors_of(node.inputs)
        for layer in (node.operation, *reach.projections_in(node.operation)):
            found[layer] = _Use(node.operation, tensors[0].ndim if tensors else 0)
        if any(tensor.sparse or tensor.ragged for tensor in tensors):
            irregular.add(node.operation)
    return {layer: use for layer, use in found.items() if use.owner not in irregular}
