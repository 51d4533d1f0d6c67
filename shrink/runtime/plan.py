"""How a rewritten model runs its layers. This is the data that a `.keras` file stores."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

# Format 1 lacks `Block.count`, `Block.axis`, `Allowance.whole_outputs`, `Plan.inputs`,
# `Plan.without_cudnn`, `Plan.replacements`, `Plan.tuning`, `Schedule.calls` and
# `Int8Embedding.padded`, and takes the defaults. Format 2 lacks `Block.keeps_products` and
# `Schedule.lean_activations`.
FORMAT = 3
CONV_GRADIENTS = "conv-gradients"
StepKind = Literal["train", "test", "predict"]
BlockKind = Literal["recompute", "split", "chunk"]
# For the report, while planning: the passes that made something, each with the fields that it set.
Owners = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class Block:
    """The nodes from `start` up to `stop`, run in a way that keeps less for the backward pass."""

    kind: BlockKind
    start: int
    stop: int
    inner: tuple["Block", ...] = ()  # recompute: the blocks within
    rows: int | None = None  # split: the rows in a micro-batch. None leaves the batch whole.
    # split: the positions that a tile owns on each spatial axis. None leaves the axis whole.
    tile: tuple[int | None, ...] = ()
    length: int | None = None  # chunk: the queries, steps or frames in a chunk
    count: int | None = None  # chunk: the chunks at the planned size
    # chunk: the axis of the result along which any operations loop. None is for a stock layer.
    axis: int | None = None
    # recompute, with `lean_activations`: convolutions and matrix products do not run again
    keeps_products: bool = False
    owners: Owners = field(default_factory=dict, compare=False)

    @property
    def is_stock_chunk(self) -> bool:
        return self.kind == "chunk" and self.axis is None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Block":
        inner = tuple(map(cls.from_config, config["inner"]))
        return cls(**{**config, "inner": inner, "tile": tuple(config["tile"])})


@dataclass(frozen=True)
class Call:
    """The call of the model, or of a layer by the model's own step, as a trace opens it."""

    path: str  # of the attributes that hold the layer. The model's is empty.
    order: tuple[str, ...]  # the names of its nodes
    plain: tuple[int, ...] = ()  # which of a step's calls of it run without blocks, from 0


@dataclass(frozen=True)
class Schedule:
    """How one step runs. Nodes outside any block run as Keras runs them."""

    blocks: tuple[Block, ...] = ()
    micro_rows: int | None = None  # the whole step loops over this many rows at a time
    micro_statistics: bool = False  # BatchNormalization may see one micro-batch at a time
    head_start: int | None = None  # these nodes and the loss loop over `head_rows` positions
    head_rows: int | None = None
    lean_update: bool = False  # large weights are updated in place, in blocks
    # Convolutions take shrink's gradients where TensorFlow's would unfold. None is for files from
    # before that was a pass: they do so wherever the model runs its own graph for another reason.
    conv_gradients: bool | None = False
    lean_activations: bool = False  # layers keep less, as `runtime.residuals` describes
    # The blocks count these calls' nodes, one call after another. With none, the graph's own.
    calls: tuple[Call, ...] = ()
    owners: Owners = field(default_factory=dict, compare=False)

    @property
    def is_approximate(self) -> bool:
        return self.micro_statistics

    @property
    def changes_nodes(self) -> bool:
        """Whether nodes outside its blocks run in another way than Keras's."""
        return bool(self.conv_gradients or self.lean_activations)

    @property
    def counts_graph_nodes(self) -> bool:
        """Whether its positions are those of the model's own graph, and not of opened calls."""
        return bool(self.blocks or self.head_rows) and not self.calls

    def counting(self, calls: tuple[Call, ...]) -> "Schedule":
        """With the calls whose nodes it counts, if it needs their graphs."""
        has_nodes = self.blocks or self.head_rows or self.lean_update or self.changes_nodes
        return replace(self, calls=calls) if has_nodes else self

    def changed_by(self, name: str, **fields: Any) -> "Schedule":
        return replace(self, owners={**self.owners, name: tuple(fields)}, **fields)


@dataclass(frozen=True)
class Allowance:
    """What the plan was made for, so that the model can warn when it is outgrown."""

    budget_bytes: int
    spare_bytes: int  # the budget, less the reserve and the planned peak
    batch_size: int  # on one device
    bytes_per_row: int  # that a row beyond `batch_size` adds
    trainable_count: int  # of weights
    training_bytes: int  # of trainable weights and optimizer state
    predict_rows: int | None  # the most rows that `predict` sends to the device at once
    input_shapes: tuple[tuple[int, ...], ...]
    whole_outputs: bool = True  # there is room for the whole batch's outputs at once


@dataclass(frozen=True)
class Plan:
    """All that a rewritten model has beyond its layers."""

    schedule: Schedule = Schedule()
    order: tuple[str, ...] = ()  # the names of the nodes that the blocks count
    compact_optimizer: bool = False
    loss_scaling: bool = False
    allowance: Allowance | None = None
    report: str | None = None  # JSON
    # For a model with a `call` of its own: its inputs' structure as JSON, each as "int32:20,5".
    inputs: str | None = None
    # The layers with `use_cudnn=False`, which Keras does not save. It is filled in on saving.
    without_cudnn: tuple[str, ...] = ()
    # The layers inside blocks that differ from those which the blocks' classes build, as
    # `records.records_of` gives them. It is filled in on saving, too.
    replacements: tuple[dict[str, Any], ...] = ()
    # What is frozen, or has LoRA, inside blocks, as `tuning.tuning_of` gives it. Likewise.
    tuning: tuple[dict[str, Any], ...] = ()

    def renamed(self, names: Sequence[str | None]) -> "Plan":
        """The plan with these names in place of its order's. A node whose name is None is gone."""

        def at(position: int) -> int:
            return sum(name is not None for name in names[:position])

        def moved(blocks: Sequence[Block]) -> tuple[Block, ...]:
            return tuple(
                replace(block, start=at(block.start), stop=at(block.stop), inner=moved(block.inner))
                for block in blocks
                if at(block.start) < at(block.stop)
            )

        head = self.schedule.head_start
        schedule = replace(
            self.schedule, blocks=moved(self.schedule.blocks), head_start=head and at(head)
        )
        return replace(self, schedule=schedule, order=tuple(filter(None, names)))

    def to_config(self) -> dict[str, Any]:
        fields = asdict(self, dict_factory=lambda items: {k: v for k, v in items if k != "owners"})
        schedule, order = fields.pop("schedule"), fields.pop("order")
        del schedule["conv_gradients"]  # the report records it
        if not schedule["calls"]:
            del schedule["calls"]
        for name in ("replacements", "tuning"):
            if not fields[name]:
                del fields[name]
        first = {"schedule": schedule, "order": order, "lean_update": schedule.pop("lean_update")}
        return {"format": FORMAT, **first, **fields}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Plan":
        fields = dict(config)
        version = fields.pop("format")
        if version > FORMAT:
            raise ValueError(
                f"This model is in shrink's format {version}, and this shrink reads formats up "
                f"to {FORMAT}. Upgrade shrink to open it."
            )
        fields["schedule"] = replace(
            Schedule(**fields["schedule"]),
            blocks=tuple(map(Block.from_config, fields["schedule"]["blocks"])),
            calls=tuple(
                Call(call["path"], tuple(call["order"]), tuple(call["plain"]))
                for call in fields["schedule"].get("calls", ())
            ),
            lean_update=fields.pop("lean_update"),
            conv_gradients=_was_applied(CONV_GRADIENTS, json.loads(fields["report"] or "{}")),
        )
        fields["order"] = tuple(fields["order"])
        for name in ("without_cudnn", "replacements", "tuning"):
            fields[name] = tuple(fields.get(name, ()))
        if allowance := fields["allowance"]:
            shapes = tuple(map(tuple, allowance["input_shapes"]))
            fields["allowance"] = Allowance(**{**allowance, "input_shapes": shapes})
        return cls(**fields)


def _was_applied(name: str, report: Mapping[str, Any]) -> bool | None:
    """None if the report does not know the pass."""
    for key, applied in (("passes", True), ("skipped", False)):
        if any(each["name"] == name for each in report.get(key, ())):
            return applied
    return None
