"""Checks before the first step for recipes that are valid but probably not what the user meant."""

from collections.abc import Iterator
from typing import Any

from ductile.data.microbatch import collate
from ductile.data.rows import Rows
from ductile.errors import InputError
from ductile.models.moe.routers import Routers
from ductile.models.tokens.tables import tables_of
from ductile.recipe.keys import Recipe

_BALANCE_KEYS = ("router_aux_loss_coef", "aux_loss_coef", "aux_loss_alpha")


def require_targets(train: Rows, recipe: Recipe) -> None:
    if not any(collate([row]).weight for row in train.rows):
        raise InputError(
            f"{recipe.data.name} has nothing to learn: in each of its {len(train.rows):,} rows, every label after the "
            "first token is -100 or has a weight of 0"
        )


def cautions(recipe: Recipe, steps: int, module: Any) -> Iterator[str]:
    """Yield a warning for each setting that will not have its expected effect."""
    settings, config = recipe.optimizer, module.config.get_text_config()
    if settings.warmup_steps > steps:
        yield (
            f"The warm-up of {settings.warmup_steps} steps is longer than the run's {steps}, so the learning rate "
            f"reaches only {settings.lr * steps / settings.warmup_steps:.2e} of {settings.lr:.2e}."
        )
    if not (settings.lr or settings.muon.lr):
        yield "optimizer.lr is 0, so the weights will not change."
    if (recipe.tokens.add or recipe.tokens.eos) and not recipe.lora:
        for table in (table for table in tables_of(module) if not (table.tied or table.module.weight.requires_grad)):
            yield f"`freeze` holds {table.name}, so the rows of the recipe's tokens will not be trained."
    if not Routers(module):
        return
    for key in () if recipe.moe.balance_loss else _BALANCE_KEYS:
        if strength := getattr(config, key, None):
            yield f"The config's {key} of {strength} is not applied. To balance the experts, set moe.balance_loss."
    if strength := getattr(config, "router_z_loss_coef", None):
        yield f"The config's router_z_loss_coef of {strength} is not applied."
