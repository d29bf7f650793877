"""The estimate for a recipe's own layout, and the other layouts that fit in memory, as JSON data."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch

from ductile.errors import InputError
from ductile.estimates.choice import choose
from ductile.estimates.estimate import Estimate
from ductile.estimates.levels import all_levels
from ductile.estimates.room import CONTEXT_BYTES, Room
from ductile.estimates.search import best_of, best_of_each_layout, estimates_at, smallest_fitting
from ductile.estimates.sizes import Sizes
from ductile.estimates.speed import Rates
from ductile.layout.hosts import Hosts
from ductile.models.context.probe import objection_to_slicing, require_sliceable
from ductile.models.description import refusing
from ductile.parallel.buckets.keeping import rank_memory
from ductile.planning.recipe_sizes import sizes_of_recipe
from ductile.recipe.keys import Recipe
from ductile.recipe.ownership import grid_of
from ductile.recipe.replicas import with_replica_count
from ductile.redaction import redact
from ductile.training.fitting.settle import layouts_of
from ductile.training.inputs.revisions import pin_recipe
from ductile.transport.device import device_type, gpu_count

MAX_RANKS = 100_000
_SHOWN = 10
_GPU_BYTES, _HOST_BYTES = 80e9, 250e9  # assumed for each rank, as on a host with 8 H100s


def plan(
    recipe: Recipe,
    ranks: int,
    host_ranks: int | None,
    memory: float | None,
    host_memory: float | None = None,
    rates: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """Return the plan, with sizes in bytes. With `memory`, it also lists the layouts that fit in it.

    `host_memory` is a whole host's, and `rates` replace those of the `Rates` that are assumed.
    """
    if not 1 <= ranks <= MAX_RANKS or (host_ranks is not None and host_ranks < 1):
        raise InputError(f"--ranks must be from 1 to {MAX_RANKS:,}, and --host-ranks 1 or more")
    recipe, device = pin_recipe(recipe)[0], torch.device(device_type(recipe.device))
    grid, room = grid_of(recipe.layout, ranks), _room(device, min(ranks, host_ranks or 8), memory, host_memory)
    with refusing(f"the sizes of {recipe.model} cannot be estimated"):
        sizes, assumed = sizes_of_recipe(recipe, device)
        for model in sizes.models:
            model.units(1)
    for model in sizes.models if grid.context > 1 else ():
        if objection_to_slicing(model.shallow):  # Only the whole model can show that `train` would refuse it.
            require_sliceable(model.module, grid.context)
    hosts = Hosts(math.gcd(ranks, room.host_ranks), room.total)
    replicas = int(with_replica_count(recipe, sizes.module, ranks, hosts).layout.replicas)
    speeds = replace(Rates.assumed(sizes.on_cpu), **rates or {})
    own = choose(layouts_of(sizes, recipe, replicas, ranks, {}), room, speeds)

    result = {
        "parameters": sizes.parameters,
        "precision": sizes.recipe.precision,
        "device": device.type,
        "ranks": ranks,
        "host_ranks": room.host_ranks,
        "objective": recipe.objective.name,
        **_frozen(sizes),
        "max_length": sizes.length,
        "microbatch_tokens": sizes.sequences * sizes.length,
        **({"assumed": assumed} if assumed else {}),
        "microbatches": -(-recipe.batch.step_rows // recipe.batch.micro_rows),
        "capacity": round(room.total),
        "usable": round(own.usable),
        "host_capacity": round(room.host_total * room.host_ranks),
        "rates": asdict(speeds),
        "layout": _row(own),
        "auto": _row(best_of(estimates_at(own.rank, all_levels(sizes.on_cpu), room, speeds))),
    }
    return result if memory is None else result | _search(sizes, ranks, room, speeds)


def _search(sizes: Sizes, ranks: int, room: Room, rates: Rates) -> dict[str, Any]:
    found = best_of_each_layout(sizes, ranks, room, rates)
    leanest = (each for best in found for each in estimates_at(best.rank, all_levels(sizes.on_cpu)[-1:], room, rates))
    result = {
        "fitting": [_row(each) for each in found[:_SHOWN] if each.fits],
        "smallest": _row(min(leanest, key=lambda each: each.memory.peak)),
    }
    if not found[0].fits and (larger := smallest_fitting(sizes, ranks, room, rates)):
        result["fewest_ranks"] = {"ranks": larger.rank.grid.ranks, **_row(larger)}
    return result


def _room(device: torch.device, host_ranks: int, memory: float | None, host_memory: float | None) -> Room:
    """An empty host's. It is this one's, if no size is given and it has such a device."""
    share = host_memory and host_memory / host_ranks
    if device.type == "cpu":
        memory = min(filter(None, (memory, share)), default=rank_memory(device, host_ranks))
        return Room(host_ranks, memory, memory, memory, memory)
    if memory is None and gpu_count():
        memory, share = rank_memory(device, host_ranks), share or rank_memory(torch.device("cpu"), host_ranks)
    memory, share = memory or _GPU_BYTES, share or _HOST_BYTES
    return Room(host_ranks, memory, memory - CONTEXT_BYTES, share, share)


def _row(found: Estimate) -> dict[str, Any]:
    rank, memory, grid = found.rank, found.memory, found.rank.grid
    everything = rank.sizes.units(1).everything
    sizes = {
        "memory": memory.peak,
        **{part: vars(memory)[part] for part in ("state", "buffers", "activations", "process", "offloaded", "staging")},
        **asdict(found.traffic),
        "checkpoint": everything.saved,
        "pending": rank.wide * everything.sums * grid.replicas,
    }
    return {
        **{key: vars(grid)[key] for key in ("replicas", "tensor", "context")},
        "expert": rank.ownership.degree,
        **asdict(found.levels),
        **({"keep_gathered": False} if found.declines_keeping else {}),
        "fits": found.fits,
        **{key: round(size) for key, size in sizes.items()},
        "seconds": found.seconds,
    }


def _frozen(sizes: Sizes) -> dict[str, Any]:
    """Describe the objective's frozen model, if it has one. The base of adapters adds no parameters and no bytes."""
    keys, second = sizes.recipe.objective, sizes.second
    if not (second or sizes.base_pass):
        return {}
    return {
        "frozen": {
            "model": redact(keys.teacher or keys.reference or sizes.recipe.model),
            "parameters": second.parameters if second else 0,
            "bytes": round(second.units(1).everything.held) if second else 0,
        }
    }
