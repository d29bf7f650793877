"""What a layout's busiest rank holds of each unit, assuming that routers spread their tokens evenly."""

import functools
import itertools
import math
from collections import Counter
from dataclasses import dataclass

from ductile.estimates.activations import PerToken
from ductile.estimates.sizes import Bytes, HeadSizes, Sizes, UnitSizes
from ductile.layout.grid import Grid
from ductile.layout.owners import Boundaries, Ownership, choose_owners
from ductile.layout.piece import Piece
from ductile.layout.work import shared_part, work_shape


@dataclass(frozen=True)
class Shares:
    """Fractions of a layer's expert weights under expert parallelism. Each is the maximum over the ranks."""

    stored: float
    run: float
    fetched: float  # weights that a rank runs but does not store, and so must fetch
    lent: float  # weights that a rank stores but another rank runs


@dataclass(frozen=True)
class RankUnit:
    """The bytes of one kind of unit on a rank. The activations are those of a microbatch."""

    sizes: UnitSizes
    count: int  # how many units are of this kind
    shares: Shares | None  # None if every rank all-gathers all of its experts
    load: float  # the tokens that the rank's experts run, for each token that it routes
    pieces: Bytes
    dense: Bytes  # what it gathers, apart from the experts
    experts: Bytes  # what it gathers of those
    remote: Bytes  # of the weights that it runs, those that come through a collective
    local: Bytes  # and those that it holds whole
    saved: float
    selected: float
    gradients: float
    rows: float  # one hidden state for each of the rank's tokens' choices of an expert

    @property
    def gathered(self) -> Bytes:
        return self.dense + self.experts

    @property
    def copied(self) -> float:
        """What its gathered weights take besides the pieces. Frozen ones that the rank holds whole need no copy."""
        return self.remote.gathered + self.local.trained


@dataclass(frozen=True)
class Rank:
    """One model on the busiest rank of a layout."""

    sizes: Sizes
    grid: Grid
    ownership: Ownership
    root: RankUnit
    layers: tuple[RankUnit, ...]
    head: HeadSizes
    second: "Rank | None"

    @staticmethod
    def of(sizes: Sizes, grid: Grid, ownership: Ownership) -> "Rank":
        layers, units = [], sizes.units(grid.tensor)
        for unit, numbers in units.layers.items():
            kinds = Counter(_shares_of(number, sizes, grid, ownership) for number in numbers)
            layers += [_unit(sizes, grid, unit, count, shares) for shares, count in kinds.items()]
        second = None
        if frozen := sizes.second:
            theirs = ownership
            if frozen.experts != sizes.experts:
                theirs = choose_owners(frozen.experts, grid.shard_ranks, ownership.degree if frozen.experts else 1)
            second = Rank.of(frozen, grid, theirs)
        return Rank(sizes, grid, ownership, _unit(sizes, grid, units.root, 1, None), tuple(layers), units.head, second)

    @property
    def units(self) -> tuple[RankUnit, ...]:
        return self.root, *self.layers

    @property
    def largest(self) -> RankUnit:
        return max(self.layers, key=lambda unit: unit.remote.gathered + unit.local.gathered, default=self.root)

    @property
    def depth(self) -> int:
        return sum(unit.count for unit in self.layers)

    @functools.cached_property
    def pieces(self) -> Bytes:
        return sum((unit.pieces * unit.count for unit in self.units), Bytes())

    @property
    def tokens(self) -> int:
        return _tokens(self.sizes, self.grid)

    @property
    def residual(self) -> int:
        """The bytes of a layer's input."""
        return self.tokens * self.sizes.width * self.sizes.streams

    @property
    def rounds(self) -> int:
        batch = self.sizes.recipe.batch
        return math.ceil(math.ceil(batch.step_rows / batch.micro_rows) / self.grid.data_ranks)

    @property
    def wide(self) -> int:
        """2 if gradients are summed in fixed point, which takes twice the bytes of fp32, and otherwise 1."""
        sums, replicas = self.sizes.recipe.sums, self.sizes.recipe.layout.replicas
        return 2 if sums == "fixed" or (sums == "auto" and (self.grid.replicas > 1 or replicas == "auto")) else 1


def _tokens(sizes: Sizes, grid: Grid) -> int:
    return sizes.sequences * math.ceil(sizes.length / grid.context)


def _shares_of(layer: int, sizes: Sizes, grid: Grid, ownership: Ownership) -> Shares | None:
    if layer not in sizes.experts:
        return None
    if grid.replica_ranks == 1:
        return Shares(1, 1, 0, 0)
    edges = ownership.boundaries(layer)
    return _shares(edges, grid.replica_ranks // ownership.degree) if edges and ownership.degree > 1 else None


@functools.lru_cache(maxsize=64)  # Most layers have the same owners.
def _shares(edges: Boundaries, holders: int) -> Shares:
    counts = []
    for experts, rank in itertools.product({b - a for a, b in itertools.pairwise(edges)}, range(holders)):
        piece = Piece((experts, holders), rank, holders)  # An expert of `holders` elements leaves no padding.
        own, _ = shared_part(piece, rank, rank)
        stored, run, both = piece.slots, math.prod(work_shape(piece)), own.stop - own.start
        counts.append((stored, run, run - both, stored - both))
    return Shares(*(max(column) / (edges[-1] * holders) for column in zip(*counts, strict=True)))


def _unit(sizes: Sizes, grid: Grid, unit: UnitSizes, count: int, shares: Shares | None) -> RankUnit:
    size, tensor, tokens, layer = grid.replica_ranks, grid.tensor, _tokens(sizes, grid), unit.activations
    load, experts = shares.run * size if shares else 1, unit.experts
    dense, run = unit.whole + unit.sliced * (1 / tensor), experts * (shares.run if shares else 1)
    remote, local = (dense, run) if shares and not shares.fetched else (dense + run, Bytes())
    if size == 1:
        remote, local = Bytes(), dense + run
    if shares:  # Their gradients accumulate in place. Frozen experts need no copy, unless parts must be fetched.
        experts = Bytes(gathered=experts.gathered if shares.fetched else experts.trained) * shares.run

    def total(each: PerToken) -> float:
        return tokens * (each.shared + (each.divided + each.routed * sizes.choices * load) / tensor)

    routed = tokens * sizes.width / tensor if unit.experts.gathered else 0
    # A token goes once to each rank that has any of its experts, which saves it.
    received = routed * min(sizes.choices, size) * load if shares and not sizes.on_cpu else 0
    saved = total(layer.saved) + total(layer.scores) * sizes.length + total(layer.attended) * (grid.context > 1)
    saved += routed * sizes.choices * (tensor - 1)  # Each tensor rank gets the others' expert outputs too.
    return RankUnit(
        unit,
        count,
        shares,
        load,
        (unit.whole + unit.sliced) * (1 / size) + unit.experts * (shares.stored if shares else 1 / size),
        dense,
        experts,
        remote,
        local,
        saved + received,
        total(layer.selected) + received,
        total(layer.gradients),
        routed * sizes.choices,
    )
