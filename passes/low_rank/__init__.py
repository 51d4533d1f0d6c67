"""Factor large matrices into pairs: an n x m kernel becomes n x r and r x m.

Each alternative gives one rank to every layer that it makes smaller. When trained weights are
carried over, the same memory is shared out again by the layers' spectra or, with data, by their
outputs.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from shrink.ir import edit, faithful, probe, reach
from shrink.ir.shapes import sample_shapes
from shrink.ir.weights import TRAINING_COPIES, all_have_values, copy_small, worth_carrying
from shrink.ir.workload import Workload
from shrink.pass_api import Alternatives, Declined, ModelPass, Rewrite
from shrink.runtime.analysis.graph import Node

from . import factor
from .pairs import Factorable, factorable

_SMALLEST = 4096  # elements
_SMALLEST_SHARE = 0.02  # of the largest layer
_LOWEST_RANK = 2
_STEP = 0.98  # from one alternative's rank to the next
_SAMPLE_ROWS = 4096
_SAMPLE_ELEMENTS = 2**24


@dataclass
class _Candidate:
    """A layer that may be factored, with what that costs and saves, in elements."""

    form: Factorable
    vectors: int  # that one batch sends through the matrix

    @property
    def size(self) -> int:
        return math.prod(self.form.matrix.shape)

    @property
    def span(self) -> int:
        """The weights that one rank takes."""
        return sum(self.form.matrix.shape)

    @property
    def copies(self) -> int:
        return TRAINING_COPIES if self.form.kernel.trainable else 1

    @property
    def rank_cost(self) -> int:
        return self.copies * self.span + self.vectors

    @property
    def highest_rank(self) -> int:
        """The highest that saves memory, with the new activation counted."""
        return int(_STEP * self.copies * self.size / self.rank_cost)


class LowRank(ModelPass):
    name = "low-rank"
    tier = "structural"
    after = ("early-pool",)

    def why_not_with_own_step(self, workload: Workload) -> str:
        return edit.obstacle(workload) or ""

    def propose(self, workload: Workload) -> Alternatives | Declined:
        if reason := edit.obstacle(workload):
            return Declined(reason)
        found = _candidates(workload)
        found = {n: c for n, c in found.items() if c.size >= _SMALLEST}
        found = {n: c for n, c in found.items() if c.highest_rank >= _LOWEST_RANK}
        if not found:
            return Declined("no Dense, Embedding, EinsumDense or 1x1 convolution is large enough")
        tied = edit.tied_layers(workload)
        found = {n: c for n, c in found.items() if id(c.form.layer) not in tied}
        if not found:
            return Declined("the large weights are tied to other layers, which need them whole")
        found = {n: c for n, c in found.items() if c.form.keeps_its_rules}
        if not found:
            return Declined("the large layers' regularizers or constraints do not hold for factors")
        forms = {name: c.form for name, c in found.items()}
        kept = faithful.unreplaceable(
            workload, list(found), lambda name: forms[name].pair(_LOWEST_RANK, "factor")
        )
        if not (found := {n: c for n, c in found.items() if n not in kept}):
            return Declined(faithful.why_none(kept))
        largest = max(c.size for c in found.values())
        found = {n: c for n, c in found.items() if c.size >= _SMALLEST_SHARE * largest}
        rewrites, rank = [], max(c.highest_rank for c in found.values())
        while rank >= _LOWEST_RANK:
            ranks = {name: rank for name, c in found.items() if rank <= c.highest_rank}
            rewrites.append(self._rewrite(found, ranks, faithful.note_on(kept)))
            rank = min(rank - 1, round(rank * _STEP))
        return Alternatives(rewrites)

    def apply(self, workload: Workload, rewrite: Rewrite, *, values: bool) -> Workload:
        ranks = dict(rewrite.settings["ranks"])
        found = {name: c for name, c in _candidates(workload).items() if name in ranks}
        carried = {name: c for name, c in found.items() if values and _is_carried(workload, c)}
        spectra = _spectra(workload, carried, ranks)
        if spectra:
            costs = np.array([(c.rank_cost, c.span) for c in carried.values()])
            energies = [spectrum.energy for spectrum in spectra.values()]
            shared = factor.share_ranks(energies, [ranks[name] for name in carried], costs)
            ranks.update(zip(carried, shared, strict=True))

        new_name = edit.name_maker(workload.model)
        pairs = {
            name: c.form.pair(ranks[name], new_name(f"{c.form.layer.name}_factor"))
            for name, c in found.items()
        }
        edits = {id(found[name].form.layer): edit.Edit(pair) for name, pair in pairs.items()}
        result = edit.rewritten(workload, edits)
        for name, candidate in found.items():
            layer, (first, second) = candidate.form.layer, pairs[name]
            sources = [candidate.form.kernel, *layer.weights]  # both factors follow the kernel
            for new, old in zip([*first.weights, *second.weights], sources, strict=True):
                new.trainable = old.trainable
            if values:
                copy_small(getattr(second, "bias", None), getattr(layer, "bias", None))
            if name in spectra:
                _assign(candidate.form, pairs[name], spectra.pop(name), ranks[name])
        return result

    def describe(self, before: Workload, after: Workload, rewrite: Rewrite) -> Rewrite:
        found, factored = _candidates(before), _candidates(after)
        ranks = {name: factored[name].form.matrix.shape[0] for name in rewrite.layers}
        return self._rewrite(found, ranks, rewrite.settings.get("note", ""))

    def _rewrite(self, found: dict[str, _Candidate], ranks: dict[str, int], note: str) -> Rewrite:
        listed = [f"{name} at rank {rank}" for name, rank in ranks.items()]
        if len(listed) > 4:
            low, high = min(ranks.values()), max(ranks.values())
            listed = [f"{len(ranks)} layers at rank {low}" + (f" to {high}" if high > low else "")]
        before = sum(found[name].size for name in ranks)
        after = sum(found[name].span * rank for name, rank in ranks.items())
        summary = f"Factors {', '.join(listed)}: {before:,} weights become {after:,}.{note}"
        settings = {"ranks": ranks, "note": note} if note else {"ranks": ranks}
        return Rewrite(self.name, self.tier, tuple(ranks), summary, settings)


def _candidates(workload: Workload) -> dict[str, _Candidate]:
    graph = reach.graph_of(workload)
    shapes = sample_shapes(graph, workload)
    names = {layer: name for name, layer in reach.named_layers(workload).items()}
    found: dict[str, _Candidate] = {}
    for node in graph.nodes:
        if node.operation in names and (form := _form_of(node, shapes)):
            candidate = found.setdefault(names[form.layer], _Candidate(form, 0))
            made = probe.elements(shapes[node.outputs[0]])
            candidate.vectors += workload.batch_size * max(1, made // form.matrix.shape[1])
    return found


def _form_of(node: Node, shapes: list[Any]) -> Factorable | None:
    """A block may call a layer on a constant, which is then not among the node's inputs."""
    return factorable(node.operation, len(shapes[node.inputs[0]])) if node.inputs else None


def _is_carried(workload: Workload, candidate: _Candidate) -> bool:
    return candidate.form.matrix.has_value and worth_carrying(workload, candidate.form.kernel)


def _spectra(
    workload: Workload, carried: dict[str, _Candidate], ranks: dict[str, int]
) -> dict[str, factor.Spectrum]:
    """Each layer's spectrum, as far as its rank may grow: never past the largest pair's size."""
    if not carried:
        return {}
    largest = max(c.span * ranks[name] for name, c in carried.items())
    inputs = _layer_inputs(workload, carried)
    spectra = {}
    for name, c in carried.items():
        rank = min(largest // c.span, 2 * ranks[name], max(ranks[name], c.highest_rank))
        sample = _sample(c.form, np.concatenate(inputs.pop(name))) if name in inputs else None
        spectra[name] = factor.decompose(c.form.matrix, rank, sample)
    return spectra


def _layer_inputs(workload: Workload, carried: dict[str, _Candidate]) -> dict[str, list[Any]]:
    """Vectors that each layer meets on the data (for a table, indices)."""
    seen: dict[str, list[Any]] = defaultdict(list)
    if not all_have_values(workload.model):
        return seen
    rng = np.random.default_rng(0)
    names = {id(c.form.layer): name for name, c in carried.items()}
    batches = list(probe.micro_batches(workload, rows=_SAMPLE_ROWS, most=32))
    for inputs in batches:
        for node, values in probe.run_opened(workload, inputs):
            if name := names.get(id(node.operation)):
                form = carried[name].form
                vectors = _as_vectors(form, np.asarray(values[node.inputs[0]]))
                width = form.matrix.shape[1] if form.is_table else max(form.matrix.shape)
                count = max(1, min(_SAMPLE_ROWS, _SAMPLE_ELEMENTS // width) // len(batches))
                seen[name].append(vectors[rng.permutation(len(vectors))[:count]])
    return seen


def _as_vectors(form: Factorable, inputs: np.ndarray) -> np.ndarray:
    if form.is_table:
        return inputs.reshape(-1).astype(np.int64)
    if form.letters:
        axes = [form.letters[0].index(letter) for letter in form.letters[1]]
        inputs = np.moveaxis(inputs, axes, range(-len(axes), 0))
    elif getattr(form.layer, "data_format", None) == "channels_first":
        inputs = np.moveaxis(inputs, 1, -1)
    return inputs.reshape(-1, form.matrix.shape[0]).astype(np.float32, copy=False)


def _sample(form: Factorable, inputs: np.ndarray) -> factor.Sample:
    outputs = np.zeros((len(inputs), form.matrix.shape[1]), np.float32)
    for rows, block in form.matrix.blocks():
        if form.is_table:
            inside = (rows.start <= inputs) & (inputs < rows.stop)
            outputs[inside] = block[inputs[inside] - rows.start]
        else:
            outputs += inputs[:, rows] @ block
    power = 1 / form.matrix.shape[0] if form.is_table else float(np.mean(np.square(inputs)))
    return factor.Sample(outputs, power)


def _assign(form: Factorable, pair: list[Any], spectrum: factor.Spectrum, rank: int) -> None:
    if form.is_table:
        factors = spectrum.left[:, :rank], spectrum.right[:rank]
    else:
        factors = factor.orthonormal_left(spectrum, rank)
    for layer, value in zip(pair, factors, strict=True):
        layer.weights[0].assign(value.reshape(layer.weights[0].shape))
