"""A model together with how it is to be trained."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import keras

from shrink.card import Card

if TYPE_CHECKING:
    from shrink.ir.data import Data

Device = Literal["cpu", "gpu"]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    """What a pass reads, and what it returns with `dataclasses.replace`."""

    # Functional or Sequential. A subclassed model is the single layer of a Functional one.
    model: keras.Model
    # Only its settings count. It is never a LossScaleOptimizer: see `loss_scaler`.
    optimizer: keras.Optimizer
    # The other arguments of `compile`: loss, loss_weights, metrics, weighted_metrics, ...
    compile_arguments: dict[str, Any]
    batch_size: int  # on one device
    input_shapes: tuple[Shape, ...]  # of one sample, for each of `model.inputs`
    device: Device
    fresh_weights: bool = False
    data: "Data | None" = None
    loss_scaling: bool = False  # scale the loss, with this optimizer and with any later one
    loss_scaler: Any = None  # the user's LossScaleOptimizer. Only its own settings count.
    compact_optimizer: bool = False  # keep the optimizer's moments in 8 bits
    lean_update: bool = False
    replicas: int = 1
    # The user's model, where its class has its own `train_step` or the like.
    own_step: keras.Model | None = None
    jit_compile: bool | str = "auto"
    target_specs: Any = None  # one row's targets as (shape, dtype), where the data says so
    weight_specs: Any = None  # likewise for the sample weights, with None for an output without
    wraps_call: bool = False  # `model` is one layer: the user's model, which has its own `call`
    # For `own_step`: the data's columns, in the structure in which `fit` would hand them over.
    step_data: Any = None
    card: Card | None = None  # the GPU, where it is in sight or was named

    @property
    def subject(self) -> keras.Model:
        """The model whose class and attributes the result has."""
        if self.own_step is not None:
            return self.own_step
        return self.model.layers[-1] if self.wraps_call else self.model
