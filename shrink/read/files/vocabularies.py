"""Puts the vocabularies in a Keras 2 archive back into their layers' configurations."""

from pathlib import Path
from typing import Any

from shrink.read.files import limits

LOOKUPS = ("IntegerLookup", "StringLookup", "TextVectorization")


def from_assets(model: dict[str, Any], folder: Path) -> None:
    """A .keras file has assets/layers/string_lookup_1/vocabulary.txt, and so on."""

    def place(path: Path) -> int:
        number = path.name.rpartition("_")[2]
        return int(number) if number.isdigit() else 0

    folders = sorted(folder.glob("*/*/"), key=place)
    for entry in model["config"].get("layers", ()):
        kind = entry["class_name"]
        lookups = (inner for inner in limits.objects_in(entry) if inner["class_name"] in LOOKUPS)
        if not any(lookup["config"].get("vocabulary") is None for lookup in lookups):
            continue
        for path in folders:
            if path.name.rstrip("0123456789").replace("_", "") == kind.lower():
                folders.remove(path)
                if kind in LOOKUPS:
                    words = (path / "vocabulary.txt").read_bytes().decode().split("\n")
                    is_numbers = kind == "IntegerLookup"
                    entry["config"]["vocabulary"] = list(map(int, words)) if is_numbers else words
                else:
                    from_assets(entry, path)
                break
