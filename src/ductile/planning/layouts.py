"""The estimate for a recipe's own layout, and a search for other layouts that fit in memory."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from ductile.data.source import LEAST_AUTO_LENGTH
from ductile.errors import InputError
from ductile.layout.grid import Grid
from ductile.layout.hosts import Hosts
from ductile.layout.owners import Ownership, choose_owners
from ductile.models.build import build_on_meta
from ductile.models.description import Description, find_model, refusing
from ductile.models.limits import context_length
from ductile.models.source.overrides import with_config
from ductile.parallel.buckets.keeping import rank_memory
from ductile.parallel.tensor.split import plan_split
from ductile.parallel.unit import default_units
from ductile.planning.estimate import estimate
from ductile.planning.sizes import Sizes, measure
from ductile.recipe.keys import Recipe
from ductile.recipe.ownership import grid_of, resolve_owners
from ductile.recipe.replicas import with_replica_count
from ductile.redaction import redact
from ductile.training.inputs.revisions import pin_recipe
from ductile.training.prepare import choose_objective, preview_data
from ductile.transport.device import device_type, gpu_count

MAX_RANKS = 100_000
_SHOWN = 10
_GPU_BYTES = 80e9  # assumed if this host has no GPU and --memory is not given


def plan(recipe: Recipe, ranks: int, host_ranks: int | None, memory: float | None) -> dict[str, Any]:
    """Return the plan as JSON data, with sizes in bytes. With `memory`, it also lists the layouts that fit in it."""
    if not 1 <= ranks <= MAX_RANKS or (host_ranks is not None and host_ranks < 1):
        raise InputError(f"--ranks must be from 1 to {MAX_RANKS:,}, and --host-ranks 1 or more")
    recipe = pin_recipe(recipe)[0]
    here = torch.device(device_type(recipe.device))
    cpu = here.type == "cpu"
    grid, host = grid_of(recipe.layout, ranks), min(ranks, host_ranks or 8)
    with refusing(f"the sizes of {recipe.model} cannot be estimated"):
        length, assumed = _row_length(recipe)
        sizes = measure(recipe.model_copy(update={"data": recipe.data.model_copy(update={"max_length": length})}), here)
    for one in filter(None, (sizes, sizes.second)):
        plan_split(one.module, default_units(one.module), grid.tensor)
    room = memory or (rank_memory(here, host) if cpu or gpu_count() else _GPU_BYTES)
    layout = with_replica_count(recipe, sizes.module, ranks, Hosts(math.gcd(ranks, host), room)).layout
    grid = grid_of(layout, ranks)

    def row(grid: Grid, ownership: Ownership, recompute: bool) -> dict[str, Any]:
        found = estimate(sizes, grid, ownership, host, recompute, cpu, room)
        layout = {"replicas": grid.replicas, "tensor": grid.tensor, "expert": ownership.degree, "recompute": recompute}
        return {**layout, **{key: round(value) for key, value in {"memory": found.memory, **asdict(found)}.items()}}

    result = {
        "parameters": sizes.parameters,
        "precision": sizes.recipe.precision,
        "device": here.type,
        "ranks": ranks,
        "host_ranks": host,
        "objective": recipe.objective.name,
        **_frozen(sizes),
        "max_length": length,
        "microbatch_tokens": sizes.tokens,
        **({"assumed": assumed} if assumed else {}),
        "microbatches": -(-recipe.batch.step_rows // recipe.batch.micro_rows),
        "layout": row(grid, resolve_owners(layout, ranks, sizes.experts, {}), recipe.recompute),
    }
    if memory is None:
        return result
    # A layout is listed with activation checkpointing only if it does not fit without.
    rows = []
    for grid, ownership in _layouts(sizes, ranks, host):
        plain = row(grid, ownership, False)
        rows.append(plain if plain["memory"] <= memory else row(grid, ownership, True))
    fitting = [row for row in rows if row["memory"] <= memory]
    fitting.sort(key=lambda row: (row["between_hosts"], row["recompute"], row["within_hosts"]))
    return {**result, "fitting": fitting[:_SHOWN], "smallest": min(rows, key=lambda row: row["memory"])}


def _frozen(sizes: Sizes) -> dict[str, Any]:
    """Describe the objective's frozen model, if it has one. The base of adapters adds no parameters and no bytes."""
    keys, second = sizes.recipe.objective, sizes.second
    if not (second or sizes.base_pass):
        return {}
    units = (second.root, *second.layers) if second else ()
    return {
        "frozen": {
            "model": redact(keys.teacher or keys.reference or sizes.recipe.model),
            "parameters": second.parameters if second else 0,
            "bytes": round(sum((unit.whole + unit.sliced + unit.experts).held for unit in units)),
        }
    }


def _row_length(recipe: Recipe) -> tuple[int, str]:
    """Return `data.max_length` and "". If it is `auto` and the data is unreadable, return its minimum and the error."""
    if recipe.data.max_length != "auto":
        return recipe.data.max_length, ""
    description = with_config(Description.read(recipe.model, find_model(recipe.model)), recipe.config)
    module = build_on_meta(description.config(), torch.float32)
    try:
        data = preview_data(recipe, choose_objective(recipe, None))[1]
    except InputError as error:
        return min(LEAST_AUTO_LENGTH, context_length(module) or LEAST_AUTO_LENGTH), str(error)
    return int(data.recipe.data.max_length), ""


def _layouts(sizes: Sizes, ranks: int, host_ranks: int) -> Iterator[tuple[Grid, Ownership]]:
    """Yield the candidate layouts. A tensor-parallel group never spans hosts.

    All expert-parallel degrees above 1 divide the work in the same way, so only the largest is yielded, and only if
    every rank gets an expert to run.
    """
    for tensor in (degree for degree in sizes.tensor_degrees if host_ranks % degree == 0 == ranks % degree):
        for replicas in _divisors(ranks // tensor):
            grid = Grid(ranks, replicas, tensor)
            enough = grid.replica_ranks <= max(sizes.experts.values(), default=0)
            for degree in sorted({1, grid.shard_ranks if enough else 1}):
                yield grid, choose_owners(sizes.experts, grid.shard_ranks, degree)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
