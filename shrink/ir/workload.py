"""A model together with how it is to be trained."""

from dataclasses import dataclass
from typing import Any, Literal

import keras

from shrink.card import Card
from shrink.internals import keras_api
from shrink.ir.data import Data
from shrink.ir.data import Shape as Shape

Device = Literal["cpu", "gpu"]


@dataclass(frozen=True)
class Workload:
    """A model, with the optimizer, loss, batch and device that it is to be trained with.

    A pass reads one, and returns another that it made with `dataclasses.replace`.
    """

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
    data: Data | None = None
    loss_scaling: bool = False  # scale the loss, with this optimizer and with any later one
    loss_scaler: keras.Optimizer | None = None  # the user's own. Only its settings count.
    compact_optimizer: bool = False  # keep the optimizer's moments in 8 bits
    replicas: int = 1
    # The user's model, where its class has its own `train_step` or the like.
    own_step: keras.Model | None = None
    jit_compile: bool | str = "auto"
    # One row's targets as (shape, dtype), where the data says so.
    target_specs: tuple[tuple[Shape, str], ...] | None = None
    # Likewise for the sample weights, with None for an output without.
    weight_specs: tuple[tuple[Shape, str] | None, ...] | None = None
    wraps_call: bool = False  # `model` is one layer: the user's model, which has its own `call`
    # For `own_step`: the data's columns, in the structure in which `fit` would hand them over.
    step_data: Any = None
    card: Card | None = None  # the GPU, where it is in sight or was named
    own_loop: bool = False  # the user calls the model under a tape, and not its `train_step`

    @property
    def has_graph(self) -> bool:
        """Whether the user's model is a graph of layers, with no `call` of its own."""
        return keras_api.is_stock_graph(self.subject)

    @property
    def subject(self) -> keras.Model:
        """The model whose class and attributes the result has."""
        if self.own_step is not None:
            return self.own_step
        return self.model.layers[-1] if self.wraps_call else self.model
