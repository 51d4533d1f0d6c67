"""Gets a model through a step that runs out of memory, which under XLA frees its variables."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import psutil
import tensorflow as tf

from shrink.internals import deferred, keras_api, keras_fit
from shrink.ir.assemble import optimizer_apply
from shrink.ir.host_weights import put_back
from shrink.runtime.memory import donation
from shrink.runtime.memory.allowance import variable_bytes
from shrink.runtime.optimizers import optimizers_of
from shrink.runtime.plan import StepKind

_HOST_SHARE = 0.5  # of the host's free memory, which a copy may take


class Checkpoint:
    """A copy on the host of all that one step may change."""

    def __init__(self, model: keras.Model, kind: StepKind) -> None:
        self._model, self._kind = model, kind
        self._values: dict[int, tuple[keras.Variable, np.ndarray]] = {}
        self._unbuilt: list[keras.Optimizer] = []
        self.is_whole = True
        if kind == "train":
            for layer in keras_api.all_layers(model):
                for optimizer in optimizers_of(layer).values():
                    self._add_optimizer(optimizer)
            self._add(donation.updated_by(model))
        else:
            state = set(map(id, model.non_trainable_variables))
            self._add(v for v in donation.updated_by(model) if id(v) in state)
        self._add(model.metrics_variables)

    def _add(self, variables: Iterable[keras.Variable]) -> None:
        new = {id(v): v for v in variables if id(v) not in self._values}
        if sum(map(variable_bytes, new.values())) > _HOST_SHARE * psutil.virtual_memory().available:
            self.is_whole = False
        if self.is_whole:
            self._values |= {key: (v, np.array(v.numpy())) for key, v in new.items()}

    def _add_optimizer(self, optimizer: keras.Optimizer) -> None:
        self._add(optimizer.variables)
        if not optimizer.built and optimizer not in self._unbuilt:
            self._unbuilt.append(optimizer)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around the step's trace, which may use an optimizer that the model does not hold."""

        def apply(original: Any, optimizer: keras.Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            with tf.init_scope():
                self._add_optimizer(optimizer)
            return original(optimizer, *args, **kwargs)

        with optimizer_apply(apply):
            yield

    def restore(self) -> None:
        """Variables that the step made get their first values."""
        values = list(self._values.values())
        sums = (v for v in self._model.metrics_variables if id(v) not in self._values)
        values += [(variable, np.zeros(variable.shape, variable.dtype)) for variable in sums]
        for optimizer in (each for each in self._unbuilt if each.built):
            with self._model.distribute_strategy.scope(), deferred.deferred_weights():
                fresh = keras_fit.copy_optimizer_settings(optimizer)
                fresh.build(keras_fit.optimized_variables(optimizer))
            for variable, first in zip(optimizer.variables, fresh.variables, strict=True):
                if id(variable) not in self._values:
                    values.append((variable, deferred.value_on_host(first)))
        put_back(values)
