"""The process groups that a rank belongs to."""

from ductile.layout.grid import Grid
from ductile.layout.owners import Ownership
from ductile.transport.group import Group


class RankGroups:
    """This rank's groups. Creating them is collective.

    For its experts, a replica is divided into owners. For all other parameters, it is shard ranks x tensor ranks.
    """

    def __init__(self, group: Group, grid: Grid, ownership: Ownership) -> None:
        self.all, self.grid, self._ownership = group, grid, ownership
        self.replica = group.split(grid.replica_groups())
        self.tensor = group.split(grid.tensor_groups())
        self.context = group.split(grid.context_groups())
        self.shard = group.split(grid.shard_groups())  # the replica's ranks that have this rank's tensor rank
        self._alone = group.split(grid.runs(1))
        self._owner = group.split(grid.owner_groups(ownership.degree))

    def sharded_over(self, layer: int | None) -> Group:
        """The ranks over which this rank's experts of that layer are sharded. None stands for any other parameter."""
        return self.replica if self._ownership.boundaries(layer) is None else self._owner

    def peers(self, layer: int) -> Group:
        """The ranks that exchange that layer's tokens."""
        return self.replica if self.runs_by_expert(layer) else self._alone

    def runs_by_expert(self, layer: int | None) -> bool:
        """Whether each expert of that layer runs on one rank only. If not, every rank all-gathers all of them."""
        owned = self._ownership.degree > 1 and self._ownership.boundaries(layer) is not None
        return owned or (layer is not None and self.replica.world == 1)
