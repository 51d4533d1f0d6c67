"""The options of a rewrite, checked before anything costly happens."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shrink.card import named
from shrink.errors import InputError
from shrink.pass_api.registry import check_names
from shrink.sizes import parse_size
from shrink.task_spec import parse_task
from shrink.tiers import TIERS, Tier

if TYPE_CHECKING:  # the command checks its options before it loads TensorFlow
    import keras

Say = Callable[[str], None]  # tells the user what shrink is doing now
PathLike = str | os.PathLike[str]
# One sample's shape as numbers or text, or one for each input, by position or by name.
InputShape = str | Sequence[object] | Mapping[str, object]
# A path, arrays, or any data set that `fit` takes. read/data tells which.
DataSource = object


@dataclass
class Options:
    """The keywords of `rewrite` and the command's flags: see docs/reference.md."""

    batch_size: int | None = None
    input_shape: InputShape | None = None
    data: DataSource | None = None
    validation_data: DataSource | None = None
    device: str = "auto"
    card: str | None = None
    mode: str = "train"
    reserve: str | float | None = None
    optimizer: keras.Optimizer | str | None = None
    loss: keras.Loss | Callable[..., object] | str | None = None
    jit_compile: bool | None = None
    replicas: int | None = None
    allow: Tier = "structural"
    passes: Sequence[str] | None = None
    max_slowdown: float = 3.0
    max_quality_loss: float = 0.01
    own_loop: bool = False
    fresh_weights: bool = False
    validate: bool = True
    weights: PathLike | None = None
    custom_objects: Mapping[str, object] | PathLike | None = None
    trust_code: bool = False
    verbose: bool = True
    task: str | None = None
    # Only `shrink.auto` sets these two. It does not validate a model that fits as it is.
    is_automatic: bool = False
    held_bytes: int = 0  # by the rest of the process. They count as part of the reserve.

    def __post_init__(self) -> None:
        choices = {"device": ("auto", "cpu", "gpu"), "mode": ("train", "infer"), "allow": TIERS}
        for name, known in choices.items():
            if getattr(self, name) not in known:
                self._refuse(name, f"one of {', '.join(known)}")
        if self.card is not None:
            named(self.card)
            if self.device == "cpu":
                self._refuse("device", "gpu or auto when a card is named")
            self.device = "gpu"
        for name in ("batch_size", "replicas"):
            if (value := getattr(self, name)) is not None:
                if not isinstance(value, numbers.Integral) or int(value) < 1:
                    self._refuse(name, "a whole number above zero")
                setattr(self, name, int(value))
        slowdown, loss = self.max_slowdown, self.max_quality_loss
        if not (isinstance(slowdown, numbers.Real) and float(slowdown) >= 1):
            self._refuse("max_slowdown", "a factor of 1 or more")
        if not (isinstance(loss, numbers.Real) and 0 <= float(loss) <= 1):
            self._refuse("max_quality_loss", "a fraction such as 0.01")
        if self.task is not None:
            parse_task(self.task)
        self.reserve_bytes = None
        if self.reserve is not None:
            self.reserve_bytes = parse_size(self.reserve, "reserve", allow_zero=True)
        if isinstance(self.passes, str):
            self.passes = [name.strip() for name in self.passes.split(",") if name.strip()]
        check_names(self.passes or ())

    def _refuse(self, name: str, wanted: str) -> None:
        raise InputError(f"{name} must be {wanted}, but is {getattr(self, name)!r}.")
