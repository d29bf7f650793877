"""The estimate for one layout at one pair of levels."""

from dataclasses import dataclass

from ductile.estimates.levels import Levels
from ductile.estimates.memory.cpu import memory_on_cpu
from ductile.estimates.memory.gpu import memory_on_gpu
from ductile.estimates.memory.parts import MemoryUse
from ductile.estimates.rank import Rank
from ductile.estimates.room import Room
from ductile.estimates.speed import Rates, step_seconds
from ductile.estimates.traffic import Links, Traffic, add_traffic
from ductile.parallel.buckets.keeping import worth_keeping

_GPU_PROCESS_BYTES = 3e9  # an allowance for the host memory of a GPU rank's Python, CUDA and NCCL


@dataclass(frozen=True)
class Estimate:
    rank: Rank
    levels: Levels
    room: Room
    declines_keeping: bool  # `keep_gathered: auto` would be on, and is turned off to make room
    memory: MemoryUse
    traffic: Links  # that one rank receives in one step
    seconds: float  # of a step

    @property
    def usable(self) -> float:
        return self.room.usable(self.rank.sizes.on_cpu, self.rank.grid.ranks)

    @property
    def host(self) -> float:
        """The host memory that the rank takes beyond its process, and on a CPU beyond its peak."""
        return self.memory.offloaded + self.memory.staging

    @property
    def fits_host(self) -> bool:
        """Only offloading can be blamed for a host that is too small."""
        return not self.memory.offloaded or self.host + _GPU_PROCESS_BYTES <= self.room.host_usable

    @property
    def fits(self) -> bool:
        return self.fits_host and self.memory.peak + self.host * self.rank.sizes.on_cpu <= self.usable


def estimate(rank: Rank, levels: Levels, room: Room, rates: Rates, *, declines_keeping: bool = False) -> Estimate:
    models, memory_of = (rank, rank.second), memory_on_cpu if rank.sizes.on_cpu else memory_on_gpu
    first, second = (bool(model and not declines_keeping and _keeps(model, levels, room)) for model in models)
    traffic = Traffic(rank.grid.ranks, room.host_ranks)
    add_traffic(traffic, rank, levels, first)
    if rank.second:
        add_traffic(traffic, rank.second, Levels(False, levels.offload), second)
    memory, seconds = memory_of(rank, levels, (first, second)), step_seconds(rank, levels, traffic, rates)
    return Estimate(rank, levels, room, declines_keeping, memory, traffic.total(), seconds)


def may_decline_keeping(rank: Rank, levels: Levels, room: Room) -> bool:
    models = filter(None, (rank, rank.second))
    return rank.sizes.recipe.keep_gathered == "auto" and any(_keeps(model, levels, room) for model in models)


def _keeps(rank: Rank, levels: Levels, room: Room) -> bool:
    """As `shard` decides it."""
    if (keep := rank.sizes.recipe.keep_gathered) != "auto":
        return keep
    copied = sum(unit.copied * unit.count for unit in rank.units)
    return (rank.sizes.on_cpu or levels.offload == "none") and worth_keeping(copied, room.total)
