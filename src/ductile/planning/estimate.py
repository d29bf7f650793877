"""The memory and communication of one layout's busiest rank, assuming that routers spread tokens evenly."""

import functools
import itertools
import math
from dataclasses import dataclass

from ductile.layout.grid import Grid
from ductile.layout.owners import Boundaries, Ownership
from ductile.layout.piece import Piece
from ductile.layout.work import shared_part, work_shape
from ductile.parallel.buckets.keeping import worth_keeping
from ductile.planning.sizes import Bytes, Sizes, UnitSizes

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
    recipe, size, tensor = sizes.recipe, grid.replica_ranks, grid.tensor
    tokens = min(recipe.batch.micro_rows, recipe.batch.step_rows) * int(recipe.data.max_length)
    microbatches = -(-recipe.batch.step_rows // recipe.batch.micro_rows)
    rounds, passes = -(-microbatches // grid.data_ranks), 3 if recompute else 2
    fixed = recipe.sums == "fixed" or (
        recipe.sums == "auto" and (grid.replicas > 1 or recipe.layout.replicas == "auto")
    )
    wide = 2 if fixed else 1  # the size of the sums, as a multiple of fp32's
    traffic = {True: 0.0, False: 0.0}  # keyed by whether the traffic stays within the host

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
    gathers = 1 if keep else 2 * rounds
    mine, everything, kept, borrowed = Bytes(), Bytes(), [], 0.0
    for unit in (sizes.root, *sizes.layers):
        experts, shares, sliced = unit.experts, shares_of(unit), unit.sliced * (1 / tensor)
        everything += unit.whole + unit.sliced + experts
        mine += (unit.whole + unit.sliced) * (1 / size) + experts * (shares.stored if shares else 1 / size)
        load = shares.run * size if shares else 1  # tokens that a rank's experts run, per token that it routes
        received = sizes.choices * sizes.width if shares and size > 1 and not cpu else 0  # dispatched tokens, saved
        kept.append(tokens * (unit.shared + (unit.divided + (unit.routed + received) * load) / tensor))

        times = min(gathers, rounds) if unit is sizes.root else gathers
        receive(((unit.whole + sliced).gathered * times + sliced.gradients * rounds) / size, size)
        receive(unit.whole.gradients * rounds / size, grid.shard_ranks, tensor)
        receive(2 * (unit.whole + unit.sliced).muon / size**2, size)
        receive(rounds * passes * unit.all_reduces * 2 * tokens * sizes.width / tensor, tensor)
        rows = 0 if unit.layer is None else tokens * sizes.choices * sizes.width / tensor
        receive(rounds * (passes - 1) * rows, tensor)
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
    buffers += sum(unit.gathered for unit in layers) if keep else 0
    activations = sizes.head + (max(kept) + tokens * sizes.residual * len(layers) if recompute else sum(kept))
    update = (mine.sums if grid.replicas > 1 and not fixed else 0) + min(_MUON_BUFFERS, 3 * mine.muon)
    buffers = max(buffers, update - activations)
    state = mine.held + wide * mine.sums
    process = _PROCESS_BYTES + (_HEAP_FACTOR - 1) * (state + buffers + activations) if cpu else 0
    return Estimate(
        state,
        buffers,
        activations,
        process,
        traffic[True],
        traffic[False],
        everything.saved,
        wide * everything.sums * grid.replicas,
    )
