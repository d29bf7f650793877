"""One layout's memory and traffic. It is arithmetic on sizes, for the busiest rank, with routers taken to be even."""

import itertools
import math
from dataclasses import dataclass

from ductile.layout.grid import Grid
from ductile.layout.owners import Ownership
from ductile.parallel.keeping import worth_keeping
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


def estimate(
    sizes: Sizes, grid: Grid, ownership: Ownership, host_ranks: int, recompute: bool, cpu: bool, memory: float
) -> Estimate:
    """`memory` is what a rank has, which settles `keep_gathered: auto`."""
    recipe, size, tensor = sizes.recipe, grid.replica_ranks, grid.tensor
    tokens = min(recipe.batch.micro_rows, recipe.batch.step_rows) * recipe.data.max_length
    microbatches = -(-recipe.batch.step_rows // recipe.batch.micro_rows)
    rounds, passes = -(-microbatches // grid.data_ranks), 3 if recompute else 2
    traffic = {True: 0.0, False: 0.0}  # by whether it stays within the host

    def receive(each: float, members: int, stride: int = 1) -> None:
        """From each other member of a group whose ranks are `stride` apart."""
        # Groups that do not fit hosts evenly straddle them, and the worst placed rank sets the pace.
        near = members if grid.ranks <= host_ranks else max(1, math.gcd(members * stride, host_ranks) // stride)
        traffic[True] += each * (near - 1)
        traffic[False] += each * (members - near)

    def split_of(unit: UnitSizes) -> tuple[Bytes, int]:
        """The largest owner's experts, and the number of owners."""
        if (edges := ownership.boundaries(unit.layer)) is None:
            return unit.experts, 1
        return unit.experts * (max(b - a for a, b in itertools.pairwise(edges)) / edges[-1]), ownership.degree

    def gathered_of(unit: UnitSizes) -> Bytes:
        experts, owners = split_of(unit)
        # An owner of one rank adds straight to its sums, and uses frozen experts where they lie.
        held = experts if size > owners else Bytes(gathered=experts.gradients)
        return unit.whole + unit.sliced * (1 / tensor) + held

    gathered, keep = [gathered_of(unit) for unit in (sizes.root, *sizes.layers)], recipe.keep_gathered
    if keep == "auto":
        keep = worth_keeping(sum(unit.gathered for unit in gathered), memory)
    gathers = 1 if keep else 2 * rounds
    mine, everything, kept = Bytes(), Bytes(), []
    for unit in (sizes.root, *sizes.layers):
        experts, owners = split_of(unit)
        holders, sliced = size // owners, unit.sliced * (1 / tensor)
        everything += unit.whole + unit.sliced + unit.experts
        mine += (unit.whole + unit.sliced) * (1 / size) + experts * (1 / holders)
        kept.append(tokens * (unit.shared + (unit.divided + unit.routed) / tensor))

        times = min(gathers, rounds) if unit is sizes.root else gathers
        receive(((unit.whole + sliced).gathered * times + sliced.gradients * rounds) / size, size)
        receive(unit.whole.gradients * rounds / size, grid.shard_ranks, tensor)
        receive(
            (experts.gathered * gathers + experts.gradients * rounds * (owners if recipe.exact else 1)) / holders,
            holders,
        )
        receive(2 * (unit.whole + unit.sliced).muon / size**2, size)
        receive(rounds * passes * unit.sums_between * 2 * tokens * sizes.width / tensor, tensor)
        if unit.layer is not None:
            rows = tokens * sizes.choices * sizes.width / tensor
            receive(rounds * passes * 2 * rows / owners, owners, holders)
            receive(rounds * (passes - 1) * rows, tensor)
    receive(2 * mine.sums / grid.replicas, grid.replicas, size)

    root, *layers = gathered
    largest = max(layers, key=lambda unit: unit.gathered, default=Bytes())
    # Weights are there as they arrive and in their order; gradients as computed, as sent and as received.
    buffers = root.gathered + 3 * root.gradients + 2 * largest.gathered + 3 * largest.gradients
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
