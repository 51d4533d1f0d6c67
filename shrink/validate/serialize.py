"""Serializes a workload for a worker, with layers and losses from a notebook's `__main__`."""

import dataclasses
import inspect
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import keras

from shrink.errors import ShrinkError, first_line
from shrink.internals import keras_api, keras_fit
from shrink.ir.workload import Workload
from shrink.read.model import open_model
from shrink.runtime.analysis.stock import is_stock
from shrink.runtime.model import with_plan
from shrink.runtime.optimizers import optimizers_of
from shrink.runtime.plan import Plan

_UNBUILDABLE = (ShrinkError, ValueError, TypeError, ImportError, AttributeError, NameError)


class NotSerializable(ShrinkError):
    """The model or its loss cannot be rebuilt in another process."""


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """Keras pickles its objects by name, which loses classes that were never registered."""

    cls: Any
    state: dict[str, Any]

    def make(self) -> Any:
        if not issubclass(self.cls, keras.Loss):
            return self.cls.from_config(self.state)
        loss = object.__new__(self.cls)
        vars(loss).update(self.state)
        return loss


class SerializedWorkload:
    def __init__(self, workload: Workload, path: Path, custom_objects: Mapping[str, Any]) -> None:
        self._path = path
        if workload.own_step is not None:
            raise NotSerializable("the model has its own training step")
        try:
            with warnings.catch_warnings(action="ignore"):
                with_plan(workload.model, Plan()).save(path)  # this clone is not compiled
            settings = keras.tree.map_structure(
                _recipe, (workload.optimizer, workload.loss_scaler, workload.compile_arguments)
            )
            emptied: Any = dict.fromkeys(("model", "optimizer", "loss_scaler", "compile_arguments"))
            bare = dataclasses.replace(workload, **emptied)
            objects = {**_user_objects(workload), **custom_objects}
            self._contents = cloudpickle.dumps((bare, settings, objects))
        except OSError:
            raise
        except Exception as error:
            raise NotSerializable(
                f"the model cannot be saved for a worker ({first_line(error)})"
            ) from error

    def open(self) -> Workload:
        try:
            bare, settings, objects = cloudpickle.loads(self._contents)
            # This process's parent wrote the file a moment ago, from code that it already runs.
            model = open_model(self._path, custom_objects=objects, trust_code=True).model
            with keras.saving.custom_object_scope(objects):
                optimizer, scaler, arguments = keras.tree.map_structure(
                    lambda item: item.make() if isinstance(item, _Recipe) else item, settings
                )
        except _UNBUILDABLE as error:
            raise NotSerializable(
                f"a worker cannot rebuild the model ({first_line(error)})"
            ) from error
        workload: Workload = dataclasses.replace(
            bare,
            model=model.unscheduled(),
            optimizer=optimizer,
            loss_scaler=scaler,
            compile_arguments=arguments,
        )
        return workload


def _recipe(item: Any) -> Any:
    if isinstance(item, keras.Loss):
        return _Recipe(type(item), dict(vars(item)))
    if isinstance(item, keras.optimizers.LossScaleOptimizer):  # only its own settings count
        item = keras_fit.copy_optimizer_settings(item, keras.optimizers.SGD())
    if isinstance(item, keras.Metric | keras.Optimizer):
        return _Recipe(type(item), item.get_config())
    return item


def _user_objects(workload: Workload) -> dict[str, Any]:
    """The classes and functions that the model's config names, by those names."""
    model = workload.model
    owners = [*keras_api.all_layers(model), workload.optimizer, *optimizers_of(model).values()]
    owners += [
        item
        for item in keras.tree.flatten(workload.compile_arguments)
        if hasattr(item, "get_config")
    ]
    found = {}
    for item in (item for owner in owners for item in (owner, *vars(owner).values())):
        is_named = inspect.isfunction(item) or hasattr(type(item), "get_config")
        if is_named and not is_stock(item):
            thing = item if inspect.isfunction(item) else type(item)
            if not thing.__module__.startswith("shrink.") and thing.__name__ != "<lambda>":
                found[thing.__name__] = found[keras.saving.get_registered_name(thing)] = thing
    return found
