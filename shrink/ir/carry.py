"""What a model has beyond its graph, and how much of that a rebuilt model keeps."""

import types
from typing import Any

import keras

from shrink.internals import keras_api
from shrink.runtime.analysis.graph import Graph
from shrink.runtime.analysis.stock import is_users_attribute
from shrink.runtime.analysis.traits import leaves
from shrink.runtime.model import has_own_step, original_class

# A class with one of these would build its old layers again when it is loaded.
_CONSTRUCTION = ("__init__", "build", "get_config", "from_config")


def why_not_rebuilt(model: keras.Model) -> str | None:
    """Why a new graph of its layers would train or predict otherwise."""
    in_graph = {id(variable) for node in Graph(model).nodes for variable in node.variables}
    outside = [v for v in model.weights if id(v) not in in_graph and v.trainable]
    if own := [*keras_api.own_variables(model), *outside]:
        return f"it has a weight outside its graph, '{own[0].path}'"
    if not _keeps_class(model):
        overridden = [name for name in _own_members(model) if hasattr(keras.Model, name)]
        if behaviour := [name for name in overridden if name not in _CONSTRUCTION]:
            return f"it would lose the `{behaviour[0]}` of its class"
    return None


def is_sealed(model: keras.Model) -> bool:
    """Whether a graph's class must stay, with its attributes. It is then edited as a block is."""
    if not keras_api.is_stock_graph(model):
        return False
    return has_own_step(model) or (not _keeps_class(model) and bool(why_not_rebuilt(model)))


def carry_over(source: keras.Model, target: keras.Model) -> None:
    """Give `target` the class and attributes of `source`, but for those that hold its layers."""
    if _keeps_class(source) and isinstance(source, type(target)):
        object.__setattr__(target, "__class__", original_class(source))
    for name, value in _own_attributes(source).items():
        if isinstance(value, types.MethodType) and value.__self__ is source:
            value = types.MethodType(value.__func__, target)
        if not any(isinstance(item, keras.Layer) for item in leaves(value)):
            setattr(target, name, value)
    target.unrolled_steps_per_execution = source.unrolled_steps_per_execution
    target.activity_regularizer = source.activity_regularizer


def what_was_lost(original: keras.Model, result: keras.Model) -> list[str]:
    lost = [f"the attribute '{n}'" for n in _own_attributes(original) if n not in vars(result)]
    if _own_members(original) and not isinstance(result, original_class(original)):
        lost.insert(0, f"the class {original_class(original).__qualname__}")
    if not lost:
        return []
    return [f"The model was rebuilt without {', '.join(lost)}, which refer to its old layers."]


def _own_members(model: keras.Model) -> list[str]:
    """The methods and properties that the user's classes define."""
    classes = [cls for cls in original_class(model).__mro__ if cls not in keras.Sequential.__mro__]
    classes = [cls for cls in classes if not cls.__module__.startswith("keras.")]
    members = ((name, value) for cls in classes for name, value in vars(cls).items())
    return [name for name, value in members if hasattr(value, "__get__") and name != "__dict__"]


def _keeps_class(model: keras.Model) -> bool:
    return set(_own_members(model)).isdisjoint(_CONSTRUCTION)


def _own_attributes(model: keras.Model) -> dict[str, Any]:
    return {name: value for name, value in vars(model).items() if is_users_attribute(name)}
