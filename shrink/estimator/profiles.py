"""What differs between devices, as numbers."""

import os
from dataclasses import dataclass
from typing import Literal

from shrink.card import Card, pool_for
from shrink.errors import InputError

Device = Literal["cpu", "gpu"]

# For fragmentation and the estimator's error.
_RESERVE_SHARE = {"cpu": 0.20, "gpu": 0.07}
# Unlike a GPU's, a capped CPU's allocator grows by regions, which never merge.
_CAPPED_CPU_SHARE = 1 / 3


@dataclass(frozen=True)
class Profile:
    """A device and the way that TensorFlow drives it. Speeds are nominal: use them for ratios."""

    device: Device
    xla: bool
    onednn: bool
    threads: int  # kernels that run at once, each with its own scratch
    cores: int  # threads within one kernel
    flops_per_second: float
    bytes_per_second: float
    op_overhead_seconds: float = 5e-6
    iteration_overhead_seconds: float = 2e-5  # of a loop

    @property
    def unfolds(self) -> bool:
        """Whether convolutions run on TensorFlow's own CPU kernels."""
        return self.device == "cpu" and not (self.xla or self.onednn)


# An A100 with TF32 tensor cores, as in the benchmarks' roofline. A card has one compute stream.
_XLA_GPU = Profile("gpu", True, False, 1, 1, 156e12, 2e12, 4e-6, iteration_overhead_seconds=8e-6)
# A mid-range card. Without XLA the host dispatches every operation, and runs a loop's counter and
# slices' offsets, which it copies to the card. Both overheads are assumed.
_GPU = Profile("gpu", False, False, 1, 1, 2e13, 6e11, 1e-5, iteration_overhead_seconds=1e-4)


def profile_for(device: str, *, jit_compile: bool) -> Profile:
    """The profile of this machine's CPU, or of an NVIDIA GPU."""
    if device == "gpu":
        return _XLA_GPU if jit_compile else _GPU
    if device != "cpu":
        raise InputError(f"The device must be 'cpu' or 'gpu', but is {device!r}.")
    from shrink.internals.tf_api import uses_onednn

    cores = _cores()
    return Profile(
        device="cpu",
        xla=jit_compile,
        onednn=uses_onednn() and not jit_compile,
        threads=_inter_op_threads() or cores,
        cores=cores,
        flops_per_second=4e10 * cores,
        bytes_per_second=min(5e9 * cores, 5e10),
    )


def default_reserve(device: str, budget: int, card: Card | None = None) -> int:
    """The bytes of `budget` to hold back. docs/estimator.md gives the reasons."""
    if device == "gpu":
        pool = pool_for(budget, card)
        # The share is of twice the pool at most, since a `memory_limit` can make the pool tiny.
        return int(budget - pool + _RESERVE_SHARE[device] * min(budget, 2 * max(pool, 0)))
    is_capped = "TF_CPU_BFC_MEM_LIMIT_IN_MB" in os.environ
    return int((_CAPPED_CPU_SHARE if is_capped else _RESERVE_SHARE[device]) * budget)


def guarded_peak(device: str, peak: int, margin: int) -> int:
    """`peak`, raised by as much of `margin` as the default reserve does not cover."""
    return max(peak, int((1 - _RESERVE_SHARE[device]) * (peak + margin)))


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def _inter_op_threads() -> int:
    import tensorflow as tf

    configured = tf.config.threading.get_inter_op_parallelism_threads()
    variable = os.environ.get("TF_NUM_INTEROP_THREADS", "")
    return max(int(configured), 0) or (int(variable) if variable.isdigit() else 0)
