"""Keeps decisions between runs, one small file each. It is never needed, so it never fails."""

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path

import platformdirs

from shrink.automatic.decision import Decision


def load(key: str) -> Decision | None:
    try:
        checksum, _, text = _path(key).read_text(encoding="utf-8").partition("\n")
    except (OSError, UnicodeError):
        return None
    return Decision.from_config(json.loads(text)) if checksum == _checksum(key, text) else None


def store(key: str, decision: Decision) -> None:
    path, text = _path(key), json.dumps(decision.to_config())
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(f"{_checksum(key, text)}\n{text}", encoding="utf-8")
            os.replace(draft, path)


def _path(key: str) -> Path:
    return platformdirs.user_cache_path("shrink") / f"{key}.plan"


def _checksum(key: str, text: str) -> str:
    return hashlib.sha256((key + text).encode()).hexdigest()
