"""Replacing `auto` in a recipe's `recompute` and `offload`. It is done again at every start."""

from collections.abc import Mapping, Sequence

from ductile.estimates import choice
from ductile.estimates.levels import Levels, allowed_levels
from ductile.estimates.rank import Rank
from ductile.estimates.room import Room
from ductile.estimates.sizes import Sizes
from ductile.estimates.speed import Rates
from ductile.recipe.keys import Recipe
from ductile.recipe.ownership import grid_of, resolve_owners
from ductile.training.fitting.demand import Demand
from ductile.training.job import Request

_SMALL_SHARE = 0.5  # of a rank's usable memory, for the upper bound of a job that needs no estimate


def settle_levels(
    recipe: Recipe, request: Request, demand: Demand, ranks: int, room: Room, loads: Mapping[int, Sequence[int]]
) -> tuple[Recipe, list[str]]:
    """Return the recipe with settled levels, and the line that names them. A job that cannot fit is refused.

    Every rank is given the same `room`, so all come to the same answer.
    """
    on_cpu, too_large = demand.on_cpu, [Levels(*pair) for pair in request.too_large]
    allowed = allowed_levels(recipe, on_cpu)
    first = choice.untried(allowed, too_large)[0]
    if len(allowed) == 1:
        return _with_levels(recipe, first), []
    if not too_large and demand.upper_bound <= _SMALL_SHARE * room.usable(on_cpu, ranks):
        return _with_levels(recipe, first), [f"Memory: {first} is the fastest setting, and fits easily."]
    try:
        layouts = layouts_of(demand.measure(), request.recipe, int(recipe.layout.replicas), ranks, loads)
    except Exception as error:  # An odd model may train well. Any real mistake in the job is found without an estimate.
        reason = f"this model's needs cannot be estimated ({type(error).__name__}: {error})"
        return _with_levels(recipe, first), [f"Memory: {first} is tried first, since {reason}."]

    rates = Rates.assumed(on_cpu)
    chosen = choice.choose(layouts, room, rates, too_large)
    if not chosen.fits and demand.sure_length:
        chosen = choice.last_resort(chosen, rates, demand.sure_length, too_large)
    recipe = _with_replicas(_with_levels(recipe, chosen.levels), chosen.rank.grid.replicas)
    if chosen.declines_keeping:
        recipe = recipe.model_copy(update={"keep_gathered": False})
    return recipe, [choice.describe(chosen)]


def with_open_levels(settled: Recipe, asked: Recipe) -> Recipe:
    """The recipe without what `settle_levels` chose for these ranks, so that another job can choose for its own."""
    return settled.model_copy(update={key: getattr(asked, key) for key in ("recompute", "offload", "keep_gathered")})


def layouts_of(sizes: Sizes, asked: Recipe, count: int, ranks: int, loads: Mapping[int, Sequence[int]]) -> list[Rank]:
    """The layout with `count` replicas, and then those with fewer, to which `layout.replicas: auto` may fall back.

    Keeps the bits: only fixed sums are the same on any replica count.
    """
    recipe = sizes.recipe
    free = asked.layout.replicas == "auto" and recipe.sums != "float" and recipe.layout.owners in (None, "balanced")
    layouts = [_with_replicas(recipe, n).layout for n in range(count, 0 if free else count - 1, -1) if count % n == 0]
    return [Rank.of(sizes, grid_of(each, ranks), resolve_owners(each, ranks, sizes.experts, loads)) for each in layouts]


def _with_levels(recipe: Recipe, levels: Levels) -> Recipe:
    return recipe.model_copy(update={"recompute": levels.recompute, "offload": levels.offload})


def _with_replicas(recipe: Recipe, replicas: int) -> Recipe:
    return recipe.model_copy(update={"layout": recipe.layout.model_copy(update={"replicas": replicas})})
