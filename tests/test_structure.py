"""Rules for the source as a whole. `make lint` holds the order of imports."""

import ast
import re
from collections import Counter
from pathlib import Path

from shrink.pass_api.registry import load_passes

ROOT = Path(__file__).parents[1]


def sources(*folders):
    found = {path: path.read_text() for name in folders for path in (ROOT / name).rglob("*.py")}
    assert found
    return found


def test_the_planner_and_the_pipeline_know_no_pass_by_name():
    names = re.compile("|".join(rf"\b{name.replace('-', '[-_]')}" for name in load_passes()), re.I)
    for path, text in sources("shrink/planner", "shrink/pipeline").items():
        assert not names.findall(text), path


def test_no_two_classes_share_a_name():
    trees = map(ast.parse, sources("shrink", "passes").values())
    names = Counter(n.name for tree in trees for n in ast.walk(tree) if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
