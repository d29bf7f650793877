"""The ranks as replicas x shard ranks x tensor ranks, with the tensor ranks next to each other."""

from dataclasses import dataclass

from ductile.errors import InputError


@dataclass(frozen=True)
class Grid:
    """A replica is consecutive ranks that hold one copy of the state. Tensor ranks share a microbatch."""

    ranks: int
    replicas: int = 1
    tensor: int = 1

    def __post_init__(self) -> None:
        if not all(type(n) is int and n >= 1 for n in (self.replicas, self.tensor)):
            raise InputError(
                f"the tensor degree and the replica count must be positive, not {self.tensor} and {self.replicas}"
            )
        if self.ranks % (cell := self.tensor * self.replicas):
            raise InputError(f"layout.tensor x layout.replicas is {cell}, which does not divide {self.ranks} ranks")

    @property
    def replica_ranks(self) -> int:
        return self.ranks // self.replicas

    @property
    def shard_ranks(self) -> int:
        return self.replica_ranks // self.tensor

    @property
    def data_ranks(self) -> int:
        """The most microbatches that a round can have."""
        return self.ranks // self.tensor

    def turn(self, rank: int, done: int = 0) -> int:
        """Which of a round's microbatches a rank runs, after `done` of its window's.

        Keeps the bits: microbatch m goes to replica m mod `replicas`, whose ranks take theirs in order.
        """
        replica, inside = divmod(rank, self.replica_ranks)
        return inside // self.tensor * self.replicas + (replica - done) % self.replicas

    def runs(self, size: int) -> list[range]:
        """Groups of that many consecutive ranks."""
        return [range(first, first + size) for first in range(0, self.ranks, size)]

    def strides(self, step: int, size: int) -> list[range]:
        """Within each `size` consecutive ranks, groups of every `step`-th."""
        return [run[first::step] for run in self.runs(size) for first in range(step)]
