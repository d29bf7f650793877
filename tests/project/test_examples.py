import re
import runpy

import ductile
from ductile.recipe.data_keys import sources_of
from ductile.recipe.parser import read_recipe
from tests.support.paths import ROOT


def own_loop(group, run, stop_at):
    runpy.run_path(ROOT / "examples/own_loop.py")["main"](run, stop_at)


def test_the_own_loop_example_learns_and_keeps_its_bits(ranks, alone, tmp_path, capsys):
    own_loop(alone, tmp_path / "unbroken", 100)
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 3
    ranks.run(2, own_loop, tmp_path / "moved", 23)
    ranks.run(3, own_loop, tmp_path / "moved", 100)
    assert ductile.diff(tmp_path / "moved", tmp_path / "unbroken") == []


def test_the_example_recipes_are_valid():
    recipes = [read_recipe(path) for path in (ROOT / "examples").glob("*.yaml")]
    assert recipes and all((ROOT / sources_of(recipe.data.train)[0].path).exists() for recipe in recipes)


def test_every_public_name_imports_and_is_in_the_manual():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert all(getattr(ductile, name) for name in ductile.__all__)
    assert [name for name in ductile.__all__ if not re.search(rf"`{name}\b", manual)] == []
