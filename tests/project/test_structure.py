"""The rules of the tree that import-linter does not hold."""

import ast
from collections import Counter

from tests.support.paths import ROOT

MOST_MODULES = 15


def modules(*folders):
    return [path for folder in folders for path in (ROOT / folder).rglob("*.py") if path.name != "__init__.py"]


def test_no_folder_is_a_long_list():
    counts = Counter(path.parent.relative_to(ROOT) for path in modules("src", "benchmarks", "tests"))
    assert {str(folder): count for folder, count in counts.items() if count > MOST_MODULES} == {}


def test_no_two_public_classes_share_a_name():
    bodies = (ast.parse(path.read_text()).body for path in modules("src"))
    counts = Counter(node.name for body in bodies for node in body if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1 and not name.startswith("_")] == []


def test_no_test_module_is_imported():
    found = [
        f"{path.relative_to(ROOT)}: {ast.unparse(node)}"
        for path in modules("tests", "benchmarks")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        and any(part.startswith("test_") for part in (*node.module.split("."), *(alias.name for alias in node.names)))
    ]
    assert found == []
