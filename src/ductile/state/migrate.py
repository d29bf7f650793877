"""Moving records to another layout. A migration only copies: it never sums, unscales, steps or communicates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ductile.errors import StateError, require_same
from ductile.layout.copy import copy_overlap
from ductile.layout.overlap import source_ranks
from ductile.layout.piece import Piece, Shape
from ductile.state.optimizer_record import OptimizerRecord, ParameterState, require_same_options
from ductile.state.placement import Placement, by_name
from ductile.state.window_record import WindowRecord


@dataclass(frozen=True)
class Target:
    """A wanted piece of one parameter. `sources` indexes the records that form one complete group, in any order."""

    name: str
    shape: Shape
    rank: int
    world: int
    sources: Sequence[int]


@dataclass(frozen=True)
class _Move:
    source: Piece
    indices: list[int]  # of the records, by source rank
    target: Placement

    def copy(self, tensors: Sequence[Tensor]) -> Tensor:
        """The target piece, from the source pieces in rank order."""
        out, span = tensors[0].new_zeros(self.target.piece.slots), self.target.piece.span
        for rank in source_ranks(self.source, span):
            copy_overlap(self.source.span_of(rank), tensors[rank].detach(), span, out)
        return out


def move_window(
    records: Sequence[WindowRecord],
    targets: Sequence[Target] | None = None,
    *,
    rank: int | None = None,
    world: int | None = None,
    replica: int | None = None,
) -> WindowRecord:
    """The record that a rank of another layout would hold of the same window.

    Give either `targets`, or `rank` and `world` to move every parameter of one whole set of ranks. Sums that are only
    one replica's part are moved if `replica` names it, and stay marked as such.
    """
    for record in records:
        record.check()
    moves = _plan([record.header.placements for record in records], targets, rank, world)
    first = records[0].header
    for index, header in enumerate(record.header for record in records):
        subject = f"records 0 and {index} are not of one window"
        require_same(subject, "the work dtype", first.dtype, header.dtype)
        require_same(subject, "the scale", first.scale, header.scale)
        require_same(subject, "the count", first.totals.count, header.totals.count)
        require_same(subject, "the number of microbatches", first.totals.microbatches, header.totals.microbatches)
        require_same(subject, "the weight", first.totals.weight, header.totals.weight)
        require_same(subject, "the loss", repr(float(first.totals.loss)), repr(float(header.totals.loss)))
    for name, move in moves.items():
        for record in (records[index] for index in move.indices):
            if record.header.replica != replica:
                raise StateError(f"{name}: the sums are {_scope(record.header.replica)}, not {_scope(replica)}")
            present = name in records[move.indices[0]].gradients
            require_same(name, "the presence of its gradient", present, name in record.gradients)
    gradients = {
        name: move.copy([records[index].gradients[name] for index in move.indices])
        for name, move in moves.items()
        if name in records[move.indices[0]].gradients
    }
    return WindowRecord(replace(first, placements=tuple(m.target for m in moves.values()), replica=replica), gradients)


def move_optimizer(
    records: Sequence[OptimizerRecord],
    targets: Sequence[Target] | None = None,
    *,
    rank: int | None = None,
    world: int | None = None,
) -> OptimizerRecord:
    """The record that a rank of another layout would hold of the same optimizer. Arguments are as for `move_window`."""
    for record in records:
        record.check()
        require_same_options(records[0].options, record.options)
    moves = _plan([record.placements for record in records], targets, rank, world)
    for name, move in moves.items():
        first, *others = (records[index] for index in move.indices)
        for other in others:
            require_same(name, "the role", first.roles[name], other.roles[name])
            require_same(name, "the presence of its state", name in first.states, name in other.states)
            if name in first.states:
                require_same(name, "the clock", first.states[name].clock, other.states[name].clock)
    roles, states = {}, {}
    for name, move in moves.items():
        first = records[move.indices[0]]
        roles[name] = first.roles[name]
        if state := first.states.get(name):
            held = [records[index].states[name].tensors for index in move.indices]
            states[name] = ParameterState(state.clock, {k: move.copy([t[k] for t in held]) for k in state.tensors})
    return OptimizerRecord(records[0].options, tuple(move.target for move in moves.values()), roles, states)


def _scope(replica: int | None) -> str:
    return "the whole window's" if replica is None else f"replica {replica}'s part"


def _plan(
    placements: Sequence[Sequence[Placement]], targets: Sequence[Target] | None, rank: int | None, world: int | None
) -> dict[str, _Move]:
    if not placements:
        raise StateError("there are no records to move")
    held = [by_name(listed) for listed in placements]
    if targets is None and rank is not None and world is not None:
        Piece((), rank, world)
        shapes = {name: placement.piece.shape for named in held for name, placement in named.items()}
        targets = [Target(name, shape, rank, world, range(len(held))) for name, shape in shapes.items()]
    elif targets is None or rank is not None or world is not None:
        raise StateError("give either targets, or both rank and world")
    moves = {}
    for target in targets:
        if target.name in moves:
            raise StateError(f"{target.name} is listed twice in the targets")
        moves[target.name] = _plan_one(held, target)
    return moves


def _plan_one(held: Sequence[dict[str, Placement]], target: Target) -> _Move:
    name = target.name
    if not target.sources:
        raise StateError(f"{name} has no source records")
    for index in target.sources:
        if not 0 <= index < len(held):
            raise StateError(f"{name}: there is no record {index} among {len(held)}")
        if name not in held[index]:
            raise StateError(f"{name} is not in record {index}")
    first = held[target.sources[0]][name]
    by_rank: dict[int, int] = {}
    for index in target.sources:
        placement = held[index][name]
        first.require_same_parameter(placement)
        require_same(name, "the source world", first.piece.world, placement.piece.world)
        require_same(name, "the part of the tensor that its sources share", first.piece.boxes, placement.piece.boxes)
        if placement.piece.rank in by_rank:
            raise StateError(f"{name}: records {by_rank[placement.piece.rank]} and {index} repeat one source rank")
        by_rank[placement.piece.rank] = index
    require_same(name, "the size of the source group and its saved world", len(by_rank), first.piece.world)
    require_same(name, "the logical shape", first.piece.shape, tuple(target.shape))
    try:
        moved = first.moved(target.rank, target.world)
    except StateError as error:
        raise StateError(f"{name}: {error}") from None
    return _Move(first.piece, [by_rank[rank] for rank in sorted(by_rank)], moved)
