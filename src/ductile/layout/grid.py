"""The arithmetic of ranks. They form a grid of replicas x microbatches x context ranks x tensor ranks, in that order.

Context ranks have different tokens, so they send gradients and serve experts as the ranks of different microbatches do.
The two middle axes together are therefore a replica's shard ranks.
"""

from dataclasses import dataclass

from ductile.errors import InputError


@dataclass(frozen=True)
class Grid:
    """A replica is a range of consecutive ranks that holds one copy of the state.

    `context` x `tensor` consecutive ranks share a microbatch. Context ranks split its tokens, tensor ranks its layers.
    """

    ranks: int
    replicas: int = 1
    tensor: int = 1
    context: int = 1

    def __post_init__(self) -> None:
        if not all(type(n) is int and n >= 1 for n in (self.replicas, self.tensor)):
            raise InputError(
                f"the tensor degree and the replica count must be positive, not {self.tensor} and {self.replicas}"
            )
        if type(self.context) is not int or self.context < 1:
            raise InputError(f"the context degree must be a positive integer, not {self.context!r}")
        if self.ranks % (cell := self.microbatch_ranks * self.replicas):
            keys = "layout.context x " * (self.context > 1) + "layout.tensor x layout.replicas"
            raise InputError(f"{keys} is {cell}, which does not divide {self.ranks} ranks")

    @property
    def microbatch_ranks(self) -> int:
        """The number of ranks that share a microbatch."""
        return self.context * self.tensor

    @property
    def replica_ranks(self) -> int:
        """The number of ranks in one replica."""
        return self.ranks // self.replicas

    @property
    def shard_ranks(self) -> int:
        """The number of tensor-parallel groups in one replica. Each context rank has its own."""
        return self.replica_ranks // self.tensor

    @property
    def data_ranks(self) -> int:
        """The most microbatches that a round can have."""
        return self.ranks // self.microbatch_ranks

    def replica_of(self, rank: int) -> int:
        return rank // self.replica_ranks

    def rank_in_replica(self, rank: int) -> int:
        return rank % self.replica_ranks

    def ranks_of_replica(self, replica: int) -> range:
        return range(replica * self.replica_ranks, (replica + 1) * self.replica_ranks)

    def tensor_rank(self, rank: int) -> int:
        """The rank's position in its tensor-parallel group."""
        return rank % self.tensor

    def context_rank(self, rank: int) -> int:
        """Which slice of its microbatch's tokens the rank has."""
        return rank // self.tensor % self.context

    def data_rank(self, rank: int) -> int:
        """The index of the group of ranks that share this rank's microbatch."""
        return rank // self.microbatch_ranks

    def owner_ranks(self, rank: int, owners: int) -> range:
        """The ranks of this rank's owner, when each replica has that many owners."""
        size = self.replica_ranks // owners
        return range(rank - rank % size, rank - rank % size + size)

    def turn(self, rank: int, done: int = 0) -> int:
        """The index, in the next round, of the rank's microbatch, when the window already holds `done` microbatches.

        Keeps the bits: microbatch m goes to replica m mod `replicas`, whose ranks take their microbatches in order.
        """
        in_replica = self.data_rank(self.rank_in_replica(rank))
        return in_replica * self.replicas + (self.replica_of(rank) - done) % self.replicas

    def runs(self, size: int) -> list[range]:
        """Groups of `size` consecutive ranks."""
        return [range(first, first + size) for first in range(0, self.ranks, size)]

    def replica_groups(self) -> list[range]:
        return self.runs(self.replica_ranks)

    def tensor_groups(self) -> list[range]:
        return self.runs(self.tensor)

    def microbatch_groups(self) -> list[range]:
        return self.runs(self.microbatch_ranks)

    def context_groups(self) -> list[range]:
        """Groups of the ranks that have the same microbatch and the same tensor rank."""
        return [ranks[first :: self.tensor] for ranks in self.microbatch_groups() for first in range(self.tensor)]

    def owner_groups(self, owners: int) -> list[range]:
        """The ranks of every owner, when each replica has that many owners."""
        return self.runs(self.replica_ranks // owners)

    def shard_groups(self) -> list[range]:
        """Groups of the ranks that have the same replica and the same tensor rank."""
        return [replica[first :: self.tensor] for replica in self.replica_groups() for first in range(self.tensor)]

    def cross_replica_groups(self) -> list[range]:
        """Groups of the ranks that hold the same pieces, with one rank from each replica."""
        return [range(first, self.ranks, self.replica_ranks) for first in range(self.replica_ranks)]
