"""Chooses a form for each quantizable node: as narrow and fast as the quality gate allows."""

import bisect
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import keras
import numpy as np
import onnx_ir as ir

from shrink.export import session
from shrink.export.build import Converted
from shrink.export.graph.edit import layer_of
from shrink.export.graph.files import weight_bytes
from shrink.export.quantize import nodes
from shrink.export.quantize.float16 import Float16Rewriter
from shrink.export.quantize.int8 import Int8Rewriter
from shrink.export.quantize.judge import Judge
from shrink.export.quantize.nodes import RANGE, Form, LayerRanges, Range
from shrink.internals import keras_api
from shrink.quality.verdict import Verdict, drift
from shrink.runtime.analysis.graph import Graph

_CALIBRATION_BATCHES = 32
_SENSITIVITY_ROWS = 32  # on which each node's own quality loss is measured
_NEGLIGIBLE_SHARE = 0.02  # of the weights: such a node goes straight back to float32
_RACED_BYTES = 500_000_000  # several sessions are open at once
_LONG_SUM = 32  # products in each of a convolution's sums
_HUGE = 1e30
_SLOWER = 1.1  # less is noise

Forms = dict[ir.Node, Form]
Change = tuple[ir.Node, Form]


@dataclass(frozen=True)
class Narrowed:
    """A model in the precision that the quality gate allowed."""

    model: ir.Model
    layers: tuple[str, ...] = ()  # those that changed
    quality: dict[str, float | str] | None = None
    notes: tuple[str, ...] = ()


class Narrower:
    """Post-training quantization of a converted model to float16 or int8.

    It calibrates the tensors' ranges once. Each `for_` method then picks the forms that suit its
    goal, and returns the most sensitive nodes to float32 until `judge` passes the result.
    """

    def __init__(self, built: Converted, precision: str, judge: Judge, ranges: LayerRanges) -> None:
        self.built, self.precision, self.judge = built, precision, judge
        model, self.notes = built.model.clone(), list[str]()
        if precision == "int8":
            nodes.remove_fake_quantization(model)
            folded = _with_folded(built.source.signature.model, ranges or {})
            nodes.apply_layer_ranges(model, folded)
        self.learned = sum(RANGE in value.meta for value in nodes.activations(model))
        if self.learned:
            self.notes.append(f"{self.learned} tensors use quantization-aware training's ranges.")
        if precision == "float16" or built.source.data is not None:
            self._calibrate(model)
        self.quantizable = nodes.quantizable_nodes(model)
        kind = Int8Rewriter if precision == "int8" else Float16Rewriter
        self.rewriter = kind(model, built.folder)
        self.fast = {node for node in self.quantizable if self.rewriter.has_fast_form(node)}

    def for_size(self, shapes: Mapping[str, tuple[int, ...]]) -> Narrowed:
        """Narrow every weight, in the form that runs fastest on batches of `shapes`."""
        fast = self.fast
        if weight_bytes(self.built.model) > _RACED_BYTES:
            self.notes.append("The model is too large to compare its speed with float32's.")
            return self._gated(fast, "stored")
        if self.precision == "int8" and not self.learned and len(groups := self._groups()) > 1:
            variants = [self.rewriter.variant(self._forms(group, "stored")) for group in groups]
            fast = set(groups[int(np.argmin(self._race(variants, shapes)))])
        result = self._gated(fast, "stored")
        before, after = self._race([self.built.model, result.model], shapes)
        if result.layers and after > _SLOWER * before:
            note = f"On this CPU it is slower than float32: {after / before:.2f} times the latency."
            return replace(result, notes=(*result.notes, note))
        return result

    def for_cuda(self) -> Narrowed:
        """Narrow every weight. CUDA leaves integer products to the host, so none is used."""
        fast = self._fast("Gather") if self.precision == "int8" else self.fast
        result = self._gated(fast, "stored")
        if fast == self.fast:
            return result
        note = "For a GPU, only the weights are int8. With the device 'cpu', products may be too."
        return replace(result, notes=(*result.notes, note))

    def for_memory(self, kinds: tuple[str, ...] | None = None) -> Narrowed:
        """Narrow only what stays narrow in a session, among the operators `kinds`."""
        return self._gated(self.fast if kinds is None else self._fast(*kinds), "float32")

    def _fast(self, *kinds: str) -> set[ir.Node]:
        return {node for node in self.fast if node.op_type in kinds}

    def _groups(self) -> list[frozenset[ir.Node]]:
        """The sets of fast nodes that are worth timing. Integers pay off only in long sums."""
        convolutions, promising = self._fast("Conv"), set()
        for node in convolutions:
            is_long = np.prod(self.quantizable[node][0].shape.numpy()[1:]) >= _LONG_SUM
            if is_long or node.attributes.get_int("group", 1) > 1:
                promising.add(node)
        groups = itertools.product((set(), promising, convolutions), (set(), self._fast("MatMul")))
        return list(dict.fromkeys(frozenset(self._fast("Gather").union(*g)) for g in groups))

    def _forms(self, fast: Collection[ir.Node], otherwise: Form) -> Forms:
        return {node: "fast" if node in fast else otherwise for node in self.quantizable}

    def _variant(self, forms: Forms) -> ir.Model:
        is_plain = all(form == "float32" for form in forms.values())
        return self.built.model if is_plain else self.rewriter.variant(forms)

    def _calibrate(self, model: ir.Model) -> None:
        """Give every float32 tensor that has no range the one that it shows on the data."""
        probe, floats = nodes.range_probe(model)
        if not floats:
            return
        feeds = self.judge.feeds[:_CALIBRATION_BATCHES]
        (runs,) = session.call("predict", [self.built.draft(probe)], feeds, options=session.LEAN)
        bounds = np.array(runs).reshape(len(runs), -1, 2)
        bounds = np.nan_to_num(bounds, posinf=_HUGE, neginf=-_HUGE)  # masks hold infinities
        lows, highs = bounds[..., 0].min(0), bounds[..., 1].max(0)
        for value, low, high in zip(floats, lows, highs, strict=True):
            value.meta.setdefault(RANGE, (float(low), float(high)))

    def _race(self, models: list[ir.Model], shapes: Mapping[str, tuple[int, ...]]) -> list[float]:
        paths, sample = list(map(self.built.draft, models)), self.built.reference.feed
        return list(session.call("race", paths, sample, shapes, options=session.SessionOptions()))

    def _gated(self, fast: Collection[ir.Node], otherwise: Form) -> Narrowed:
        """Narrow the `fast` nodes, then undo as few of the changes as the quality gate needs."""
        forms = self._forms(fast, otherwise)

        @functools.cache
        def verdict(*changes: Change) -> Verdict:
            model = self._variant(forms | dict(changes))
            return self.judge.verdict(self.built.run(model, self.judge.feeds))

        steps = [] if verdict().passed else self._fallbacks(forms, otherwise)
        count = bisect.bisect_left(
            range(len(steps)), True, key=lambda n: verdict(*steps[:n]).passed
        )
        steps = steps[:count]
        # Once the sensitive nodes are in float32, the milder steps before them may be needless.
        sensitive = [step for step in steps if step[1] == "float32"]
        steps = sensitive if verdict(*sensitive).passed else steps
        chosen, final = forms | dict(steps), verdict(*steps)
        notes = [*self.notes, self._summary(chosen), final.summary]
        if spared := list(dict.fromkeys(layer_of(node) for node, _ in steps)):
            notes.append(f"To pass the quality gate, these compute in float32: {_few(spared)}.")
        layers = dict.fromkeys(layer_of(n) for n, form in chosen.items() if form != "float32")
        return Narrowed(self._variant(chosen), tuple(layers), final.quality, tuple(notes))

    def _fallbacks(self, forms: Forms, milder: Form) -> list[Change]:
        """Changes that end with every node in float32. The largest quality loss goes first."""
        narrow = [node for node, form in forms.items() if form != "float32"]
        alone = [self.built.draft(self.rewriter.variant({node: forms[node]})) for node in narrow]
        rows = self.built.source.fixed_batch or _SENSITIVITY_ROWS
        feed = {name: array[:rows] for name, array in self.judge.feeds[0].items()}
        paths = [self.built.draft(self.built.model), *alone]
        plain, *runs = session.call("predict", paths, [feed], options=session.LEAN)
        quality_loss = {n: drift(run[0], plain[0]) for n, run in zip(narrow, runs, strict=True)}
        narrow.sort(key=quality_loss.__getitem__, reverse=True)
        negligible = _NEGLIGIBLE_SHARE * weight_bytes(self.built.model)
        first: Forms = {}
        for node in narrow:
            if sum(weight.nbytes for weight in self.quantizable[node]) < negligible:
                first[node] = "float32"
            elif forms[node] != milder:
                first[node] = milder
        return [*first.items(), *((n, "float32") for n in narrow if first.get(n) != "float32")]

    def _summary(self, forms: Forms) -> str:
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for node, form in forms.items():
            label = form if form == "float32" else self.rewriter.describe(node, form)
            counts[label][node.op_type] += 1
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
    calls = Graph(model).nodes if keras_api.is_stock_graph(model) else []
    makers = {value_id: node.operation.name for node in calls for value_id in node.outputs}
    for node in calls:
        if isinstance(node.operation, keras.layers.BatchNormalization):
            before = makers.get(node.inputs[0])
            if before and node.operation.name in ranges:
                ranges.setdefault(before, ranges[node.operation.name])
    return ranges
