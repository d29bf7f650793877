"""The memory that a rank has, and how much of it a job may plan to use."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

CONTEXT_BYTES = 0.6e9
"""What CUDA's context takes of a GPU before it has any tensor."""

# These are allowances, and have not been measured on a GPU.
_WORKSPACE_BYTES = 0.5e9  # for cuBLAS, loaded kernels and the scratch memory of operators
_NCCL_BYTES = 1.5e9
_UNFRAGMENTED = 0.92  # the share of its memory that a caching allocator can be trusted to hand out
_HOST_SHARE = 0.95  # of the host's free memory, since its ranks do not all measure that at the same moment


@dataclass(frozen=True)
class Room:
    """One rank's bytes. A host's memory is shared equally among its ranks, and is also a CPU rank's device."""

    host_ranks: int
    total: float
    free: float  # for this job, so it includes what the rank holds already
    host_total: float  # with any swap space
    host_free: float

    @staticmethod
    def least(rooms: Sequence["Room"]) -> "Room":
        """What every one of these ranks has."""
        return Room(*map(min, zip(*map(astuple, rooms), strict=True)))

    def usable(self, on_cpu: bool, ranks: int) -> float:
        """The bytes that a job on that many ranks may plan to fill."""
        if on_cpu:
            return _HOST_SHARE * self.free
        return max(0.0, _UNFRAGMENTED * (self.free - _WORKSPACE_BYTES - _NCCL_BYTES * (ranks > 1)))

    @property
    def host_usable(self) -> float:
        return _HOST_SHARE * self.host_free
