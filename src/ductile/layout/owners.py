"""Which ranks own which experts.

With P owners on W ranks, owner o is ranks [oD, (o + 1)D), where D = W / P. Its experts are sliced out first, and then
flat-sharded over those D ranks.
"""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ductile.errors import InputError, some
from ductile.layout.piece import Box, Piece, Shape

Boundaries = tuple[int, ...]
Owners = Sequence[int] | Mapping[int, Sequence[int] | Literal["local"]] | None


@dataclass(frozen=True)
class Ownership:
    """Which experts each of `degree` owners has.

    `layers` maps each layer with experts to `degree` + 1 boundaries, or to None if the layer is local, which means that
    it is sharded like any other layer.
    """

    degree: int = 1
    layers: dict[int, Boundaries | None] = field(default_factory=dict)

    def boundaries(self, layer: int | None) -> Boundaries | None:
        return None if layer is None else self.layers[layer]

    def piece(self, shape: Shape, layer: int | None, rank: int, ranks: int) -> Piece:
        """A rank's piece of a tensor of that layer's experts. A `layer` of None stands for any other tensor."""
        if (boundaries := self.boundaries(layer)) is None:
            return Piece(shape, rank, ranks)
        owner, rank_in_owner = divmod(rank, ranks // self.degree)
        first, last = boundaries[owner : owner + 2]
        box = Box((first, *(0 for _ in shape[1:])), (last - first, *shape[1:]))
        return Piece(shape, rank_in_owner, ranks // self.degree, (box,))

    def groups(self, shape: Shape, layer: int | None, ranks: int) -> list[tuple[int, Piece]]:
        """Each group of ranks that shares a part of the tensor, as its first rank and that rank's piece."""
        size = ranks if self.boundaries(layer) is None else ranks // self.degree
        return [(first, self.piece(shape, layer, first, ranks)) for first in range(0, ranks, size)]

    def check(self, experts: Mapping[int, int], ranks: int) -> None:
        """Refuse boundaries that do not fit each layer's number of experts, or a degree that does not fit `ranks`."""
        check_degree(self.degree, ranks)
        for layer in sorted(self.layers.keys() ^ experts.keys()):
            if layer in experts:
                raise InputError(f"layer {layer} has experts, and the ownership leaves it out")
            raise InputError(f"layer {layer} has no experts. The layers that have are {some(map(str, experts), 64)}")
        for layer, edges in self.layers.items():
            count = experts[layer]
            if count < 1:
                raise InputError(f"layer {layer} must have at least one expert")
            if edges is not None and not (
                len(edges) == self.degree + 1
                and all(type(edge) is int for edge in edges)
                and (edges[0], edges[-1]) == (0, count)
                and list(edges) == sorted(edges)
            ):
                raise InputError(
                    f"the owners of layer {layer} are {list(edges)}. An expert degree of {self.degree} needs "
                    f"{self.degree + 1} boundaries that start at 0, never fall and end at the {count} experts, "
                    f"such as {list(even(count, self.degree))}"
                )


def check_degree(degree: int, ranks: int) -> None:
    if degree < 1 or ranks % degree:
        divisors = ", ".join(str(n) for n in range(1, ranks + 1) if ranks % n == 0)
        raise InputError(
            f"the expert degree (layout.expert) is {degree}, and must divide the {ranks} shard ranks: {divisors}"
        )


def even(experts: int, degree: int) -> Boundaries:
    """The boundaries that split the experts most evenly. The first owners take the remainder."""
    each, remainder = divmod(experts, degree)
    return tuple(owner * each + min(owner, remainder) for owner in range(degree + 1))


def balanced(loads: Sequence[int], degree: int) -> Boundaries:
    """The boundaries that minimise the load of the busiest owner. Ties go to those nearest to an even split."""
    totals = [0, *itertools.accumulate(loads)]

    def earliest(limit: int) -> list[int]:
        """The earliest place for each boundary, if no later owner may have more than `limit`."""
        edges = [len(loads)]
        for _ in range(degree):
            edges.append(bisect.bisect_left(totals, totals[edges[-1]] - limit))
        return edges[::-1]

    limit = bisect.bisect_left(range(totals[-1] + 1), True, key=lambda limit: earliest(limit)[0] == 0)
    edges = [0]
    for lowest, wanted in zip(earliest(limit)[1:], even(len(loads), degree)[1:], strict=True):
        highest = bisect.bisect_right(totals, totals[edges[-1]] + limit) - 1
        edges.append(min(max(wanted, lowest, edges[-1]), highest))
    return tuple(edges)


def choose_owners(experts: Mapping[int, int], ranks: int, degree: int, owners: Owners = None) -> Ownership:
    """An ownership from one list of boundaries for all layers, or from a map by layer. Other layers split evenly."""
    if not experts and (degree != 1 or owners is not None):
        raise InputError("the model has no experts that can be given owners, so its expert degree must be 1")
    check_degree(degree, ranks)
    layers: dict[int, Boundaries | None] = {layer: even(count, degree) for layer, count in experts.items()}
    if owners is not None:
        by_layer = owners if isinstance(owners, Mapping) else dict.fromkeys(experts, owners)
        layers |= {layer: None if edges == "local" else tuple(edges) for layer, edges in by_layer.items()}
    ownership = Ownership(degree, layers)
    ownership.check(experts, ranks)
    return ownership


def describe_owners(layers: Mapping[Any, Sequence[int] | None]) -> str:
    """The layers' boundaries as text for a message, with equal layers listed together."""
    alike: dict[str, list[str]] = {}
    for layer, edges in layers.items():
        alike.setdefault("local" if edges is None else str(list(edges)), []).append(str(layer))
    if len(alike) == 1:
        return f"{next(iter(alike))} in every layer"
    return "; ".join(f"{edges} in layer {', '.join(numbers)}" for edges, numbers in alike.items())
