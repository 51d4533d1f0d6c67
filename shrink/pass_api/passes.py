"""What a pass is. Passes register in the entry-point group `shrink.passes`."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

from shrink.ir.workload import Workload
from shrink.pass_api.rewrites import Alternatives, Declined, Rewrite
from shrink.planner.offers import Offer
from shrink.tiers import Tier

if TYPE_CHECKING:
    from shrink.ir.shapes import ShapeInfo


class ModelPass(ABC):
    """A pass that changes the model's layers or its optimizer."""

    name: ClassVar[str]
    tier: ClassVar[Tier]

    @abstractmethod
    def propose(self, workload: Workload) -> Alternatives | Declined:
        """Say what could be done. Changes nothing."""

    @abstractmethod
    def apply(self, workload: Workload, rewrite: Rewrite, *, values: bool) -> Workload:
        """Return the rewritten workload, and leave `workload` as it was.

        Layers that do not change are shared. The runner calls this inside `deferred_weights()`.
        With `values=False` the result is only measured, so no weight may be read or computed.
        With `values=True` the pass assigns the weights that it carries over, and the runner
        initialises the rest.
        """


class SchedulePass(ABC):
    """A pass that changes only how the layers are run. The planner's solver places it."""

    name: ClassVar[str]
    tier: ClassVar[Tier] = "exact"

    @abstractmethod
    def propose(self, workload: Workload, layout: "ShapeInfo") -> Offer | Declined:
        """Say where the pass is legal, by the positions of nodes in the flat graph."""
