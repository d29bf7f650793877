"""Recipes that are well formed and still cannot run."""

from ductile.errors import InputError
from ductile.training.recipe import Layout, Moe, Recipe


def check_layout(layout: Layout, ranks: int) -> None:
    cell = layout.tensor * layout.replicas
    if ranks % cell:
        raise InputError(f"layout.tensor x layout.replicas is {cell}, which does not divide {ranks} ranks")
    shard_ranks = ranks // cell
    if layout.expert != "all" and shard_ranks % layout.expert:
        divisors = ", ".join(str(n) for n in range(1, shard_ranks + 1) if shard_ranks % n == 0)
        raise InputError(f"layout.expert is {layout.expert}, and must divide the {shard_ranks} shard ranks: {divisors}")
    for key, value in layout:
        if value != getattr(Layout(), key):
            raise _unsupported(f"layout.{key}")


def check_supported(recipe: Recipe) -> None:
    asked = {
        "data.pack": recipe.data.pack,
        "moe": recipe.moe != Moe(),
        "lora": recipe.lora is not None,
        "quantize": recipe.quantize,
    }
    for key, value in asked.items():
        if value:
            raise _unsupported(key)


def _unsupported(key: str) -> InputError:
    return InputError(f"{key} is reserved: this release supports only its default")
