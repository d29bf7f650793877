"""The arithmetic of ranks. They form a grid of replicas x shard ranks x tensor ranks, with tensor ranks adjacent."""

from dataclasses import dataclass

from ductile.errors import InputError


@dataclass(frozen=True)
class Grid:
    """A replica is a range of consecutive ranks that holds one copy of the state. Tensor ranks share a microbatch."""

    ranks: int
    replicas: int = 1
    tensor: int = 1
    context: int = 1

    def __post_init__(self) -> None:
        if not all(type(n) is int and n >= 1 for n in (self.replicas, self.tensor)):
            raise InputError(
                f"the tensor degree and the replica count must be positive, not {self.tensor} and {self.replicas}"
            )
        if self.ranks % (cell := self.tensor * self.replicas):
            raise InputError(f"layout.tensor x layout.replicas is {cell}, which does not divide {self.ranks} ranks")

    @property
    def replica_ranks(self) -> int:
        """The number of ranks in one replica."""
        return self.ranks // self.replicas

    @property
    def shard_ranks(self) -> int:
        """The number of tensor-parallel groups in one replica."""
        return self.replica_ranks // self.tensor

    @property
    def data_ranks(self) -> int:
        """The number of tensor-parallel groups in all, which is the most microbatches that a round can have."""
        return self.ranks // self.tensor

    def replica_of(self, rank: int) -> int:
        return rank // self.replica_ranks

    def rank_in_replica(self, rank: int) -> int:
        return rank % self.replica_ranks

    def ranks_of_replica(self, replica: int) -> range:
        return range(replica * self.replica_ranks, (replica + 1) * self.replica_ranks)

    def tensor_rank(self, rank: int) -> int:
        """The rank's position in its tensor-parallel group."""
        return rank % self.tensor

    def data_rank(self, rank: int) -> int:
        """The index of the rank's tensor-parallel group."""
        return rank // self.tensor

    def owner_ranks(self, rank: int, owners: int) -> range:
        """The ranks of this rank's owner, when each replica has that many owners."""
        size = self.replica_ranks // owners
        return range(rank - rank % size, rank - rank % size + size)

    def turn(self, rank: int, done: int = 0) -> int:
        """The index, in the next round, of the rank's microbatch, when the window already holds `done` microbatches.

        Keeps the bits: microbatch m goes to replica m mod `replicas`, whose ranks take their microbatches in order.
        """
        shard_rank = self.data_rank(self.rank_in_replica(rank))
        return shard_rank * self.replicas + (self.replica_of(rank) - done) % self.replicas

    def runs(self, size: int) -> list[range]:
        """Groups of `size` consecutive ranks."""
        return [range(first, first + size) for first in range(0, self.ranks, size)]

    def replica_groups(self) -> list[range]:
        return self.runs(self.replica_ranks)

    def tensor_groups(self) -> list[range]:
        return self.runs(self.tensor)

    def owner_groups(self, owners: int) -> list[range]:
        """The ranks of every owner, when each replica has that many owners."""
        return self.runs(self.replica_ranks // owners)

    def shard_groups(self) -> list[range]:
        """Groups of the ranks that have the same replica and the same tensor rank."""
        return [replica[first :: self.tensor] for replica in self.replica_groups() for first in range(self.tensor)]

    def cross_replica_groups(self) -> list[range]:
        """Groups of the ranks that hold the same pieces, with one rank from each replica."""
        return [range(first, self.ranks, self.replica_ranks) for first in range(self.replica_ranks)]
