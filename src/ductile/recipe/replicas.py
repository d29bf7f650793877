"""Settling a recipe's `sums` and `layout.replicas`, either of which may be `auto`."""

import math
from typing import Literal

from torch import nn

from ductile.layout.hosts import Hosts
from ductile.recipe.keys import Recipe

_QUANTISED_BYTES = 0.6  # for each weight, with its scales


def sums_at_first_start(recipe: Recipe) -> Literal["float", "fixed"]:
    if recipe.sums != "auto":
        return recipe.sums
    return "float" if recipe.layout.replicas == 1 else "fixed"


def with_replica_count(recipe: Recipe, module: nn.Module, ranks: int, hosts: Hosts | None) -> Recipe:
    """Resolve `layout.replicas: auto` for a module in its compute dtype. With no `hosts`, the ranks share one."""
    if (layout := recipe.layout).replicas != "auto":
        return recipe
    multiple = layout.tensor * math.lcm(layout.context, 1 if layout.expert == "all" else layout.expert)
    replicas = hosts.replicas(ranks, _state_bytes(recipe, module), multiple) if hosts else 1
    return recipe.model_copy(update={"layout": layout.model_copy(update={"replicas": replicas})})


def describe_replicas(asked: Recipe, settled: Recipe, ranks: int) -> list[str]:
    """Return notices about what `layout.replicas: auto` has come to."""
    if asked.layout.replicas != "auto":
        return []
    replicas = int(settled.layout.replicas)
    size = ranks // replicas
    notices = [f"These hosts make {replicas} replica{'s' * (replicas > 1)} of {size} rank{'s' * (size > 1)}."]
    if settled.sums == "float":
        notices.append("With float sums, the bits depend on the replica count. To end that, set sums=fixed.")
    return notices


def _state_bytes(recipe: Recipe, module: nn.Module) -> float:
    """About the size of one copy of the weights, optimizer state and gradient sums. Adapters are left out."""
    settings, total = recipe.optimizer, 0.0
    copies, sums = 3 + settings.amsgrad, 8 if sums_at_first_start(recipe) == "fixed" else 4
    for parameter in module.parameters():
        if parameter.requires_grad and not recipe.lora:
            total += parameter.numel() * (copies * (4 if settings.masters else parameter.itemsize) + sums)
        else:
            quantised = recipe.quantize == "nf4" and parameter.ndim > 1
            total += parameter.numel() * min(parameter.itemsize, _QUANTISED_BYTES if quantised else 8)
    return total
