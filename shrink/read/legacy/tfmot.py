"""Takes the wrappers of tensorflow-model-optimization out of a configuration.

The library itself runs only in the worker, which returns the weights as the wrappers apply them.
"""

import copy
from typing import Any

from shrink.read.files import limits

_WRAPPERS = {
    "PruneLowMagnitude": "Pruned weights are zero, but training will not keep them so.",
    "ClusterWeights": "Clustered weights have their centroids' values, but will train freely.",
    "QuantizeWrapper": (
        "Quantization-aware weights are rounded once and will train freely. Activations are "
        "still rounded, to ranges that no longer adapt."
    ),
}


def _kind(entry: dict[str, Any]) -> str:
    name = str(entry["class_name"]).split(">")[-1].removesuffix("V2").removesuffix("RNN")
    return "QuantizeWrapper" if name == "QuantizeLayer" else name


def notes_on(config: Any) -> list[str]:
    """What changes for each kind of wrapper in `config`. Empty if it has none."""
    kinds = {_kind(entry) for entry in limits.objects_in(config)}
    return [note for kind, note in _WRAPPERS.items() if kind in kinds]


def unwrap(config: Any, rounding: dict[str, Any]) -> Any:
    """A copy with plain layers under the wrappers' names. `rounding` comes from the worker."""
    config = copy.deepcopy(config)
    for entry in limits.objects_in(config):
        while _kind(entry) in _WRAPPERS:
            outer = entry["config"]
            inner = outer.get("layer", {"class_name": "Identity", "config": {}})
            kept = {key: outer[key] for key in ("name", "batch_input_shape") if key in outer}
            kept["fake_quantization"] = rounding.get(outer["name"], {})
            entry.update(class_name=inner["class_name"], config={**inner["config"], **kept})
        if isinstance(entry.get("config"), dict) and "activation" in entry["config"]:
            entry["config"]["activation"] = _activation(entry["config"]["activation"])
    return config


def _activation(stored: Any) -> Any:
    if isinstance(stored, dict) and _kind(stored) == "QuantizeAwareActivation":
        return _activation(stored["config"]["activation"])
    return "linear" if isinstance(stored, dict) and _kind(stored) == "NoOpActivation" else stored
