"""The replica count that suits the hosts of a job."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

_STATE_SHARE = 0.5  # of a rank's memory. The rest is for activations, all-gathered weights and buffers.


@dataclass(frozen=True)
class Hosts:
    ranks_each: int  # If the hosts differ in their rank counts, this is the greatest common divisor.
    rank_memory: float  # the bytes that the smallest rank has

    @staticmethod
    def of(names: Sequence[Hashable], memories: Sequence[float]) -> "Hosts":
        """From each rank's host and memory, in rank order."""
        return Hosts(math.gcd(*(len([*ranks]) for _, ranks in itertools.groupby(names))), min(memories))

    def replicas(self, ranks: int, state_bytes: float, multiple: int = 1) -> int:
        """The most replicas that use all ranks, are made of whole hosts, and each have room for the state.

        A replica's rank count must be a multiple of `multiple`. If no count has room, the answer is 1.
        """
        step = math.lcm(self.ranks_each, multiple)
        sizes = (size for size in range(step, ranks + 1, step) if ranks % size == 0)
        return next((ranks // size for size in sizes if state_bytes <= _STATE_SHARE * size * self.rank_memory), 1)
