"""The memory and communication of one layout's busiest rank, assuming that routers spread tokens evenly."""

import functools
import itertools
import math
from dataclasses import dataclass

from ductile.layout.grid import Grid
from ductile.layout.owners import Boundaries, Ownership, choose_owners
from ductile.layout.piece import Piece
from ductile.layout.work import shared_part, work_shape
from ductile.parallel.buckets.keeping import worth_keeping
from ductile.planning.sizes import Bytes, Sizes, UnitSizes
from ductile.recipe.keys import Recipe

# The memory of Python with its libraries, and glibc's heap fragmentation, as measured by the benchmarks. Neither
# applies to a GPU, whose estimate counts allocated tensors, as `peak_memory_mb` does.
_PROCESS_BYTES, _HEAP_FACTOR = 360e6, 1.05
_MUON_BUFFERS = 3 << 25


@dataclass(frozen=True)
class Estimate:
    """Sizes in bytes. `within_hosts` and `between_hosts` are the traffic that one rank receives in one step."""

    state: float
    buffers: float
    activations: float
    process: float
    within_hosts: float
    between_hosts: float
    checkpoint: float
    pending: float  # the accumulated gradients that a save inside a window adds to the checkpoint

    @property
    def memory(self) -> float:
        return self.state + self.buffers + self.activations + self.process


@dataclass(frozen=True)
class _Shares:
    """Fractions of a layer's expert weights under expert parallelism. Each is the maximum over the ranks."""

    stored: float
    run: float
    fetched: float  # weights that a rank runs but does not store, and so must fetch
    lent: float  # weights that a rank stores but another rank runs


@dataclass(frozen=True)
class _Use:
    """The bytes that one model takes on a rank, and the traffic that it causes in one step."""

    mine: Bytes
    everything: Bytes  # on all the ranks of a replica
    kept: float  # weights that stay gathered between rounds
    buffers: float  # during its own passes
    activations: float
    traffic: dict[bool, float]  # keyed by whether it stays within the host


@functools.lru_cache(maxsize=64)  # Most layers have the same owners.
def _shares(edges: Boundaries, holders: int) -> _Shares:
    counts = []
    for experts, rank in itertools.product({b - a for a, b in itertools.pairwise(edges)}, range(holders)):
        piece = Piece((experts, holders), rank, holders)  # An expert of `holders` elements leaves no padding.
        own, _ = shared_part(piece, rank, rank)
        stored, run, both = piece.slots, math.prod(work_shape(piece)), own.stop - own.start
        counts.append((stored, run, run - both, stored - both))
    return _Shares(*(max(column) / (edges[-1] * holders) for column in zip(*counts, strict=True)))


def estimate(
    sizes: Sizes, grid: Grid, ownership: Ownership, host_ranks: int, recompute: bool, cpu: bool, memory: float
) -> Estimate:
    """Return the estimate for this layout. `memory` is a rank's capacity, which decides `keep_gathered: auto`."""
    first = _use(sizes, grid, ownership, host_ranks, recompute, cpu, memory)
    uses, buffers, activations = [first], first.buffers, first.activations + sizes.lent
    if second := sizes.second:
        if second.experts != sizes.experts:
            ownership = choose_owners(second.experts, grid.shard_ranks, ownership.degree if second.experts else 1)
        uses.append(frozen := _use(second, grid, ownership, host_ranks, False, cpu, memory))
        # The frozen model's pass ends before the trained one's begins, so only the larger of the two counts.
        buffers = max(buffers, frozen.buffers + frozen.activations + sizes.lent - activations)
    fixed = _has_fixed_sums(sizes.recipe, grid)
    wide = 2 if fixed else 1
    update = (first.mine.sums if grid.replicas > 1 and not fixed else 0) + min(_MUON_BUFFERS, 3 * first.mine.muon)
    buffers = max(buffers + sum(use.kept for use in uses), update - activations)
    state = sum(use.mine.held + wide * use.mine.sums for use in uses)
    process = _PROCESS_BYTES + (_HEAP_FACTOR - 1) * (state + buffers + activations) if cpu else 0
    within, between = (sum(use.traffic[near] for use in uses) for near in (True, False))
    saved, pending = first.everything.saved, wide * first.everything.sums * grid.replicas
    return Estimate(state, buffers, activations, process, within, between, saved, pending)


def _has_fixed_sums(recipe: Recipe, grid: Grid) -> bool:
    """Whether gradients are summed in fixed point, which takes twice the bytes of fp32."""
    return recipe.sums == "fixed" or (recipe.sums == "auto" and (grid.replicas > 1 or recipe.layout.replicas == "auto"))


def _use(
    sizes: Sizes, grid: Grid, ownership: Ownership, host_ranks: int, recompute: bool, cpu: bool, memory: float
) -> _Use:
    recipe, size, tensor, tokens = sizes.recipe, grid.replica_ranks, grid.tensor, sizes.tokens
    microbatches = -(-recipe.batch.step_rows // recipe.batch.micro_rows)
    rounds, forwards = -(-microbatches // grid.data_ranks), 1 + recompute + sizes.base_pass
    passes, traffic = forwards + sizes.trained, {True: 0.0, False: 0.0}
    wide = 2 if _has_fixed_sums(recipe, grid) else 1

    def receive(each: float, members: int, stride: int = 1) -> None:
        """Count `each` bytes from every other member of a process group whose ranks are `stride` apart."""
        # Groups that do not fit hosts evenly straddle them, and the worst placed rank sets the pace.
        near = members if grid.ranks <= host_ranks else max(1, math.gcd(members * stride, host_ranks) // stride)
        traffic[True] += each * (near - 1)
        traffic[False] += each * (members - near)

    holders = size // ownership.degree

    def shares_of(unit: UnitSizes) -> _Shares | None:
        """Return None if every rank all-gathers all of the unit's experts."""
        edges = ownership.boundaries(unit.layer)
        if unit.layer is not None and size == 1:
            return _Shares(1, 1, 0, 0)
        return _shares(edges, holders) if edges and ownership.degree > 1 else None

    def gathered_of(unit: UnitSizes) -> Bytes:
        held = unit.experts
        if shares := shares_of(unit):
            # Expert gradients accumulate in place. Frozen experts need no copy, unless parts of them must be fetched.
            held = Bytes(gathered=held.gathered if shares.fetched else held.gradients) * shares.run
        return unit.whole + unit.sliced * (1 / tensor) + held

    gathered, keep = [gathered_of(unit) for unit in (sizes.root, *sizes.layers)], recipe.keep_gathered
    if keep == "auto":
        keep = worth_keeping(sum(unit.gathered for unit in gathered), memory)
    gathers = 1 if keep else (1 + sizes.base_pass + sizes.trained) * rounds
    mine, everything, kept, borrowed = Bytes(), Bytes(), [], 0.0
    for unit in (sizes.root, *sizes.layers):
        experts, shares, sliced = unit.experts, shares_of(unit), unit.sliced * (1 / tensor)
        everything += unit.whole + unit.sliced + experts
        mine += (unit.whole + unit.sliced) * (1 / size) + experts * (shares.stored if shares else 1 / size)
        load = shares.run * size if shares else 1  # tokens that a rank's experts run, per token that it routes
        received = sizes.choices * sizes.width if shares and size > 1 and not cpu else 0  # dispatched tokens, saved
        kept.append(tokens * (unit.shared + (unit.divided + (unit.routed + received) * load) / tensor))

        times = min(gathers, (1 + sizes.base_pass) * rounds) if unit is sizes.root else gathers
        receive(((unit.whole + sliced).gathered * times + sliced.gradients * rounds) / size, size)
        receive(unit.whole.gradients * rounds / size, grid.shard_ranks, tensor)
        receive(2 * (unit.whole + unit.sliced).muon / size**2, size)
        receive(rounds * passes * unit.all_reduces * 2 * tokens * sizes.width / tensor, tensor)
        rows = 0 if unit.layer is None else tokens * sizes.choices * sizes.width / tensor
        receive(rounds * forwards * rows, tensor)
        if shares is None:
            receive((experts.gathered * gathers + experts.gradients * rounds) / size, size)
            continue
        receive(rounds * passes * rows * (load + 1) / size, size)  # the dispatch and combine all-to-alls
        if shares.fetched:
            sums = wide * experts.sums * (shares.fetched + shares.lent)
            receive((experts.gathered * shares.fetched * gathers + sums * rounds) / (holders - 1), holders)
            borrowed = max(borrowed, wide * experts.sums * shares.run + sums)
    receive((wide + 1) * mine.sums / grid.replicas, grid.replicas, size)  # The totals come back in fp32.

    root, *layers = gathered
    largest = max(layers, key=lambda unit: unit.gathered, default=Bytes())
    # Weights take two buffers (as all-gathered, and reordered), and gradients three (computed, sent and received).
    buffers = root.gathered + 3 * root.gradients + 2 * largest.gathered + 3 * largest.gradients + borrowed
    saved = max(kept)  # A pass without gradients holds one layer's activations at most.
    if sizes.trained:
        saved = saved + tokens * sizes.residual * len(layers) if recompute else sum(kept)
    staying = sum(unit.gathered for unit in layers) if keep else 0
    return _Use(mine, everything, staying, buffers, sizes.head + saved, traffic)
