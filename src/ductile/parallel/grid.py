"""Where a module's experts are, and which ranks talk to each other."""

from collections.abc import Sequence

from torch import nn

from ductile.errors import InputError
from ductile.layout.grid import Grid
from ductile.layout.owners import Ownership
from ductile.nn.experts import Routing, routing_of
from ductile.transport.group import Group


def find_experts(members: Sequence[nn.Module]) -> dict[int, Routing]:
    """By layer number, from the root and then its units."""
    root, *units = members
    found = {}
    for layer, unit in enumerate(units):
        routings = [routing for module in unit.modules() if (routing := routing_of(module))]
        if len(routings) > 1:
            raise InputError(
                f"layer {layer} has {len(routings)} modules of experts. Make each part of a unit of its own"
            )
        if routings:
            found[layer] = routings[0]
    for name, module in root.named_modules():
        if (routing := routing_of(module)) and routing not in found.values():
            raise InputError(f"the experts {name or 'at the root'} must be inside one of the units")
    return found


def count_experts(routing: Routing) -> int:
    counts = {name: p.shape[0] if p.ndim else 0 for name, p in routing.module.named_parameters()}
    if len(set(counts.values())) != 1:
        raise InputError(f"the first dim of every parameter of experts must count them, and they have {counts}")
    return next(iter(counts.values()))


class Groups:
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
