"""The pass contract. A pass owns its legality, options, cost, effect and description."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from shrink.errors import InputError, ShrinkError, first_line, is_out_of_memory
from shrink.pass_api.rewrites import Alternatives, Declined, Rewrite
from shrink.pass_api.schedules import ScheduleOptions
from shrink.tiers import Tier

if TYPE_CHECKING:  # these load TensorFlow
    import keras

    from shrink.ir.shapes import ShapeInfo
    from shrink.ir.workload import Workload

Proposal = Alternatives | ScheduleOptions | Declined


class Pass:
    """One way to save memory. Subclass `ModelPass` or `SchedulePass`."""

    name: ClassVar[str]
    tier: ClassVar[Tier]
    # The passes that come first where both are used. Those that are not installed are ignored.
    after: ClassVar[tuple[str, ...]] = ()

    def why_not_with_own_step(self, workload: Workload) -> str:
        """Why the pass must leave alone a model with its own `train_step`. Empty if it need not."""
        return (
            "the model has its own training step, which may rely on the layers and optimizer it has"
        )


class ModelPass(Pass, ABC):
    """A pass that changes the model's layers or its optimizer. The estimator finds its cost."""

    @abstractmethod
    def propose(self, workload: Workload) -> Alternatives | Declined:
        """Say what could be done. Changes nothing."""

    @abstractmethod
    def apply(self, workload: Workload, rewrite: Rewrite, *, values: bool) -> Workload:
        """Return the rewritten workload, and leave `workload` as it was.

        Layers that do not change are shared. New weights take no memory until they are assigned to.
        With `values=False` the result is only measured, so no weight may be read or computed.
        With `values=True` the pass assigns the weights that it carries over, and shrink
        initialises the rest.
        """

    def describe(self, before: Workload, after: Workload, rewrite: Rewrite) -> Rewrite:
        """The rewrite as it turned out with real weights, for the report."""
        return rewrite


class SchedulePass(Pass, ABC):
    """A pass that changes only how the layers are run. The solver picks among its options."""

    tier = "exact"

    @abstractmethod
    def propose(self, workload: Workload, shapes: ShapeInfo) -> ScheduleOptions | Declined:
        """Say where the pass is legal and what it would cost, by positions in `shapes.nodes`."""

    def why_not_with_own_step(self, workload: Workload) -> str:
        return ""  # the step calls the model or its parts, which run their blocks

    def obstacles(self, workload: Workload, shapes: ShapeInfo) -> Iterable[str]:
        """Sentences about code of the user's that holds this pass back."""
        return ()


def why_not_editable(workload: Workload) -> str:
    """Why `replace_layers` cannot rebuild this model. Empty if it can."""
    from shrink.ir import edit  # it loads TensorFlow

    return edit.obstacle(workload) or ""


def replace_layers(workload: Workload, layers: Mapping[str, Sequence[keras.Layer]]) -> Workload:
    """The workload with each named layer replaced by others, which are called one after another."""
    from shrink.ir import edit, faithful, reach  # they load TensorFlow

    if reason := why_not_editable(workload):
        raise ValueError(f"Its layers cannot be replaced: {reason}.")
    named = reach.named_layers(workload)
    edits = {id(named[name]): edit.Edit(new) for name, new in layers.items()}
    result = edit.rewritten(workload, edits)
    if fault := faithful.fault_of(workload, edits):
        raise ValueError(f"Its layers cannot be replaced: {fault.reason}.")
    return result


class PassError(ShrinkError):
    """A pass raised an error or broke its contract. The message names it."""

    def __init__(self, name: str, fault: str) -> None:
        super().__init__(name, fault)

    def __str__(self) -> str:
        return "The pass {!r} {}".format(*self.args)


@contextlib.contextmanager
def running(name: str) -> Iterator[None]:
    """Around a pass's own code, so that an error in it names the pass."""
    try:
        yield
    except (PassError, InputError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise PassError(name, f"raised {type(error).__name__}: {first_line(error)}") from error
