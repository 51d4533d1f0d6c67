"""The graphics card: this machine's or a named one, and how much of it TensorFlow gets."""

import dataclasses
import os
import re
from dataclasses import dataclass
from typing import Any, Literal

from shrink import driver
from shrink.errors import InputError
from shrink.sizes import format_size, parse_size
from shrink.worker import run_in_worker

_MIB, _GIB = 2**20, 2**30
_CONTEXT_BYTES = 170 * _MIB  # assumed, where it cannot be read
# TensorFlow's MinSystemMemory leaves this much to cuDNN and cuBLAS, by compute capability...
_LIBRARY_MIB = {6: 500, 7: 1050, 8: 1536, 9: 1800}
_SMALL_LIBRARY_MIB = 225  # ...or this much, where less than 2 GiB is free
# The newest cards of 4 and 6 GB have capability 8. From 8 GB up, there are newer ones.
_NEWEST = {4 * 10**9: 8, 8 * 10**9: 9}
_LEAST_CUDA_BYTES = 600_000_000  # of a budget below any recent card's size
_FULL_BYTES = 256 * _MIB  # a busy card that leaves a smaller pool is full
_BUSY_SHARE = 0.25  # held by other processes; a desktop's display takes less than this
_SAME_SIZE = 1.1  # a budget may be in GiB, and a card has a little less than its box says
_DRIVER_SECONDS = 45

# GiB and major compute capability. Of a card that comes in two sizes, the smaller.
_NAMED = {
    "GTX 1060": (3, 6), "GTX 1070": (8, 6), "GTX 1080 Ti": (11, 6), "P100": (16, 6),
    "GTX 1650": (4, 7), "GTX 1660": (6, 7), "RTX 2060": (6, 7), "RTX 2070": (8, 7),
    "RTX 2080 Ti": (11, 7), "T4": (14.7, 7), "V100": (16, 7),
    "RTX 3050 Laptop": (4, 8), "RTX 3050": (6, 8), "RTX 3060 Laptop": (6, 8), "RTX 3060": (8, 8),
    "RTX 3060 12GB": (12, 8), "RTX 3070": (8, 8), "RTX 3080": (10, 8), "RTX 3090": (24, 8),
    "RTX 4050": (6, 8), "RTX 4060": (8, 8), "RTX 4070 Laptop": (8, 8), "RTX 4070": (12, 8),
    "RTX 4080": (16, 8), "RTX 4090": (24, 8), "L4": (22, 8), "A100": (40, 8),
    "RTX 5060": (8, 12), "RTX 5070": (12, 12), "RTX 5080": (16, 12), "RTX 5090": (32, 12),
    "H100": (79, 9),
}  # fmt: skip


@dataclass(frozen=True)
class Card:
    """An NVIDIA GPU. Its pool is the memory that TensorFlow's allocator has, or would get."""

    name: str
    total_bytes: int
    capability: int  # the major number
    pool_bytes: int | None = None  # None for a named card, which need not be in this machine
    taken_bytes: int = 0  # by other processes, while this one has no pool

    @property
    def is_busy(self) -> bool:
        return self.taken_bytes > _BUSY_SHARE * self.total_bytes

    @property
    def is_full(self) -> bool:
        return self.is_busy and (self.pool_bytes or 0) < _FULL_BYTES

    def holds(self, budget: int) -> bool:
        """False for a budget that must mean another card."""
        return budget <= _SAME_SIZE * self.total_bytes

    def why_busy(self) -> str:
        taken, total = format_size(self.taken_bytes), format_size(self.total_bytes)
        return f"other processes hold {taken} of the {total} on this {self.name}"

    def refusal(self) -> InputError:
        return InputError(
            f"The card is full: {self.why_busy()}. Stop them: a notebook keeps the card until its "
            "kernel restarts. Or plan without the card, with CUDA_VISIBLE_DEVICES=-1 and --card."
        )


def resolve_device(device: str) -> Literal["cpu", "gpu"]:
    return "gpu" if device == "gpu" or (device == "auto" and has_gpu()) else "cpu"


def has_gpu() -> bool:
    import tensorflow as tf

    return bool(tf.config.list_physical_devices("GPU"))  # listing initialises no device


def holds_gpu() -> bool:
    """Whether this process uses the card. By default TensorFlow then takes all of it."""
    import tensorflow as tf

    return bool(tf.config.get_visible_devices("GPU"))


def named(name: str) -> Card:
    def key(text: str) -> str:
        return re.sub(r"nvidia|geforce|tesla|gpu|[gr]tx|\W|_", "", text.lower())

    for known, (gibibytes, capability) in _NAMED.items():
        if key(known) == key(str(name)):
            return Card(known, int(gibibytes * _GIB), capability)
    raise InputError(
        f"shrink does not know the card {name!r}. Give its size as the budget, or name one of "
        f"{', '.join(_NAMED)}."
    )


def in_sight() -> Card | None:
    """The first card that this process uses, or else the first that its workers would use."""
    import tensorflow as tf

    from shrink.internals import tf_api

    visible = tf.config.get_visible_devices("GPU")
    index = int(visible[0].name.rpartition(":")[2]) if visible else 0
    has_pool = bool(visible) and tf_api.is_started()
    card = _from_driver(index, read_free=not has_pool)
    if card is None or not visible:
        return card
    if card.is_full:  # TensorFlow would fail to start, and then hang
        raise card.refusal()
    return dataclasses.replace(card, pool_bytes=own_pool_bytes(), taken_bytes=0)


def _from_driver(index: int, *, read_free: bool) -> Card | None:
    """With `read_free`, the card has the pool that a new TensorFlow process would get."""
    if read_free:
        found = run_in_worker("shrink.driver:describe", index, True, seconds=_DRIVER_SECONDS)
    else:  # TensorFlow has started the driver in this process
        found = driver.describe(index, False)
    if found is None:
        return None
    name, total, capability, free = found
    if not read_free:
        return Card(name, total, capability)
    libraries = _SMALL_LIBRARY_MIB if free < 2 * _GIB else _library_mib(capability)
    pool, taken = max(free - libraries * _MIB, 0), max(total - free - _CONTEXT_BYTES, 0)
    return Card(name, total, capability, pool, taken)


def own_pool_bytes() -> int:
    """The limit of this process's allocator, however much of it has been claimed or is in use."""
    import tensorflow as tf

    tf.config.list_logical_devices()  # starts TensorFlow, whose allocator the session shares
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        cards = [device for device in session.list_devices() if device.device_type == "GPU"]
    return int(cards[0].memory_limit_bytes)


def allocated_bytes(device: str = "GPU:0", figure: Literal["current", "peak"] = "current") -> int:
    """The bytes in use in this process's allocator, now or at their peak."""
    import tensorflow as tf

    try:
        return int(tf.config.experimental.get_memory_info(device)[figure])
    except ValueError:  # the CPU's default allocator keeps no statistics
        return 0


def cpu_cap_bytes() -> int | None:
    """The limit of the CPU's allocator, where the environment makes it act as a card's."""
    cap = os.environ.get("TF_CPU_BFC_MEM_LIMIT_IN_MB", "")
    is_counted = os.environ.get("TF_CPU_ALLOCATOR_USE_BFC", "").lower() in ("true", "1")
    return int(cap) * _MIB if is_counted and cap.isdigit() else None


def find(name: str | None, device: str, budget: Any) -> Card | None:
    """The card to plan for."""
    if name is not None:
        return named(name)
    is_wanted = device != "cpu" and has_gpu()
    return in_sight() if is_wanted or (budget is not None and is_automatic(budget)) else None


def is_automatic(budget: Any) -> bool:
    return budget is None or (isinstance(budget, str) and budget.strip().lower() == "auto")


def resolve_budget(budget: Any, card: Card | None) -> int:
    if not is_automatic(budget):
        return parse_size(budget)
    if card is None:
        raise InputError(
            "The budget defaults to your NVIDIA card, and there is none to plan for. Give a size, "
            'such as --budget 8GB, or a name, such as --card "RTX 3060".'
        )
    if card.is_full:
        raise card.refusal()
    if card.pool_bytes is None:
        return card.total_bytes
    # With a `memory_limit`, the budget is the limited pool plus what CUDA takes beside it.
    return min(card.pool_bytes + _cuda_bytes(card.capability), card.total_bytes - card.taken_bytes)


def budget_if_any(budget: Any, card: Card | None) -> int | None:
    """As `resolve_budget`, but None if there is neither a budget nor a usable card."""
    has_default = card is not None and not card.is_full
    return resolve_budget(budget, card) if budget is not None or has_default else None


def pool_for(budget: int, card: Card | None) -> int:
    """How much of `budget` TensorFlow's allocator gets.

    Without a card, the generation is guessed from the budget, since larger cards are usually
    newer. The result never falls as the budget grows.
    """
    if card is not None and card.pool_bytes is not None and not card.holds(budget):
        card = None
    generations = {min(_NEWEST): card.capability} if card else _NEWEST
    pools = [max(budget, size) - _cuda_bytes(major) for size, major in generations.items()]
    if card is not None and card.holds(budget):
        # A budget beyond what a busy card has left is for when it is free again.
        is_for_later = card.is_busy and budget > card.total_bytes - card.taken_bytes
        if card.pool_bytes is None:
            pools.append(card.total_bytes - _cuda_bytes(card.capability))
        elif not is_for_later:
            pools.append(card.pool_bytes)
    return min(budget - _LEAST_CUDA_BYTES, *pools)


def alerts(budget: int, card: Card | None) -> list[str]:
    """What the user must know if the card does not have the budget to give."""
    if card is None:
        return []
    if not card.holds(budget):
        return [f"The budget is larger than this {card.name}, so the plan is for another card."]
    if not card.is_busy:
        usual = pool_for(budget, dataclasses.replace(card, pool_bytes=None))
        if card.pool_bytes is None or card.pool_bytes > (1 - _BUSY_SHARE) * usual:
            return []
        return [
            f"TensorFlow got only {format_size(card.pool_bytes)} of this {card.name}, because of "
            "other processes or a memory_limit, so the plan is for that much."
        ]
    fits = budget <= card.total_bytes - card.taken_bytes
    outcome = "so the plan is for the rest" if fits else "and the plan needs some of that"
    return [f"The card is busy: {card.why_busy()}, {outcome}."]


def _library_mib(capability: int) -> int:
    return _LIBRARY_MIB[min(max(capability, min(_LIBRARY_MIB)), max(_LIBRARY_MIB))]


def _cuda_bytes(capability: int) -> int:
    return _CONTEXT_BYTES + _library_mib(capability) * _MIB
