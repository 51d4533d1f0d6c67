"""What a Keras user can do today without shrink.

Each takes a workload's builder and a setting. It gives the changed workload, and facts about it:
`inexact` says how its arithmetic differs from the plain model's.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import checkpoints
import keras
from workloads import Case

from shrink.internals.keras_api import all_layers

Build = Callable[[], Case]
Changed = tuple[Case, dict[str, Any]]


def remat_scope(build: Build, mode: str) -> Changed:
    if mode == "blocks":
        keras.backend.clear_session()  # so that both builds give their layers the same names
        names = [block.name for block in checkpoints.blocks_of(build().model)]
        keras.backend.clear_session()
        with keras.RematScope("list_of_layers", layer_names=names):
            case = build()
        return case, _run_twice(checkpoints.blocks_of(case.model))
    with keras.RematScope(mode):
        case = build()
    return case, {} if mode == "activations" else _run_twice([case.model])


def recompute_grad(build: Build, placement: str) -> Changed:
    case = build()
    return case, _run_twice(checkpoints.place(case, placement))


def accumulation(build: Build, rows: str) -> Changed:
    """Keras's `gradient_accumulation_steps`. The workload's batch becomes one micro-batch."""
    case = build()
    facts: dict[str, Any] = {"micro_steps": -(-case.batch_size // int(rows))}
    optimizers = [each for each in vars(case.model).values() if isinstance(each, keras.Optimizer)]
    for optimizer in optimizers:  # none is built yet
        optimizer.gradient_accumulation_steps = facts["micro_steps"]
    if _holds([case.model], keras.layers.BatchNormalization):
        facts["inexact"] = "BatchNormalization takes its statistics from each micro-batch"
    elif case.model.loss is None and sum(o is not case.model.optimizer for o in optimizers) > 1:
        facts["inexact"] = "The second network learns from the first before its update"
    piece = keras.tree.map_structure(lambda array: array[: int(rows)], case.batch())
    return dataclasses.replace(case, batch_size=int(rows), data=piece), facts


def _run_twice(recomputed: list[Any]) -> dict[str, str]:
    if any(layer.rate for layer in _holds(recomputed, keras.layers.Dropout)):
        return {"inexact": "Dropout draws another mask for the gradient, which is then wrong"}
    if _holds(recomputed, keras.layers.BatchNormalization):
        return {"inexact": "BatchNormalization updates its moving statistics twice"}
    return {}


def _holds(operations: Iterable[Any], kind: type) -> list[keras.Layer]:
    return [layer for each in operations for layer in all_layers(each) if isinstance(layer, kind)]


RIVALS: dict[str, Callable[[Build, str], Changed]] = {
    "recompute_grad": recompute_grad,
    "accumulation": accumulation,
    "RematScope": remat_scope,
}
