"""The process groups that a rank belongs to: which ranks talk to each other."""

from ductile.layout.grid import Grid
from ductile.layout.owners import Ownership
from ductile.transport.group import Group


class RankGroups:
    """This rank's groups. Making them is collective.

    A replica is owners x data ranks for its experts, and shard ranks x tensor ranks for everything else.
    """

    def __init__(self, group: Group, grid: Grid, ownership: Ownership) -> None:
        size, self._ownership = grid.replica_ranks, ownership
        self.all, self.grid = group, grid
        self.replica = group.split(grid.runs(size))
        self.tensor = group.split(grid.runs(grid.tensor))
        self.lane = group.split(grid.strides(grid.tensor, size))  # the replica's ranks with this tensor rank
        self._alone = group.split(grid.runs(1))
        self._data_ranks = group.split(grid.runs(size // ownership.degree))

    def data_ranks(self, layer: int | None) -> Group:
        """The ranks that this rank's part of that layer's experts is sharded over; with None, any other parameter."""
        return self.replica if self._ownership.boundaries(layer) is None else self._data_ranks

    def peers(self, layer: int) -> Group:
        """The ranks between which that layer's tokens travel."""
        return self.replica if self.runs_by_expert(layer) else self._alone

    def runs_by_expert(self, layer: int | None) -> bool:
        """Whether each expert of that layer runs on one rank only. If not, every rank gathers them all."""
        owned = self._ownership.degree > 1 and self._ownership.boundaries(layer) is not None
        return owned or (layer is not None and self.replica.world == 1)
