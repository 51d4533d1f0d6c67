"""What holds of presets without KerasHub. tests/hub has the rest."""

import sys

import pytest

import shrink
from shrink.task_spec import parse_task


def test_a_preset_says_when_keras_hub_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    for preset in (tmp_path, "hf://owner/name"):
        with pytest.raises(shrink.InputError, match=r"keras-hub, which is not installed.*\[hub\]"):
            shrink.load(preset, task="CausalLM")


def test_a_task_is_a_name_with_literal_keywords():
    assert parse_task("CausalLM") == ("CausalLM", {})
    assert parse_task("A(n=2, size=(3, 4))") == ("A", {"n": 2, "size": (3, 4)})
    for text in ("", "causal-lm", "A(2)", "A(n=len([]))", "A(**{})", "a.B", 3):
        with pytest.raises(shrink.InputError, match="task must be"):
            parse_task(text)
