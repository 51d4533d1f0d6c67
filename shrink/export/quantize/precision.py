"""Chooses a form for each site: as narrow and fast as the quality gate allows."""

import bisect
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import keras
import numpy as np

from shrink.export import session
from shrink.export.build import Converted
from shrink.export.graph.network import Network, attribute
from shrink.export.quantize.float16 import Float16Rewriter
from shrink.export.quantize.int8 import Int8Rewriter
from shrink.export.quantize.nodes import (
    Form,
    Range,
    float_tensors,
    learned_ranges,
    quantizable_nodes,
    with_range_outputs,
    without_rounding,
)
from shrink.internals import keras_api
from shrink.quality.judge import Judge, Verdict, drift
from shrink.runtime.analysis.graph import Graph

_CALIBRATION_BATCHES = 32
_NEGLIGIBLE_SHARE = 0.02  # of the weights: such a site goes straight back to float32
_RACED_BYTES = 500_000_000  # several sessions are open at once
_RACED = ("Conv", "MatMul", "Gather")
_DEEP = 32  # products in each of a convolution's sums
_HUGE = 1e30
_SLOWER = 1.1  # less is noise

Forms = dict[str, Form]


@dataclass(frozen=True)
class Narrowed:
    network: Network
    layers: tuple[str, ...]  # those that changed
    quality: dict[str, float | str] | None
    notes: tuple[str, ...]


class Narrower:
    def __init__(
        self,
        built: Converted,
        precision: str,
        judge: Judge,
        by_layer: Mapping[str, Range] | None = None,
    ) -> None:
        self.built, self.precision, self.judge = built, precision, judge
        network, learned, self.notes = built.network, dict[str, Range](), list[str]()
        if precision == "int8":
            network, learned = without_rounding(network)
            folded = _with_folded(built.source.signature.model, by_layer or {})
            learned = learned_ranges(network, folded, learned)
        self.was_trained_for_it = bool(learned)
        if learned:
            self.notes.append(f"{len(learned)} tensors use quantization-aware training's ranges.")
        self.sites = quantizable_nodes(network)
        self.nodes = {node.name: node for node in network.graph.node}
        calibrates = precision == "float16" or built.source.data is not None
        ranges = (self._calibrated(network) if calibrates else {}) | learned
        kind = Int8Rewriter if precision == "int8" else Float16Rewriter
        self.maker = kind(network, self.sites, ranges, built.folder)
        self.fast = [name for name in self.sites if self.maker.has_fast_form(self.nodes[name])]

    def for_size(self, shapes: Mapping[str, tuple[int, ...]]) -> Narrowed:
        """Narrow every weight, in the form that runs fastest on batches of `shapes`."""
        forms = self._forms(self.fast, otherwise="stored")
        if self.built.network.weight_bytes > _RACED_BYTES:
            self.notes.append("The model is too large to compare its speed with float32's.")
            return self._gated(forms, "stored")
        if self.precision == "int8" and not self.was_trained_for_it:
            tried = [self._forms(list(group), otherwise="stored") for group in self._groups()]
            if len(tried) > 1:
                seconds = self._race([self.maker.variant(forms) for forms in tried], shapes)
                forms = tried[int(np.argmin(seconds))]
        result = self._gated(forms, "stored")
        before, after = self._race([self.built.network, result.network], shapes)
        if result.layers and after > _SLOWER * before:
            note = f"On this CPU it is slower than float32: {after / before:.2f} times the latency."
            return Narrowed(result.network, result.layers, result.quality, (*result.notes, note))
        return result

    def for_cuda(self) -> Narrowed:
        """Narrow every weight. CUDA leaves integer products to the host, so none is used."""
        fast = self.fast
        if self.precision == "int8":
            fast = [name for name in fast if self.sites[name].kind == "Gather"]
        result = self._gated(self._forms(fast, otherwise="stored"), "stored")
        if fast == self.fast:
            return result
        note = "For a GPU, only the weights are int8. With the device 'cpu', products may be too."
        return replace(result, notes=(*result.notes, note))

    def for_memory(self, kinds: tuple[str, ...] | None = None) -> Narrowed:
        """Narrow only what stays narrow in a session."""
        chosen = [name for name in self.fast if kinds is None or self.sites[name].kind in kinds]
        return self._gated(self._forms(chosen, otherwise="float32"), "float32")

    def _groups(self) -> list[frozenset[str]]:
        """The sets of fast sites that are worth timing. Integers pay off only in long sums."""
        weights = self.built.network.weights
        of_kind = {kind: {n for n in self.fast if self.sites[n].kind == kind} for kind in _RACED}
        deep = {n for n in of_kind["Conv"] if weights[self.nodes[n].input[1]][0].size >= _DEEP}
        inner = deep | {n for n in of_kind["Conv"] if attribute(self.nodes[n], "group", 1) > 1}
        groups = itertools.product((set(), inner, of_kind["Conv"]), (set(), of_kind["MatMul"]))
        return list(dict.fromkeys(frozenset(of_kind["Gather"].union(*parts)) for parts in groups))

    def _forms(self, fast: list[str], otherwise: Form) -> Forms:
        return {name: "fast" if name in fast else otherwise for name in self.sites}

    def _variant(self, forms: Forms) -> Network:
        is_plain = all(form == "float32" for form in forms.values())
        return self.built.network if is_plain else self.maker.variant(forms)

    def _calibrated(self, network: Network) -> dict[str, Range]:
        tensors = float_tensors(network)
        if not tensors:
            return {}
        path = self.built.draft(with_range_outputs(network, tensors))
        feeds, options = (
            self.judge.feeds[:_CALIBRATION_BATCHES],
            session.SessionOptions(True, False),
        )
        (runs,) = session.call("predict", [path], feeds, options=options)
        bounds = np.array(runs).reshape(len(runs), -1, 2)
        bounds = np.nan_to_num(bounds, posinf=_HUGE, neginf=-_HUGE)  # masks hold infinities
        found = zip(tensors, bounds[..., 0].min(0), bounds[..., 1].max(0), strict=True)
        return {name: (float(low), float(high)) for name, low, high in found}

    def _race(self, networks: list[Network], shapes: Mapping[str, tuple[int, ...]]) -> list[float]:
        paths, sample = (
            [self.built.draft(network) for network in networks],
            self.built.reference.feed,
        )
        return list(session.call("race", paths, sample, shapes, options=session.SessionOptions()))

    def _gated(self, forms: Forms, milder: Form) -> Narrowed:
        """Take the most harmful sites back, as few of them as passes the gate."""

        @functools.cache
        def verdict(*changes: tuple[str, Form]) -> Verdict:
            path = self.built.draft(self._variant(forms | dict(changes)))
            return self.judge.verdict(self.built.run(path, self.judge.feeds))

        steps = [] if verdict().passed else self._retreat(forms, milder)
        count = bisect.bisect_left(
            range(len(steps)), True, key=lambda n: verdict(*steps[:n]).passed
        )
        steps = steps[:count]
        # Once the culprits are in float32, the milder steps before them may be needless.
        culprits = [step for step in steps if step[1] == "float32"]
        steps = culprits if verdict(*culprits).passed else steps
        chosen, final = forms | dict(steps), verdict(*steps)
        notes = [*self.notes, self._summary(chosen), final.summary]
        if spared := dict.fromkeys(self.sites[name].layer for name, _ in steps):
            notes.append(
                f"To pass the quality gate, these compute in float32: {_few(list(spared))}."
            )
        layers = (self.sites[name].layer for name, form in chosen.items() if form != "float32")
        network = self._variant(chosen)
        return Narrowed(network, tuple(dict.fromkeys(layers)), final.quality, tuple(notes))

    def _retreat(self, forms: Forms, milder: Form) -> list[tuple[str, Form]]:
        """Changes that end in float32, those that help most first."""
        names = [name for name, form in forms.items() if form != "float32"]
        alone = [self.built.draft(self.maker.variant({name: forms[name]})) for name in names]
        paths, options = (
            [self.built.draft(self.built.network), *alone],
            session.SessionOptions(True, False),
        )
        feed = {
            name: array[: self.built.source.fixed_batch or 32]
            for name, array in self.judge.feeds[0].items()
        }
        plain, *runs = session.call("predict", paths, [feed], options=options)
        harm = {name: drift(run[0], plain[0]) for name, run in zip(names, runs, strict=True)}
        names.sort(key=harm.__getitem__, reverse=True)
        weights, negligible = (
            self.built.network.weights,
            _NEGLIGIBLE_SHARE * self.built.network.weight_bytes,
        )
        first: Forms = {}
        for name in names:
            size = sum(weights[self.nodes[name].input[i]].nbytes for i in self.sites[name].weights)
            if size < negligible or forms[name] != milder:
                first[name] = "float32" if size < negligible else milder
        return [*first.items(), *((n, "float32") for n in names if first.get(n) != "float32")]

    def _summary(self, forms: Forms) -> str:
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for name, form in forms.items():
            label = form if form == "float32" else self.maker.describe(self.nodes[name], form)
            counts[label][self.sites[name].kind] += 1
        parts = (
            f"{', '.join(f'{count} {kind}' for kind, count in kinds.items())} with {label}"
            for label, kinds in counts.items()
        )
        return f"Operators: {'; '.join(parts) or 'none has weights that are worth narrowing'}."


def _few(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _with_folded(model: keras.Model, by_layer: Mapping[str, Range]) -> dict[str, Range]:
    """A layer into which a BatchNormalization is folded ends with that one's range."""
    ranges = dict(by_layer)
    nodes = Graph(model).nodes if keras_api.is_stock_graph(model) else []
    makers = {value_id: node.operation.name for node in nodes for value_id in node.outputs}
    for node in nodes:
        if isinstance(node.operation, keras.layers.BatchNormalization):
            before = makers.get(node.inputs[0])
            if before and node.operation.name in ranges:
                ranges.setdefault(before, ranges[node.operation.name])
    return ranges
