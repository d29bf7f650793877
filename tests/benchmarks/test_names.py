"""The quick tests run little of `benchmarks/`, so these check that the names in it survive a move or a rename."""

import ast
import importlib
import re
from importlib.util import find_spec

import pytest

from benchmarks.gpu import checks
from tests.support.paths import ROOT

TREES = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in (ROOT / "benchmarks").rglob("*.py")}
OURS = "benchmarks", "ductile", "tests"


def resolve(dotted):
    """Import or look up each part of a dotted name in turn."""
    first, *others = dotted.split(".")
    found = importlib.import_module(first)
    for name in others:
        found = getattr(found, name) if hasattr(found, name) else importlib.import_module(f"{found.__name__}.{name}")
    return found


def used_names(tree):
    """Return the full names of what a module imports from this project, and of their attributes that it uses."""
    imported = {"ductile": "ductile"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(OURS):
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            imported |= {alias.name: alias.name for alias in node.names if alias.name.startswith(OURS)}
    parameters = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    pairs = ((ast.unparse(node.value), node.attr) for node in attributes)
    return {
        *imported.values(),
        *(f"{imported[name]}.{key}" for name, key in pairs if name in imported.keys() - parameters),
    }


def test_every_name_of_this_project_that_the_benchmarks_use_exists():
    missing = []
    for path, tree in TREES.items():
        for name in sorted(used_names(tree)):
            try:
                resolve(name)
            except (ImportError, AttributeError):
                missing.append(f"{path}: {name}")
    assert missing == []


def test_every_module_that_they_start_by_name_exists():
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    modules = {name for text in texts for name in re.findall(r"\bbenchmarks(?:\.\w+)+", text)}
    sides = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "Side"]
    modules |= {f"benchmarks.peers.{side.args[3].value}" for side in sides if len(side.args) > 3}
    assert {"benchmarks.gpu.children.host", "benchmarks.peers.zero3"} <= modules
    assert [name for name in modules if not find_spec(name)] == []


@pytest.mark.parametrize("selector", [checks._TRIALS, *checks._TRIED_WITH_NCCL, *checks._NOT_FOR_A_GPU])
def test_the_tests_that_make_gpu_names_exist(selector):
    path, _, test = selector.partition("::")
    assert f"def {test.partition('[')[0]}" in (ROOT / path).read_text()
