"""The sharded model, the window, the optimizer and checkpoints use each other only through public names."""

import ast

import pytest

from tests.support.paths import ROOT

SOURCE = ROOT / "src" / "ductile"


def foreign_private_names(path):
    """The underscore attributes that a module reads from other objects, without defining them itself."""
    nodes = [*ast.walk(ast.parse(path.read_text()))]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used = set()
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__"):
            (own if ast.unparse(node.value) in ("self", "super()") else used).add(node.attr)
    return sorted(used - own)


@pytest.mark.parametrize("package", ["parallel", "transport", "layout", "optim", "checkpoint"])
def test_no_module_uses_the_private_names_of_another(package):
    found = {path.name: foreign_private_names(path) for path in (SOURCE / package).rglob("*.py")}
    assert found and {name: names for name, names in found.items() if names} == {}
