"""Searching the levels of one layout, and the layouts of some ranks, for the fastest that fit."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ductile.errors import InputError
from ductile.estimates.estimate import Estimate, estimate, may_decline_keeping
from ductile.estimates.levels import Levels, all_levels
from ductile.estimates.rank import Rank
from ductile.estimates.room import Room
from ductile.estimates.sizes import Sizes
from ductile.estimates.speed import Rates
from ductile.layout.grid import Grid
from ductile.layout.owners import choose_owners
from ductile.models.configs import setting
from ductile.models.context.probe import objection_to_slicing

_MOST_RANKS = 4096  # that are suggested
_USUAL_HOST_RANKS = 8
_SHORTEST_SLICE = 1024  # tokens. With fewer, a GPU waits for kernel launches.


def estimates_at(rank: Rank, levels: Iterable[Levels], room: Room, rates: Rates) -> list[Estimate]:
    """Each pair of levels, and if `keep_gathered: auto` would be on, each again with that off."""
    return [
        estimate(rank, each, room, rates, declines_keeping=off)
        for each in levels
        for off in ((False, True) if may_decline_keeping(rank, each, room) else (False,))
    ]


def best_of(estimates: Sequence[Estimate]) -> Estimate:
    """The fastest that fits, the first of equals. If none does, the one that comes nearest."""
    if fitting := [each for each in estimates if each.fits]:
        return min(fitting, key=lambda each: each.seconds)
    return min(estimates, key=lambda each: (not each.fits_host, each.memory.peak, each.memory.activations))


def best_of_each_layout(sizes: Sizes, ranks: int, room: Room, rates: Rates) -> list[Estimate]:
    """Those that fit come first, and then the fastest."""
    levels = all_levels(sizes.on_cpu)
    found = [best_of(estimates_at(rank, levels, room, rates)) for rank in _layouts(sizes, ranks, room.host_ranks)]
    return sorted(found, key=lambda each: (not each.fits, each.seconds))


def smallest_fitting(sizes: Sizes, ranks: int, room: Room, rates: Rates) -> Estimate | None:
    """The fastest layout on the fewest ranks, from `ranks` up, if each further rank has as much room as these."""
    host = max(room.host_ranks, _USUAL_HOST_RANKS) if room.host_ranks == ranks else room.host_ranks

    def best_on(count: int) -> Estimate:
        return best_of_each_layout(sizes, count, replace(room, host_ranks=min(count, host)), rates)[0]

    hosts = (host * factor << shift for shift in itertools.count() for factor in (2, 3))
    counts = itertools.chain(range(1, host + 1), itertools.takewhile(lambda count: count <= _MOST_RANKS, hosts))
    found = map(best_on, [ranks, *(count for count in counts if count > ranks)])
    return next((each for each in found if each.fits), None)


def overrides_of(found: Estimate) -> str:
    """The estimate's settings, as `ductile train` takes them."""
    grid = found.rank.grid
    layout = {"replicas": grid.replicas, "tensor": grid.tensor, "context": grid.context}
    keys = [f"layout.{key}={value}" for key, value in (layout | {"expert": found.rank.ownership.degree}).items()]
    return " ".join([*keys, str(found.levels), *["keep_gathered=false"] * found.declines_keeping])


def _layouts(sizes: Sizes, ranks: int, host_ranks: int) -> Iterator[Rank]:
    """Yield the candidate layouts. A tensor-parallel group never spans hosts.

    All expert-parallel degrees above 1 divide the work in the same way, so only the largest is yielded, and only if
    every rank gets an expert to run.
    """
    for tensor in (degree for degree in _divisors(math.gcd(ranks, host_ranks)) if _suits_tensor(sizes, degree)):
        for context in (degree for degree in _divisors(ranks // tensor) if _suits_context(sizes, degree, tensor)):
            for replicas in _divisors(ranks // tensor // context):
                grid = Grid(ranks, replicas, tensor, context)
                enough = grid.replica_ranks <= max(sizes.experts.values(), default=0)
                for degree in sorted({1, grid.shard_ranks if enough else 1}):
                    yield Rank.of(sizes, grid, choose_owners(sizes.experts, grid.shard_ranks, degree))


def _suits_tensor(sizes: Sizes, degree: int) -> bool:
    try:
        return all(model.units(degree) for model in sizes.models)
    except InputError:
        return False


def _suits_context(sizes: Sizes, degree: int, tensor: int) -> bool:
    """Any degree works, but only one that divides the heads keeps its ranks equally busy."""
    heads = setting(sizes.module.config.get_text_config(), "num_attention_heads") or 1
    even = heads % (degree * tensor) == 0 and sizes.length >= degree * _SHORTEST_SLICE
    return degree == 1 or (even and not any(objection_to_slicing(model.shallow) for model in sizes.models))


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
