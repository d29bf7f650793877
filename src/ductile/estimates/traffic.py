"""The bytes that a layout's busiest rank receives in one step."""

import math
from dataclasses import dataclass, field

from ductile.estimates.levels import Levels
from ductile.estimates.rank import Rank, RankUnit


@dataclass
class Links:
    """Bytes, or bytes a second, for each way in which they can reach a rank."""

    within_hosts: float = 0.0
    between_hosts: float = 0.0
    copies: float = 0.0  # between the host and the device, in the busier direction


@dataclass
class Traffic:
    ranks: int
    host_ranks: int
    overlapped: Links = field(default_factory=Links)  # while the rank computes
    blocking: Links = field(default_factory=Links)  # while it waits

    def receive(self, each: float, members: int, stride: int = 1, *, blocking: bool = False) -> None:
        """Count `each` bytes from every other member of a process group whose ranks are `stride` apart."""
        # Groups that do not fit hosts evenly straddle them, and the worst placed rank sets the pace.
        near = max(1, math.gcd(members * stride, self.host_ranks) // stride)
        near = members if self.ranks <= self.host_ranks else near
        links = self.blocking if blocking else self.overlapped
        links.within_hosts += each * (near - 1)
        links.between_hosts += each * (members - near)

    def total(self) -> Links:
        return Links(
            *(a + b for a, b in zip(vars(self.overlapped).values(), vars(self.blocking).values(), strict=True))
        )


def add_traffic(traffic: Traffic, rank: Rank, levels: Levels, keep: bool) -> None:
    """Add one model's traffic. `keep` says whether it keeps its gathered weights for the whole window."""
    sizes, grid, rounds = rank.sizes, rank.grid, rank.rounds
    gathers = 1 if keep else (1 + sizes.base_pass + sizes.trained) * rounds
    for unit in rank.units:
        times = min(gathers, (1 + sizes.base_pass) * rounds) if unit is rank.root else gathers
        _add_state(traffic, rank, unit, times)
        _add_activations(traffic, rank, unit, levels)
        if not sizes.on_cpu and levels.offload == "all":
            traffic.overlapped.copies += unit.count * unit.pieces.gathered * times
    pieces, wide = rank.pieces, rank.wide
    # The totals come back in fp32.
    traffic.receive((wide + 1) * pieces.sums / grid.replicas, grid.replicas, grid.replica_ranks, blocking=True)
    if not sizes.on_cpu and levels.offload != "none":  # Each round adds to the sums, and the update reads everything.
        traffic.overlapped.copies += wide * pieces.sums * rounds
        traffic.blocking.copies += pieces.held - pieces.frozen + 2 * pieces.sums
    if not sizes.on_cpu and levels.recompute == "offload":
        traffic.overlapped.copies += rounds * (rank.depth - 1) * rank.residual


def _add_state(traffic: Traffic, rank: Rank, unit: RankUnit, gathers: int) -> None:
    """Weights, gradients and Muon's matrices."""
    grid, rounds, size = rank.grid, rank.rounds, rank.grid.replica_ranks
    whole, sliced, experts = (part * unit.count for part in (unit.sizes.whole, unit.sizes.sliced, unit.sizes.experts))
    traffic.receive(
        (whole.gathered * gathers + (sliced.gathered * gathers + sliced.gradients * rounds) / grid.tensor) / size, size
    )
    traffic.receive(whole.gradients * rounds / size, grid.shard_ranks, grid.tensor)
    traffic.receive(2 * (whole.muon + sliced.muon) / size**2, size, blocking=True)
    if (shares := unit.shares) is None:
        traffic.receive((experts.gathered * gathers + experts.gradients * rounds) / size, size)
    elif shares.fetched:
        holders, sums = size // rank.ownership.degree, rank.wide * experts.sums * (shares.fetched + shares.lent)
        traffic.receive(experts.gathered * shares.fetched * gathers / (holders - 1), holders)
        traffic.receive(sums * rounds / (holders - 1), holders, blocking=True)


def _add_activations(traffic: Traffic, rank: Rank, unit: RankUnit, levels: Levels) -> None:
    sizes, grid, times = rank.sizes, rank.grid, rank.rounds * unit.count
    forwards = 1 + bool(levels.recompute) + sizes.base_pass
    passes, tensor, context = forwards + sizes.trained, grid.tensor, grid.context
    # The root's are those of the embedding in forward, and of the head in backward.
    all_reduces = (1 + sizes.base_pass + sizes.trained) * rank.head.sliced if unit is rank.root else 0
    all_reduces += passes * unit.sizes.all_reduces
    traffic.receive(times * all_reduces * 2 * rank.tokens * sizes.width / tensor, tensor, blocking=True)
    traffic.receive(times * forwards * unit.rows, tensor, blocking=True)
    heads = rank.tokens * unit.sizes.activations.heads / tensor
    traffic.receive(times * passes * heads / context, context, tensor, blocking=True)
    if unit.shares:  # The dispatch and combine all-to-alls, which selective recompute does not repeat.
        size, visits = grid.replica_ranks, passes - (levels.recompute == "selective")
        traffic.receive(times * visits * unit.rows * (unit.load + 1) / size, size, blocking=True)
