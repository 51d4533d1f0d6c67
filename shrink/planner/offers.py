"""Where the exact passes may act, by the positions of nodes in the flat graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Recomputation:
    nodes: frozenset[int]


@dataclass(frozen=True)
class RowSplit:
    nodes: frozenset[int]  # that may run a few rows at a time within a block
    whole_step: bool  # the whole step may loop over micro-batches, exactly
    with_micro_statistics: bool  # or only if BatchNormalization sees one at a time
    runs_twice: bool  # the loss couples the rows, so that loop runs the forward pass twice
    why_no_loop: str = ""  # where the whole step may not loop at all


@dataclass(frozen=True)
class Windows:
    tile: tuple[int | None, ...]
    count: int
    share: float  # of the whole that one window covers, with its halo


@dataclass(frozen=True)
class Tiling:
    nodes: frozenset[int]
    windows: Callable[[int, int], Sequence[Windows]]  # for the nodes from start up to stop
    run_once: frozenset[int] = frozenset()  # alone in a block, only their gradients are tiled


@dataclass(frozen=True)
class Chunks:
    length: int
    count: int
    kept_bytes_per_row: int  # that exist whole all the same


@dataclass(frozen=True)
class Chunking:
    layers: Mapping[int, Sequence[Chunks]]
    head_start: int | None
    head_positions: int  # in one row


@dataclass(frozen=True)
class LeanUpdate:
    factored: frozenset[int]  # whose weights' gradients never exist, outside blocks and loops


Offer = Recomputation | RowSplit | Tiling | Chunking


@dataclass(frozen=True)
class Offers:
    recompute: Recomputation | None = None
    rows: RowSplit | None = None
    tile: Tiling | None = None
    chunk: Chunking | None = None
    lean: LeanUpdate | None = None
