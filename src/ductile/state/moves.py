"""Planning a migration: which records each wanted piece is copied from."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ductile.errors import StateError, require_same
from ductile.layout.copy import copy_overlap
from ductile.layout.owners import Ownership
from ductile.layout.piece import Box, Piece, Shape
from ductile.state.placement import Placement, by_name, expert_counts


@dataclass(frozen=True)
class Target:
    """A piece of one parameter to produce. `sources` are the indices of the records that hold all its pieces."""

    name: str
    shape: Shape
    rank: int
    world: int
    sources: Sequence[int]


@dataclass(frozen=True)
class Move:
    sources: Mapping[int, Piece]  # by the index of their record
    target: Placement

    def copy(self, tensors: Mapping[int, Tensor]) -> Tensor:
        """Assemble the target piece from the source records' tensors."""
        out, span = next(iter(tensors.values())).new_zeros(self.target.piece.slots), self.target.piece.span
        for index, piece in self.sources.items():
            copy_overlap(piece.span, tensors[index].detach(), span, out)
        return out


Held = Sequence[Mapping[str, Placement]]
Planner = Callable[[Held], dict[str, Move]]


def plan(placements: Sequence[Sequence[Placement]], planner: Planner, *, packed_too: bool = False) -> dict[str, Move]:
    if not placements:
        raise StateError("there are no records to move")
    return planner([by_name(listed, packed_too=packed_too) for listed in placements])


def to_targets(held: Held, targets: Sequence[Target] | None, rank: int | None, world: int | None) -> dict[str, Move]:
    """Plan to reshard each target within its own group of ranks. The default targets are all parameters."""
    if targets is None and rank is not None and world is not None:
        Piece((), rank, world)
        shapes = {name: p.piece.shape for named in held for name, p in named.items()}
        targets = [Target(name, shape, rank, world, range(len(held))) for name, shape in shapes.items()]
    elif targets is None or rank is not None or world is not None:
        raise StateError("give either targets, or both rank and world")
    moves = {}
    for target in targets:
        if target.name in moves:
            raise StateError(f"{target.name} is listed twice in the targets")
        sources = _complete_group(held, target.name, target.sources)
        first = held[target.sources[0]][target.name]
        require_same(target.name, "the logical shape", first.piece.shape, tuple(target.shape))
        try:
            moves[target.name] = Move(sources, first.moved(target.rank, target.world))
        except StateError as error:
            raise StateError(f"{target.name}: {error}") from None
    return moves


def to_owners(held: Held, ownership: Ownership, rank: int, ranks: int) -> dict[str, Move]:
    """Plan to move every parameter to a new ownership, from the records of all ranks."""
    Piece((), rank, ranks)
    placements = {name: placement for named in held for name, placement in named.items()}
    ownership.check(expert_counts(placements.values()), ranks)
    moves = {}
    for name, placement in placements.items():
        owners: dict[tuple[Box, ...], list[int]] = defaultdict(list)
        for index, named in enumerate(held):
            if name not in named:
                raise StateError(f"{name} is not in record {index}")
            placement.require_same_parameter(named[name])
            owners[named[name].piece.boxes].append(index)
        sources: dict[int, Piece] = {}
        for indices in owners.values():  # Owners with no experts share one key, and have nothing to copy.
            piece = held[indices[0]][name].piece
            sources |= _complete_group(held, name, indices) if piece.numel else dict.fromkeys(indices, piece)
        shape = placement.piece.shape
        try:
            covered = Piece(shape, boxes=tuple(box for boxes in owners for box in boxes)).numel
        except StateError as error:
            raise StateError(f"{name}: the records are not of one ownership: {error}") from None
        require_same(
            name, "the number of values that its owners' records hold and that it has", covered, Piece(shape).numel
        )
        moves[name] = Move(sources, replace(placement, piece=ownership.piece(shape, placement.layer, rank, ranks)))
    return moves


def _complete_group(held: Held, name: str, indices: Sequence[int]) -> dict[int, Piece]:
    if not indices:
        raise StateError(f"{name} has no source records")
    for index in indices:
        if not 0 <= index < len(held):
            raise StateError(f"{name}: there is no record {index} among {len(held)}")
        if name not in held[index]:
            raise StateError(f"{name} is not in record {index}")
    first = held[indices[0]][name]
    by_rank: dict[int, int] = {}
    for index in indices:
        placement = held[index][name]
        first.require_same_parameter(placement)
        require_same(name, "the source world", first.piece.world, placement.piece.world)
        require_same(name, "the part of the tensor that its sources share", first.piece.boxes, placement.piece.boxes)
        if placement.piece.rank in by_rank:
            raise StateError(f"{name}: records {by_rank[placement.piece.rank]} and {index} repeat one source rank")
        by_rank[placement.piece.rank] = index
    require_same(name, "the size of the source group and its saved world", len(by_rank), first.piece.world)
    return {index: held[index][name].piece for _, index in sorted(by_rank.items())}
