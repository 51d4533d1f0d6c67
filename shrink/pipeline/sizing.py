"""Will it fit, with which batch size, and on which card?"""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import keras

from shrink import card
from shrink.estimator.simulate import Simulation
from shrink.estimator.step import estimate_step, profile_of
from shrink.ir.workload import Device, Workload
from shrink.options import Options
from shrink.pipeline.bounds import smallest
from shrink.pipeline.budget import reserve_for
from shrink.pipeline.cost_model import CostModel
from shrink.pipeline.one_device import on_one_device, undistributed
from shrink.pipeline.pass_manager import PassManager
from shrink.progress import announce, transient_progress
from shrink.read.frontend import Job, read_job
from shrink.reporting.contents import FORMAT, heaviest_layers, tensor_groups
from shrink.reporting.estimate import Estimate
from shrink.reporting.remedies import CARD_GIGABYTES

_LISTED = 10
_LARGEST_BATCH = 2**24
_MOST_TRACES = 10


def size_up(
    source: keras.Model | str | os.PathLike[str], size: str | float | None, options: Options
) -> Estimate:
    gpu = card.find(options.card, options.device, size)
    budget, job = card.budget_if_any(size, gpu), read_job(source, options, gpu, values=False)
    announce("Tracing the step")
    sizer = (_Training if options.mode == "train" else _Inference)(job, options)
    found, workload = on_one_device(sizer.now), job.workload
    reserve = None if budget is None else sizer.reserve(budget, workload)
    demand = on_one_device(sizer.peak_at, workload.batch_size)
    contents = {
        "format": FORMAT,
        "model": job.opened.model.name,
        "mode": options.mode,
        "device": workload.device,
        "xla": options.mode == "train" and profile_of(workload).xla,
        "batch_size": job.batch_size,
        "peak_bytes": found.peak_bytes,
        "parts": found.parts,
        "layers": heaviest_layers(found.live),
        "tensors": [
            {**dataclasses.asdict(tensor), "shape": list(tensor.shape)}
            for tensor in found.live[:_LISTED]
        ],
        "tensor_groups": tensor_groups(found.live),
        "budget_bytes": budget,
        "reserve_bytes": reserve,
        "fits": None if budget is None else demand <= budget - (reserve or 0),
        "notes": [*job.notes, *(card.alerts(budget, workload.card) if budget else ())],
    }

    def largest_batch() -> int:
        limit, known = (budget or 0) - (reserve or 0), {workload.batch_size: demand}
        if workload.model.inputs[0].shape[0]:
            return job.batch_size if demand <= limit else 0
        return largest_within(limit, sizer.peak_at, known) * workload.replicas

    def cards() -> list[dict[str, Any]]:
        # A card sold as 8 GB has 8 GiB, and its driver and display take about the difference.
        anywhere = dataclasses.replace(workload, device="gpu", card=None)
        limits = {n: n * 10**9 - sizer.reserve(n * 10**9, anywhere) for n in CARD_GIGABYTES}
        peaks = dict(zip(("as_is", "exact", "at_all"), sizer.least(limits[4]), strict=True))
        return [
            {"gigabytes": size, **{key: peak <= limit for key, peak in peaks.items()}}
            for size, limit in limits.items()
        ]

    return Estimate(
        contents,
        _later("Finding the largest batch", largest_batch, options) if budget else lambda: None,
        _later("Finding the smallest card", cards, options),
    )


def _later(stage: str, function: Callable[[], Any], options: Options) -> Callable[[], Any]:
    def call() -> Any:
        with transient_progress(options.verbose) as say:
            say(stage)
            return on_one_device(function)

    return call


def largest_within(limit: int, peak_at: Callable[[int], int], known: dict[int, int]) -> int:
    """The largest batch whose estimate was seen to fit, or 0. Peaks are nearly linear in it."""
    peaks = dict(known)
    for _ in range(_MOST_TRACES):
        low = max((rows for rows, peak in peaks.items() if peak <= limit), default=0)
        high = min((rows for rows in peaks if rows > low), default=_LARGEST_BATCH)
        if high == low + 1:
            break
        nearest = sorted(peaks, key=lambda rows: abs(peaks[rows] - limit))[:2]
        guess = 2 * low or 1
        if len(nearest) == 2 and (rise := peaks[nearest[1]] - peaks[nearest[0]]):
            guess = nearest[0] + (limit - peaks[nearest[0]]) * (nearest[1] - nearest[0]) // rise
        elif len(nearest) == 2:
            guess = 8 * low if high == _LARGEST_BATCH else (low + high) // 2
        guess = min(max(guess, low + 1), high - 1)
        peaks[guess] = peak_at(guess)
    return max((rows for rows, peak in peaks.items() if peak <= limit), default=0)


class _Training:
    def __init__(self, job: Job, options: Options) -> None:
        self._options, self._workload = options, on_one_device(undistributed, job.workload)
        self._costs = functools.cache(self._cost_model)

    def _cost_model(self, device: Device) -> CostModel:
        manager = PassManager(dataclasses.replace(self._workload, device=device), self._options)
        return CostModel(manager, self._options, lambda message: None)

    def now(self) -> Simulation:
        return self._costs(self._workload.device).before

    def reserve(self, budget: int, workload: Workload) -> int:
        return reserve_for(budget, workload, self._options)

    def peak_at(self, rows: int) -> int:
        costs, workload = self._costs(self._workload.device), self._workload
        if rows == workload.batch_size:
            return costs.demand(costs.before)
        return costs.demand(estimate_step(dataclasses.replace(workload, batch_size=rows)))

    def least(self, enough: int) -> tuple[int, int, int]:
        """On a GPU: as it is, with exact rewrites, and with any, but no less than `enough`."""
        costs = self._costs("gpu")
        exact = least = smallest(costs, "exact", enough).peak_bytes
        if exact > enough:
            least = smallest(costs, "structural", enough).peak_bytes
        return costs.demand(costs.before), exact, least


class _Inference:
    def __init__(self, job: Job, options: Options) -> None:
        from shrink.inference import memory, planning  # training needs no onnx

        model, shapes = job.workload.model, job.workload.input_shapes
        self._workload, self._options, self._reserve = job.workload, options, planning.reserve_for
        self._at = functools.cache(
            lambda rows, device: memory.estimate_inference(model, rows, shapes, device)
        )

    def now(self) -> Any:
        return self._at(self._workload.batch_size, self._workload.device)

    def reserve(self, budget: int, workload: Workload) -> int:
        return self._reserve(budget, workload.device, self._options)

    def peak_at(self, rows: int) -> int:
        return self._at(rows, self._workload.device).peak_bytes

    def least(self, enough: int) -> tuple[int, int, int]:
        found = self._at(self._workload.batch_size, "gpu")
        return found.peak_bytes, found.least_exact_bytes, found.least_bytes
