"""The answer to "will it fit, and which card do I need?"."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from shrink.reporting.page import HeadedRows, fragment
from shrink.reporting.text import paragraph, some_of, table
from shrink.sizes import format_size

# As TensorFlow's out-of-memory message names them.
_TYPE_NAMES = {"float32": "float", "float16": "half", "float64": "double"}
_WORTH_A_ROW = 0.001  # of the peak
_WAYS = {"as_is": "as it is", "exact": "with exact rewrites", "at_all": "with any rewrite"}


class Estimate:
    """The estimated peak of one step. `largest_batch` and `cards` are worked out on first use."""

    def __init__(
        self,
        contents: dict[str, Any],
        largest_batch: Callable[[], int | None],
        cards: Callable[[], list[dict[str, Any]]],
    ) -> None:
        self._contents = contents
        self._largest_batch, self._cards = functools.cache(largest_batch), functools.cache(cards)

    @property
    def peak_bytes(self) -> int:
        """Without the reserve."""
        return int(self._contents["peak_bytes"])

    @property
    def parts(self) -> dict[str, int]:
        """Weights, optimizer, gradients, activations, scratch and batch. They sum to the peak."""
        return dict(self._contents["parts"])

    @property
    def fits(self) -> bool | None:
        """Whether the peak and the reserve fit the budget. None without a budget."""
        return self._contents["fits"]  # type: ignore[no-any-return]

    @property
    def largest_batch(self) -> int | None:
        """That fits the budget with no rewrite: 0 if none does, and None without a budget."""
        return self._largest_batch()

    @property
    def cards(self) -> list[dict[str, Any]]:
        """For each card's `gigabytes`, whether it holds the model `as_is`, `exact` and `at_all`."""
        return copy.deepcopy(self._cards())

    def to_dict(self) -> dict[str, Any]:
        contents = copy.deepcopy(self._contents)
        return {**contents, "largest_batch": self.largest_batch, "cards": self.cards}

    def __str__(self) -> str:
        found = self.to_dict()
        sections = ["\n".join(_summary(found)), *(table(*each) for each in _tables(found))]
        if found["notes"]:
            sections.append("\n".join(paragraph("Note", note) for note in found["notes"]))
        return "\n\n".join(sections)

    def _repr_html_(self) -> str:
        found = self.to_dict()
        title, *sentences = _summary(found)
        return fragment(title, _tables(found), found["notes"], sentences=sentences)

    def __repr__(self) -> str:
        return f"<shrink estimate: {format_size(self.peak_bytes)} at the peak>"


def _summary(found: dict[str, Any]) -> Iterator[str]:
    step = "a training step" if found["mode"] == "train" else "inference in onnxruntime"
    device = found["device"].upper() + (" with XLA" if found["xla"] else "")
    yield (
        f"Estimated peak of {step} on the {device}, at batch size {found['batch_size']}: "
        f"{format_size(found['peak_bytes'])}"
    )
    if found["budget_bytes"] is not None:
        batch = found["largest_batch"]
        yield (
            f"It {'fits' if found['fits'] else 'does not fit'} {format_size(found['budget_bytes'])}"
            f" with {format_size(found['reserve_bytes'])} in reserve. "
            + (f"The largest batch that fits is {batch}." if batch else "No batch size fits.")
        )
    yield _smallest_cards(found["cards"])


def _smallest_cards(cards: list[dict[str, Any]]) -> str:
    """A harsher way is named only where it reaches a smaller card."""
    ways: dict[str, str] = {}
    for key, way in _WAYS.items():
        sizes = (f"{card['gigabytes']} GB" for card in cards if card[key])
        ways.setdefault(next(sizes, f"over {cards[-1]['gigabytes']} GB"), way)
    if not any(card["at_all"] for card in cards):
        return f"No card of up to {cards[-1]['gigabytes']} GB holds it, with any rewrite."
    return f"Smallest card: {', '.join(f'{size} {way}' for size, way in ways.items())}."


def _tables(found: dict[str, Any]) -> list[HeadedRows]:
    layers = [(layer["name"], format_size(layer["bytes"])) for layer in found["layers"][:5]]
    least = _WORTH_A_ROW * found["peak_bytes"]
    tensors = [_tensor_row(group) for group in found["tensor_groups"] if group["bytes"] >= least]
    return [
        (("Part", "Size"), [(name, format_size(n)) for name, n in found["parts"].items()]),
        (("Layer", "At the peak"), layers),
        (("Tensor", "Count", "Total", "Part", "Layers"), tensors),
    ]


def _tensor_row(group: dict[str, Any]) -> tuple[str, ...]:
    shape = ",".join(map(str, group["shape"]))
    described = f"shape[{shape}] and type {_TYPE_NAMES.get(group['dtype'], group['dtype'])}"
    size = format_size(group["bytes"])
    return described, str(group["count"]), size, group["part"], some_of(group["layers"])
