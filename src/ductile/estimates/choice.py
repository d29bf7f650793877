"""What `auto` chooses for `recompute` and `offload`, and what it says about that."""

from collections.abc import Collection, Sequence

from ductile.errors import InputError
from ductile.estimates.estimate import Estimate, estimate
from ductile.estimates.levels import Levels, allowed_levels
from ductile.estimates.rank import Rank
from ductile.estimates.room import Room
from ductile.estimates.search import best_of, estimates_at, overrides_of, smallest_fitting
from ductile.estimates.speed import Rates

_DOUBT = 1.15  # A job is refused only if its estimate exceeds the whole of a rank's memory by this factor.


def untried(levels: Sequence[Levels], too_large: Collection[Levels]) -> list[Levels]:
    """Those that are leaner in some way than each that has run out of memory. If there are none, refuse the job."""
    if left := [each for each in levels if all(map(each.is_leaner_in_any, too_large))]:
        return left
    raise _nothing_left(too_large)


def choose(layouts: Sequence[Rank], room: Room, rates: Rates, too_large: Collection[Levels] = ()) -> Estimate:
    """The fastest levels that fit, on the first of these layouts that has any. If none fit, those that come nearest."""
    sizes, nearest = layouts[0].sizes, []
    levels = untried(allowed := allowed_levels(sizes.recipe, sizes.on_cpu), too_large)
    if len(allowed) == 1:  # The recipe leaves nothing to choose.
        return estimate(layouts[0], levels[0], room, rates)
    tried = [each for each in too_large if each in allowed]  # What the recipe forbids sets no mark to beat.
    for rank in layouts:
        failed = min(map(_need, estimates_at(rank, tried, room, rates)), default=float("inf"))
        if left := [each for each in estimates_at(rank, levels, room, rates) if _need(each) < failed]:
            if (best := best_of(left)).fits:
                return best
            nearest.append(best)
    if not nearest:
        raise _nothing_left(too_large)
    return best_of(nearest)


def _need(found: Estimate) -> float:
    """Where the estimate has been wrong, so may its fullest moment be. So the levels are compared by all the parts."""
    return found.memory.state + found.memory.buffers + found.memory.activations


def _nothing_left(too_large: Collection[Levels]) -> InputError:
    return InputError(
        f"the job ran out of memory with {[*too_large][-1]}, and `auto` has no setting left that needs less. Use more "
        "ranks, layout.context or layout.tensor, or a lower batch.micro_rows or data.max_length"
    )


def last_resort(nearest: Estimate, rates: Rates, length: int, too_large: Collection[Levels] = ()) -> Estimate:
    """For a job of which nothing fits with room to spare: the nearest levels that may work all the same.

    If there are none even for rows of `length` tokens, which the job is sure to meet, refuse it.
    """
    rank, room, sizes = nearest.rank, nearest.room, nearest.rank.sizes
    levels = untried(allowed_levels(sizes.recipe, sizes.on_cpu), too_large)
    shorter = Rank.of(sizes.with_length(length), rank.grid, rank.ownership)
    possible = dict.fromkeys(each.levels for each in estimates_at(shorter, levels, room, rates) if _is_possible(each))
    if nearest.levels in possible:
        return nearest
    if possible:
        return best_of(estimates_at(rank, possible, room, rates))
    leanest = min(estimates_at(rank, levels, room, rates), key=lambda each: each.memory.peak)
    needs = "; and ".join(dict.fromkeys(f"with {each.levels} {_needs(each)}" for each in (nearest, leanest)))
    raise InputError(
        f"the job does not fit on {_ranks(rank.grid.ranks)}: {needs}. {_advice(nearest, rates)}. "
        f"That is an estimate: to start anyway, set {nearest.levels}"
    )


def describe(chosen: Estimate) -> str:
    """The line that names the choice."""
    settings = str(chosen.levels) + " keep_gathered=false" * chosen.declines_keeping
    if chosen.fits:
        return f"Memory: {settings} is the fastest setting that fits: {_needs(chosen)}."
    return f"Memory: no setting fits with room to spare, and {settings} comes nearest: {_needs(chosen)}."


def _is_possible(found: Estimate) -> bool:
    memory, room = found.memory, found.room
    capacity = room.host_total if found.rank.sizes.on_cpu else room.total
    return memory.peak <= _DOUBT * capacity and memory.offloaded <= room.host_total


def _needs(found: Estimate) -> str:
    if found.rank.sizes.on_cpu:
        return f"a rank needs about {_gb(found.memory.peak + found.host)} of its {_gb(found.usable)}"
    device = f"a rank needs about {_gb(found.memory.peak)} of its GPU's usable {_gb(found.usable)}"
    host = f", and {_gb(found.host)} of its {_gb(found.room.host_usable)} of host memory"
    return device + host * bool(found.memory.offloaded)


def _advice(nearest: Estimate, rates: Rates) -> str:
    found = smallest_fitting(nearest.rank.sizes, nearest.rank.grid.ranks, nearest.room, rates)
    if found is None:
        return "No layout of such ranks fits, so lower batch.micro_rows or data.max_length"
    return (
        f"The smallest layout that fits is {_ranks(found.rank.grid.ranks)}, each with as much memory, "
        f"and {overrides_of(found)}"
    )


def _ranks(count: int) -> str:
    return f"{count:,} rank{'s' * (count > 1)}"


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
