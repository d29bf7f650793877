"""One layout's memory and traffic. It is arithmetic on sizes, for the busiest rank, with routers taken to be even."""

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

# Python with its libraries, and what glibc's heap loses to holes, as the benchmarks show them. A GPU's figure is of
# allocated tensors, like `peak_memory_mb`, and has neither.
_PROCESS_BYTES, _HEAP_FACTOR = 360e6, 1.05
_MUON_BUFFERS = 3 << 25


@dataclass(frozen=True)
class Estimate:
    """In bytes. Traffic is what one rank receives in one step."""

    state: float
    buffers: float
    activations: float
    process: float
    within_hosts: float
    between_hosts: float
    checkpoint: float
    pending: float  # what a save inside a window adds

    @property
    def memory(self) -> float:
        return self.state + self.buffers + self.activations + self.process


@dataclass(frozen=True)
class _Shares:
    """Of a layer whose experts each run on one rank: the most that any rank has, as a share of all the experts."""

    stored: float
    run: float
    lacking: float  # what it runs and does not store
    lent: float  # what it stores and does not run


@functools.lru_cache(maxsize=64)  # layers are alike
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
    """`memory` is what a rank has, which settles `keep_gathered: auto`."""
    recipe, size, tensor = sizes.recipe, grid.replica_ranks, grid.tensor
    tokens = min(recipe.batch.micro_rows, recipe.batch.step_rows) * int(recipe.data.max_length)
    microbatches = -(-recipe.batch.step_rows // recipe.batch.micro_rows)
    rounds, passes = -(-microbatches // grid.data_ranks), 3 if recompute else 2
    traffic = {True: 0.0, False: 0.0}  # by whether it stays within the host

    def receive(each: float, members: int, stride: int = 1) -> None:
        """From each other member of a group whose ranks are `stride` apart."""
        # Groups that do not fit hosts evenly straddle them, and the worst placed rank sets the pace.
        near = members if grid.ranks <= host_ranks else max(1, math.gcd(members * stride, host_ranks) // stride)
        traffic[True] += each * (near - 1)
        traffic[False] += each * (members - near)

    holders = size // ownership.degree

    def shares_of(unit: UnitSizes) -> _Shares | None:
        """None if every rank gathers all of the unit's experts."""
        edges = ownership.boundaries(unit.layer)
        if unit.layer is not None and size == 1:
            return _Shares(1, 1, 0, 0)
        return _shares(edges, holders) if edges and ownership.degree > 1 else None

    def gathered_of(unit: UnitSizes) -> Bytes:
        held = unit.experts
        if shares := shares_of(unit):
            # Gradients go straight to the sums. Frozen experts are used where they lie, unless parts must be fetched.
            held = Bytes(gathered=held.gathered if shares.lacking else held.gradients) * shares.run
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
        load = shares.run * size if shares else 1  # the rows that a rank runs, for each that it routes
        received = sizes.choices * sizes.width if shares and size > 1 and not cpu else 0  # rows that an owner keeps
        kept.append(tokens * (unit.shared + (unit.divided + (unit.routed + received) * load) / tensor))

        times = min(gathers, rounds) if unit is sizes.root else gathers
        receive(((unit.whole + sliced).gathered * times + sliced.gradients * rounds) / size, size)
        receive(unit.whole.gradients * rounds / size, grid.shard_ranks, tensor)
        receive(2 * (unit.whole + unit.sliced).muon / size**2, size)
        receive(rounds * passes * unit.sums_between * 2 * tokens * sizes.width / tensor, tensor)
        rows = 0 if unit.layer is None else tokens * sizes.choices * sizes.width / tensor
        receive(rounds * (passes - 1) * rows, tensor)
        if shares is None:
            receive((experts.gathered * gathers + experts.gradients * rounds) / size, size)
            continue
        receive(rounds * passes * rows * (load + 1) / size, size)  # the others' rows, and the results of its own
        if shares.lacking:
            sums = experts.sums * (shares.lacking + shares.lent)
            receive((experts.gathered * shares.lacking * gathers + sums * rounds) / (holders - 1), holders)
            borrowed = max(borrowed, experts.sums * shares.run + sums)
    receive(2 * mine.sums / grid.replicas, grid.replicas, size)

    root, *layers = gathered
    largest = max(layers, key=lambda unit: unit.gathered, default=Bytes())
    # Weights are there as they arrive and in their order; gradients as computed, as sent and as received.
    buffers = root.gathered + 3 * root.gradients + 2 * largest.gathered + 3 * largest.gradients + borrowed
    buffers += sum(unit.gathered for unit in layers) if keep else 0
    activations = sizes.head + (max(kept) + tokens * sizes.residual * len(layers) if recompute else sum(kept))
    update = (mine.sums if grid.replicas > 1 else 0) + min(_MUON_BUFFERS, 3 * mine.muon)
    buffers = max(buffers, update - activations)
    state = mine.held + mine.sums
    process = _PROCESS_BYTES + (_HEAP_FACTOR - 1) * (state + buffers + activations) if cpu else 0
    return Estimate(
        state,
        buffers,
        activations,
        process,
        traffic[True],
        traffic[False],
        everything.saved,
        everything.sums * grid.replicas,
    )
