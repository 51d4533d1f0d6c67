"""Plan one early pooling: where it goes, and how each later layer is repaired.

A pooled tensor has a Grid, and stands for the original's tensor averaged over `factors` pixels.
The grid spreads through the layers that can work on it. Before any other layer, and before an
output, it is upsampled again, so the model's shapes stay as they were.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from shrink.ir import edit, probe, reach
from shrink.ir.shapes import sample_shapes
from shrink.ir.weights import TRAINING_COPIES, Matrix, is_plain
from shrink.ir.workload import Workload
from shrink.runtime.analysis.graph import Graph, Node, value_ids_in
from shrink.runtime.capture.instructions import Fragment
from shrink.runtime.clones import is_stock, remake

from . import block_code, resample, spatial
from .resample import Window

Sizes = tuple[int, ...]
_MOST_SURPLUS = 1.1  # a grid with more than this times the pixels it needs is cropped to flatten


@dataclass(frozen=True, order=True)
class Pooling:
    depth: int  # how many convolutions run before it
    factor: int
    moved: bool  # later downsampling is dropped to make up for it, so that the grids meet again
    kind: str = "average"
    in_blocks: bool = False  # the grid goes into custom blocks, and is not upsampled before them


@dataclass(frozen=True)
class Grid:
    factors: Sizes
    sizes: Sizes
    pads: Sizes | None = None  # of a dropped ZeroPadding, which the next window applies
    flattened: tuple[Sizes, Sizes, Sizes] | None = None  # the old and new shape, and its factors


@dataclass(frozen=True)
class Carry:
    """How a new layer gets its weights: the first through `convert`, and the others copied."""

    old: keras.Layer
    new: keras.Layer
    columns: int
    convert: Callable[[Matrix], np.ndarray]


class UnplannableError(Exception):
    """This pooling cannot be repaired."""


class GridAnalysis:
    """A workload's graph, shapes and depths, which all its `Coarsening`s share."""

    def __init__(self, workload: Workload, in_blocks: bool = False) -> None:
        self.workload, self.in_blocks = workload, in_blocks
        self.graph = reach.graph_of(workload) if in_blocks else Graph(workload.model)
        self.outer = reach.free_operations(workload.model)
        self.shapes: list[Any] = sample_shapes(self.graph, workload)
        self.readers: dict[int, list[Node]] = defaultdict(list)
        self.depths: dict[Node, int] = {}
        self.convolutions: list[Node] = []
        behind = dict.fromkeys(self.graph.inputs, 0)
        for node in self.graph.nodes:
            for value_id in node.inputs:
                self.readers[value_id].append(node)
            self.depths[node] = max((behind[value_id] for value_id in node.inputs), default=0)
            convolves = spatial.family(node.operation) == "convolution"
            if convolves:
                self.convolutions.append(node)
            behind.update(dict.fromkeys(node.outputs, self.depths[node] + convolves))
        # Nodes with nothing left to learn after them: detail lost there is lost in the output.
        self.final: set[Node] = set()
        for node in reversed(self.graph.nodes):
            later = [reader for value_id in node.outputs for reader in self.readers[value_id]]
            if not getattr(node.operation, "weights", None) and self.final.issuperset(later):
                self.final.add(node)

    def is_output(self, node: Node) -> bool:
        return not set(self.graph.outputs).isdisjoint(node.outputs)

    def ends_in_dense(self, node: Node) -> bool:
        """Whether only Dense layers learn from what `node` makes, so that its length is free."""
        return not self.is_output(node) and all(
            (type(reader.operation) is keras.layers.Dense and is_plain(reader.operation))
            or (spatial.is_elementwise(reader.operation) and self.ends_in_dense(reader))
            for reader in self.readers[node.outputs[0]]
        )


class Coarsening:
    """The edits that one Pooling needs, and what they save. Its new layers are unbuilt.

    The method named after a layer's kind, such as `_convolution`, repairs it for a grid.
    """

    def __init__(self, analysis: GridAnalysis, pooling: Pooling, tied: set[int]) -> None:
        self.analysis, self.pooling, self.tied = analysis, pooling, tied
        main = max(
            analysis.convolutions, key=lambda n: probe.elements(analysis.shapes[n.outputs[0]])
        )
        self.rank, self.data_format = main.operation.rank, main.operation.data_format
        self.channel_axis = self.rank + 1 if self.data_format == "channels_last" else 1
        if self.rank == 1 and self.channel_axis == 1:
            raise UnplannableError  # Keras's 1D resizing layers have no data_format
        new_name = edit.name_maker(analysis.workload.model)
        self.resize = spatial.Resizers(self.rank, self.data_format, new_name)
        self.edits: dict[int, edit.Edit] = {}
        self.carries: list[Carry] = []
        self.grids: dict[int, Grid] = {}
        self.sites: list[str] = []  # the layers that pooling goes before
        self.repaired: list[str] = []
        self.upsampled: list[str] = []
        self.saved = 0.0  # numbers in a step, roughly
        self.blur = 0.0  # pixels merged along an axis, summed over the layers with weights
        seen: dict[int, tuple[Any, Grid | None]] = {}
        for node in analysis.graph.nodes:
            given = [self.grids.get(value_id) for value_id in node.inputs]
            sizes = [analysis.shapes[value_id] for value_id in node.inputs]
            call = (given, sizes if any(given) else self._is_site(node) and sizes)
            if id(node.operation) not in seen:
                seen[id(node.operation)] = call, self._plan(node, given) if given else None
                if id(node.operation) in self.edits.keys() - analysis.outer:
                    self._fit_into_block(node, given)
            earlier, grid = seen[id(node.operation)]
            if earlier != call:
                raise UnplannableError  # a shared layer would need two different repairs
            if grid:
                self.grids[node.outputs[0]] = grid
                shape = analysis.shapes[node.outputs[0]]
                self._save(probe.elements(shape) * (1 - 1 / math.prod(grid.factors)))
        causal = any(node.operation.padding == "causal" for node in analysis.convolutions)
        if not self.sites or (causal and (self.upsampled or pooling.moved)):
            raise UnplannableError  # upsampling would leak later time steps into earlier ones

    def _fit_into_block(self, node: Node, given: list[Grid | None]) -> None:
        """No graph will build the edit's layers, so it must say what they get."""
        if len(node.arguments[0]) != 1 or node.inputs != value_ids_in(node.arguments[0]):
            raise UnplannableError  # its tensors may come in another order than the node's
        is_layer = isinstance(node.operation, keras.Layer)
        if not (is_layer and is_stock(node.operation)) or id(node.operation) in self.tied:
            raise UnplannableError  # a saved model could not make it again
        shapes = []
        for value_id, grid in zip(node.inputs, given, strict=True):
            shape = list(self.analysis.shapes[value_id][1:])
            if grid and grid.flattened:
                shape = [math.prod(grid.flattened[1])]
            elif grid:
                channels = shape[self.channel_axis - 1]
                shape = (
                    [channels, *grid.sizes] if self.channel_axis == 1 else [*grid.sizes, channels]
                )
            shapes.append((None, *shape))
        self.edits[id(node.operation)] = replace(self.edits[id(node.operation)], shapes=shapes)

    def _code(self, node: Node, given: list[Grid | None]) -> Grid | None:
        """For the code between a block's layers, before which nothing can be put."""
        grid, *others = {each for each in given if each}
        on_grid = [each is not None for each in given]
        sizes = self._sizes(node.inputs[on_grid.index(True)])
        if others or grid.pads or grid.flattened:
            raise UnplannableError
        is_whole = grid.sizes == _divide(sizes, grid.factors)
        stays = block_code.follow(node.operation, on_grid, self.channel_axis, may_reduce=is_whole)
        if stays is None or (stays and self.analysis.is_output(node)):
            raise UnplannableError
        return grid if stays else None

    def _save(self, per_sample: float) -> None:
        self.saved += per_sample * self.analysis.workload.batch_size

    def _sizes(self, value_id: int) -> Sizes:
        """Of the original's tensor along the spatial axes. Empty if it has no such axes."""
        shape = self.analysis.shapes[value_id]
        if len(shape) != self.rank + 2 or None in shape:
            return ()
        return tuple(size for axis, size in enumerate(shape) if axis not in (0, self.channel_axis))

    def _family(self, node: Node) -> str | None:
        """The kind of repair that the layer needs, if it can have one."""
        layer = node.operation
        if (kind := spatial.family(layer)) is None:
            return None
        data_format = getattr(layer, "data_format", self.data_format)
        if data_format != self.data_format and kind != "flatten":
            return None
        if id(layer) in self.tied or len(node.inputs) > 1 or len(node.outputs) > 1:
            return None
        if self.analysis.is_output(node) and len(self.analysis.shapes[node.outputs[0]]) > 2:
            return None
        if kind == "flatten" and not self.analysis.ends_in_dense(node):
            return None
        if kind == "transposed" and (layer.output_padding or max(layer.dilation_rate) > 1):
            return None
        if kind == "recurrent" and (self.pooling.moved or self.rank != 1 or layer.stateful):
            return None
        if kind == "padding":
            readers = self.analysis.readers[node.outputs[0]]
            if not all(self._family(reader) in ("convolution", "pooling") for reader in readers):
                return None
        return kind if self._sizes(node.inputs[0]) else None

    def _is_site(self, node: Node) -> bool:
        is_here = self.analysis.depths[node] == self.pooling.depth
        return is_here and self._family(node) in ("convolution", "flatten")

    def _plan(self, node: Node, given: list[Grid | None]) -> Grid | None:
        layer, grid, kind = node.operation, given[0], self._family(node)
        before: list[keras.Layer] = []
        if grid is None and self._is_site(node):
            # At least two pixels remain along each axis, in the input and in the layer's output.
            ends = self._sizes(node.outputs[0]) or self._sizes(node.inputs[0])
            factors = tuple(
                min(self.pooling.factor, 2 ** (max(n // 2, 1).bit_length() - 1)) for n in ends
            )
            if max(factors) > 1:
                before = self.resize.pool(self.pooling.kind, factors, layer)
                grid = Grid(factors, _divide(self._sizes(node.inputs[0]), factors))
                self.sites.append(node.name)
                self._save(
                    -probe.elements(self.analysis.shapes[node.inputs[0]]) / math.prod(factors)
                )
        if grid is None and not any(given):
            return None
        if isinstance(layer, Fragment):
            return self._code(node, given)
        if grid and getattr(layer, "weights", None):
            self.blur += max(grid.factors) - 1
        if grid and grid.flattened:
            if type(layer) is not keras.layers.Dense:
                return grid
            self._dense(node, grid)
            return None
        if grid and kind:
            needed = _divide(self._sizes(node.inputs[0]), grid.factors)
            spare = math.prod(grid.sizes) > _MOST_SURPLUS * math.prod(needed)
            if kind in ("global", "recurrent") or (kind == "flatten" and spare):
                sizes = tuple(map(min, grid.sizes, needed))
                before += self.resize.fit(grid.sizes, sizes, layer)
                grid = replace(grid, sizes=sizes)
            made: Grid | None
            chain, made = getattr(self, f"_{kind}")(node, grid)
            if made and max(made.factors) == 1:
                chain += self.resize.fit(made.sizes, self._sizes(node.outputs[0]), layer)
                made = None
            if before or chain != [layer]:
                self.edits[id(layer)] = edit.Edit(chain, {0: before})
            return made
        if (made := self._pixelwise(node, given)) is None:
            self._restore(node, given)
        return made

    def _pixelwise(self, node: Node, given: list[Grid | None]) -> Grid | None:
        """Bring all operands to the coarsest grid among them, if the node can work on it."""
        sizes = self._sizes(node.outputs[0])
        if not sizes or self.analysis.is_output(node):
            return None
        if not spatial.is_pixelwise(node.operation, self.channel_axis, self.rank + 2):
            return None
        args, kwargs = node.arguments
        if any(np.ndim(item) > 1 for item in keras.tree.flatten((args, kwargs))):
            return None  # a constant with a value for each position
        operands = {}
        for position, (value_id, grid) in enumerate(zip(node.inputs, given, strict=True)):
            shape = self.analysis.shapes[value_id]
            if self._sizes(value_id) == sizes:
                operands[position] = grid or Grid((1,) * self.rank, sizes)
            elif grid or probe.elements(shape) != shape[min(self.channel_axis, len(shape) - 1)]:
                return None  # neither on the grid nor one value for each channel
        factors = tuple(map(max, zip(*(g.factors for g in operands.values()), strict=True)))
        mixed = any(grid.factors != factors for grid in operands.values())
        if mixed and (self.pooling.moved or node in self.analysis.final):
            return None
        before, reached = {}, {}
        for position, grid in operands.items():
            steps = _divide(factors, grid.factors)
            pool = self.resize.pool("average", steps, node.operation) if max(steps) > 1 else []
            before[position], reached[position] = pool, _divide(grid.sizes, steps)
        common = tuple(map(min, zip(*reached.values(), strict=True)))
        for position, have in reached.items():
            before[position] += self.resize.fit(have, common, node.operation)
        if any(before.values()):
            self.edits[id(node.operation)] = edit.Edit([node.operation], before)
        return Grid(factors, common)

    def _restore(self, node: Node, given: list[Grid | None]) -> None:
        before = {}
        for position, (value_id, grid) in enumerate(zip(node.inputs, given, strict=True)):
            if grid:
                have, want = _times(grid.sizes, grid.factors), self._sizes(value_id)
                before[position] = self.resize.upsample(grid.factors, node.operation)
                before[position] += self.resize.fit(have, want, node.operation)
                self._save(-probe.elements(self.analysis.shapes[value_id]))
        self.upsampled.append(node.name)
        self.edits[id(node.operation)] = edit.Edit([node.operation], before)

    def _downsample(self, grid: Grid, strides: Sequence[int]) -> tuple[Sizes, Sizes]:
        """The factors after a strided layer, and its new strides."""
        if not self.pooling.moved:
            return grid.factors, tuple(strides)
        shares = tuple(map(math.gcd, grid.factors, strides))
        return _divide(grid.factors, shares), _divide(strides, shares)

    def _convolution(self, node: Node, grid: Grid) -> tuple[list[Any], Grid]:
        layer = node.operation
        factors, strides = self._downsample(grid, layer.strides)
        if max(layer.kernel_size) == 1 and strides == layer.strides and not grid.pads:
            return [layer], Grid(factors, _divide(grid.sizes, strides))
        reads, windows = [], []
        for axis, length in enumerate(self._sizes(node.inputs[0])):
            size, dilation = layer.kernel_size[axis], layer.dilation_rate[axis]
            fine = _window(layer.padding, length, size, layer.strides[axis], dilation)
            fine = replace(fine, pad=fine.pad + (grid.pads[axis] if grid.pads else 0))
            reads.append(resample.offsets(fine, grid.factors[axis], factors[axis]))
            padding = "causal" if layer.padding == "causal" else "same"
            dilation = max(1, dilation // grid.factors[axis])
            windows.append(_window(padding, grid.sizes[axis], size, strides[axis], dilation))
        # A valid convolution would now trim `factor` times as much, so it is padded, and its extra
        # pixels are cut later. Where those would be many, its window shrinks instead.
        sizes, needed = _divide(grid.sizes, strides), _divide(self._sizes(node.outputs[0]), factors)
        if layer.padding == "valid" and not grid.pads:
            spare = any(
                have > want + max(1, want // 4) for have, want in zip(sizes, needed, strict=True)
            )
            pairs = zip(reads, windows, strict=True)
            if spare or any(read.max() + w.pad > (w.size - 1) * w.dilation for read, w in pairs):
                padding = "valid"
                windows = [
                    Window(min(int(read.max()) + 1, length), stride, 1, 0)
                    for read, length, stride in zip(reads, grid.sizes, strides, strict=True)
                ]
                fits = [length - w.size + 1 for length, w in zip(grid.sizes, windows, strict=True)]
                sizes = _divide(fits, strides)
        new = remake(
            layer,
            padding=padding,
            strides=strides,
            kernel_size=tuple(window.size for window in windows),
            dilation_rate=tuple(window.dilation for window in windows),
        )
        self._carry_kernel(node, new, list(map(resample.tap_matrix, reads, windows)))
        return [new], Grid(factors, sizes)

    def _transposed(self, node: Node, grid: Grid) -> tuple[list[Any], Grid]:
        layer, matrices, sizes = node.operation, [], []
        axes = zip(layer.kernel_size, layer.strides, grid.factors, grid.sizes, strict=True)
        for size, stride, factor, length in axes:
            overhang, same = max(size - stride, 0), layer.padding == "same"
            window = Window(size, stride, 1, overhang // 2 if same else 0)
            matrices.append(resample.tap_matrix(resample.offsets(window, factor, factor), window))
            sizes.append(length * stride + (0 if same else overhang))
        new = remake(layer)
        self._carry_kernel(node, new, matrices)
        return [new], Grid(grid.factors, tuple(sizes))

    def _carry_kernel(self, node: Node, new: keras.Layer, matrices: list[np.ndarray]) -> None:
        shape = tuple(node.operation.weights[0].shape)

        def convert(kernel: Matrix) -> np.ndarray:
            whole = np.concatenate([block for _, block in kernel.blocks()])
            return resample.resample_kernel(whole.reshape(shape), matrices)

        self.carries.append(Carry(node.operation, new, shape[-1], convert))
        self.repaired.append(node.name)

    def _pooling(self, node: Node, grid: Grid) -> tuple[list[Any], Grid]:
        layer = node.operation
        factors, strides = self._downsample(grid, layer.strides)
        window = _divide(layer.pool_size, _divide(grid.factors, factors))
        if max(*window, *strides) == 1:
            new = keras.layers.Identity(name=layer.name, dtype=layer.dtype_policy.name)
        else:
            new = remake(layer, pool_size=window, strides=strides, padding="same")
        return [new], Grid(factors, _divide(grid.sizes, strides))

    def _padding(self, node: Node, grid: Grid) -> tuple[list[Any], Grid]:
        layer = node.operation
        pads = tuple(keras.tree.flatten(layer.padding)[::2])
        new = keras.layers.Identity(name=layer.name, dtype=layer.dtype_policy.name)
        return [new], replace(grid, pads=pads)

    def _upsampling(self, node: Node, grid: Grid) -> tuple[list[Any], Grid]:
        sizes = _times(grid.sizes, keras.tree.flatten(node.operation.size))
        return [node.operation], Grid(grid.factors, sizes)

    def _global(self, node: Node, grid: Grid) -> tuple[list[Any], None]:
        return [node.operation], None

    def _recurrent(self, node: Node, grid: Grid) -> tuple[list[Any], Grid | None]:
        return [node.operation], grid if node.operation.return_sequences else None

    def _flatten(self, node: Node, grid: Grid) -> tuple[list[Any], Grid]:
        channels = self.analysis.shapes[node.inputs[0]][self.channel_axis]
        # Flatten moves the channels to the end only if it is told that they come first.
        last = self.channel_axis > 1
        if node.operation.data_format == "channels_first" and last:
            raise UnplannableError
        last |= node.operation.data_format == "channels_first"

        def ordered(sizes: Sizes, channel: int) -> Sizes:
            return (*sizes, channel) if last else (channel, *sizes)

        old = ordered(self._sizes(node.inputs[0]), channels)
        flattened = old, ordered(grid.sizes, channels), ordered(grid.factors, 1)
        return [node.operation], replace(grid, flattened=flattened)

    def _dense(self, node: Node, grid: Grid) -> None:
        layer, new, shapes = node.operation, remake(node.operation), grid.flattened
        if id(layer) in self.tied or shapes is None:
            raise UnplannableError
        self.carries.append(Carry(layer, new, layer.units, lambda k: resample.sum_rows(k, *shapes)))
        self.edits[id(layer)] = edit.Edit([new])
        self.repaired.append(node.name)
        copies = TRAINING_COPIES if layer.trainable else 1
        self.saved += copies * layer.units * (math.prod(shapes[0]) - math.prod(shapes[1]))


def _window(padding: str, length: int, size: int, stride: int, dilation: int) -> Window:
    same = resample.same_padding(length, size, stride, dilation)
    pad = {"same": same, "causal": (size - 1) * dilation, "valid": 0}[padding]
    return Window(size, stride, dilation, pad)


def _divide(sizes: Iterable[int], factors: Iterable[int]) -> Sizes:
    return tuple(math.ceil(size / factor) for size, factor in zip(sizes, factors, strict=True))


def _times(sizes: Iterable[int], factors: Iterable[int]) -> Sizes:
    return tuple(size * factor for size, factor in zip(sizes, factors, strict=True))
