"""Checks by a trace that blocks use the new layers as they used the old ones.

A block's code may reach a layer through a closure, read its attributes, or branch on its class.
So the model is traced with and without the edits, in both modes. Between the layers the same
operations must run, and no old layer may be called or have its weights read.
"""

import dataclasses
import functools
import inspect
import itertools
import re
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from shrink.errors import first_line
from shrink.internals import deferred, keras_api, keras_calls
from shrink.ir import edit, reach
from shrink.ir.call_trace import CallTrace, Leeway
from shrink.ir.carry import is_sealed
from shrink.ir.step_trace import trace_steps
from shrink.ir.workload import Workload
from shrink.runtime.analysis.traits import leaves
from shrink.runtime.capture.attributes import own_attributes
from shrink.runtime.substitution import Refit, Substitution

_Layers = Mapping[keras.Layer, keras.Layer]


class Fault(NamedTuple):
    reason: str
    block: keras.Layer | None = None  # whose code is at fault
    layers: Collection[keras.Layer] = ()  # those that cannot be replaced, where that is known


def unreplaceable(
    workload: Workload, names: Sequence[str], make: Callable[[str], Sequence[keras.Layer]]
) -> dict[str, str]:
    """The layers that what `make` gives for them cannot replace, each with the reason."""
    named = {name: layer for layer, name in reach.names_of(workload).items()}
    named, outer = named | reach.named_layers(workload), reach.free_operations(workload.model)
    inner = [name for name in names if id(named[name]) not in outer]

    def reason_for(group: Sequence[str]) -> str | None:
        fault = fault_of(workload, {id(named[name]): edits[name] for name in group})
        return fault.reason if fault else None

    with deferred.deferred_weights():
        edits = {name: edit.Edit(make(name)) for name in inner}
        if not reason_for(inner):
            return {}
        alike = defaultdict(list)  # the same attribute of a block that is repeated
        for name in inner:
            alike[re.sub(r"_?\d+(?=.*/)", "", name)].append(name)
        kept = {n: why for group in alike.values() if (why := reason_for(group)) for n in group}
        rest = [name for name in inner if name not in kept]
        return kept | (dict.fromkeys(rest, why) if (why := reason_for(rest)) else {})


def why_none(kept: Mapping[str, str]) -> str:
    """For a pass that is left with no layer."""
    name, reason = next(iter(kept.items()))
    return f"'{name}' cannot be replaced inside its block: {reason}"


def note_on(kept: Mapping[str, str]) -> str:
    """For a summary. Empty if no layer is kept."""
    more = f" In all, {len(kept)} layers stay as they are." if len(kept) > 1 else ""
    return f" {why_none(kept)}.{more}" if kept else ""


def fault_of(
    workload: Workload,
    edits: Mapping[int, edit.Edit],
    refits: Mapping[keras.Layer, Refit] | None = None,
    leeway: Leeway = None,
) -> Fault | None:
    """What goes wrong in the blocks with these edits. Those outside the blocks must be built."""
    if not (replacements := edit.inner_layers(workload, edits)) and not refits:
        return None
    substitution, layers = Substitution(replacements, refits), reach.outer_layers(workload.model)
    try:
        outer: dict[int, Any] = {id(layer): substitution(layer) for layer in layers}
        outer |= {key: edits[key] for key in reach.free_operations(workload.model) & edits.keys()}
        if is_sealed(workload.model):
            substitution(workload.model)
    except Exception as error:  # a nested model calls the user's code as it is rebuilt
        return Fault(f"a nested model cannot be rebuilt ({_gist(error)})")
    copies = substitution.copies
    originals = {new: old for old, new in (replacements | copies).items()}
    for training in (True, False):
        trace = functools.partial(CallTrace, workload, training, copies.keys(), leeway)
        before, after = trace(), trace(outer, originals)
        if not before.error and (fault := _stale(after, replacements)):
            return fault
        if why := before.error or after.error:
            return Fault(f"the block's code fails ({why})", after.culprit)
        for old, new in itertools.zip_longest(before.events, after.events, fillvalue=(None, None)):
            if old != new:
                return Fault("the block's code would do something else", new[0])
    # On loading, Keras connects the graph's new layers to the blocks as their classes build them.
    connects = not (workload.wraps_call or is_sealed(workload.model))
    if leeway and connects and (loaded := trace(edits)).error:
        return Fault(f"a saved model would not open ({loaded.error})", loaded.culprit)
    fault = _in_other_methods(copies, replacements)
    if fault or workload.own_step is None:
        return fault
    return _in_steps(workload, substitution(workload.own_step), replacements)


def _in_steps(workload: Workload, copy: keras.Model, replacements: _Layers) -> Fault | None:
    """A step of the user's may only call the layers, and hand their weights to an optimizer."""
    try:
        before = trace_steps(workload, {old: old for old in replacements})
        if used := [old for old in replacements if before.uses.keys() & map(id, old.weights)]:
            return Fault("the model's own step uses its weights directly", None, used)
        watched = {new: old for old, new in replacements.items()}
        after = trace_steps(dataclasses.replace(workload, own_step=copy), watched)
    except Exception as error:  # the user's code may raise anything
        return Fault(f"the model's own step fails ({_gist(error)})")
    for weight in (weight for new in watched for weight in new.weights):
        del after.uses[id(weight)]  # a new layer's gradient may read it again
    return Fault("the model's own step would do something else") if before != after else None


def _stale(trace: CallTrace, replacements: _Layers) -> Fault | None:
    in_use = {id(variable) for layer in replacements.values() for variable in layer.variables}
    read = {id(variable) for variable in trace.variables} - in_use
    stale = [old for old in replacements if old in trace.direct or read & {*map(id, old.weights)}]
    reason = "the block also reaches it in another way than by its attribute, such as a closure"
    return Fault(reason, None, stale) if stale else None


def _in_other_methods(copies: _Layers, replacements: _Layers) -> Fault | None:
    """What no trace of `call` shows: a function that holds an old layer, and a broken config."""
    for block, copy in copies.items():
        for name, value in own_attributes(copy).items():
            for held in itertools.chain.from_iterable(map(_held_by, leaves(value))):
                if held in copies or held in replacements:
                    stale = [part for part in keras_api.all_layers(held) if part in replacements]
                    return Fault(f"the attribute '{name}' would keep the old layer", block, stale)
        if not _why_no_config(block) and (reason := _why_no_config(copy)):
            return Fault(f"the block's `get_config` fails ({reason})", block)
    return None


def _held_by(function: Any) -> Iterator[keras.Layer]:
    """The layers that a function is bound to, or names as attributes of those in its closure."""
    found: list[Any] = []
    if isinstance(function, functools.partial):
        found = [function.func, *function.args, *function.keywords.values()]
        yield from _held_by(function.func)
    elif isinstance(function, types.MethodType):
        found = [function.__self__]
    elif isinstance(function, types.FunctionType):
        for value in inspect.getclosurevars(function).nonlocals.values():
            is_block = isinstance(value, keras.Layer) and keras_calls.sublayers(value)
            names = function.__code__.co_names if is_block else ()
            found += [vars(value).get(name) for name in names] or [value]
    yield from (item for item in leaves(found) if isinstance(item, keras.Layer))


def _why_no_config(block: keras.Layer) -> str:
    try:
        block.get_config()
    except Exception as error:  # the user's code may raise anything
        return _gist(error)
    return ""


def _gist(error: Exception) -> str:
    return first_line(error).rstrip(".")
