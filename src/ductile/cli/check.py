"""The arguments of `ductile check`, in which the recipe is optional."""

import os
from collections.abc import Sequence
from pathlib import Path

from ductile.recipe.keys import Recipe
from ductile.recipe.parser import read_recipe


def read_arguments(arguments: Sequence[str]) -> tuple[Recipe | None, tuple[str, ...]]:
    """Return the recipe with its overrides applied or, if no recipe was given, None and the overrides."""
    if arguments and ("=" not in arguments[0] or os.path.isfile(arguments[0])):
        return read_recipe(Path(arguments[0]), arguments[1:]), ()
    return None, tuple(arguments)
