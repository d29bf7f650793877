"""Moving records to another layout. A migration only copies: it never sums, unscales, steps or communicates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from ductile.errors import StateError, require_same
from ductile.layout.owners import Ownership
from ductile.state.adapter_record import AdapterRecord
from ductile.state.moves import Held, Move, Planner, Target, plan, to_owners, to_targets
from ductile.state.optimizer_record import OptimizerRecord, ParameterState, require_same_options
from ductile.state.placement import Placement
from ductile.state.storage_record import StorageRecord
from ductile.state.window_record import WindowRecord

Record = TypeVar("Record", WindowRecord, OptimizerRecord, StorageRecord, AdapterRecord)
Stored = TypeVar("Stored", StorageRecord, AdapterRecord)


def move_window(
    records: Sequence[WindowRecord],
    targets: Sequence[Target] | None = None,
    *,
    rank: int | None = None,
    world: int | None = None,
    replica: int | None = None,
) -> WindowRecord:
    """The record that a rank of another layout would hold of the same window.

    Give either `targets`, or `rank` and `world` to move every parameter of one whole set of ranks. If the records hold
    one replica's partial gradient sums, `replica` must name it, and the result is marked as partial too.
    """
    return _window(records, lambda held: to_targets(held, targets, rank, world), replica)


def move_optimizer(
    records: Sequence[OptimizerRecord],
    targets: Sequence[Target] | None = None,
    *,
    rank: int | None = None,
    world: int | None = None,
) -> OptimizerRecord:
    """The record that a rank of another layout would hold of the same optimizer. Arguments are as for `move_window`."""
    return _optimizer(records, lambda held: to_targets(held, targets, rank, world))


def move_storage(
    records: Sequence[Stored],
    targets: Sequence[Target] | None = None,
    *,
    rank: int | None = None,
    world: int | None = None,
) -> Stored:
    """The record that a rank of another layout would hold of the same weights or adapters. Ownership is kept.

    With several owners, `rank` and `world` count the ranks of all owners, and the records of all those ranks are
    needed, because parameters without an owner are sharded over every rank. To move one owner's experts from the
    records of its ranks alone, name them in `targets`.
    """

    def planner(held: Held) -> dict[str, Move]:
        ownership = records[0].header.ownership
        if ownership.degree == 1 or targets is not None or rank is None or world is None:
            return to_targets(held, targets, rank, world)
        saved = max((p.piece.world for p in held[0].values() if not p.is_owned(ownership)), default=len(held))
        if len(held) != saved:
            raise StateError(
                f"the whole storage needs the records of all {saved} ranks, of every owner, and there are {len(held)}. "
                "To move one owner's experts alone, name them in targets"
            )
        return to_owners(held, ownership, rank, world)

    return _stored(records, planner)


def change_owners(
    records: Sequence[Record], ownership: Ownership, *, rank: int, world: int, replica: int | None = None
) -> Record:
    """The record that `rank` of `world` would hold under another ownership, given the records of all ranks.

    The records must be of one kind: storage, adapter, optimizer or window. With replicas, pass the records of one
    replica, and count `rank` and `world` within it. For a window, `replica` names that replica.
    """

    def planner(held: Any) -> dict[str, Move]:
        return to_owners(held, ownership, rank, world)

    listed: Any = _of_one_kind(records)
    moved: Any
    if records and isinstance(records[0], StorageRecord | AdapterRecord):
        moved = _stored(listed, planner)
        moved = replace(moved, header=replace(moved.header, ownership=ownership))
    elif records and isinstance(records[0], WindowRecord):
        moved = _window(listed, planner, replica)
    else:
        moved = _optimizer(listed, planner)
    return moved


def _window(records: Sequence[WindowRecord], planner: Planner, replica: int | None) -> WindowRecord:
    for record in records:
        record.check()
    moves = plan([record.header.placements for record in records], planner)
    first = records[0].header
    for index, header in enumerate(record.header for record in records):
        subject = f"records 0 and {index} are not of one window"
        require_same(subject, "the work dtype", first.dtype, header.dtype)
        require_same(subject, "the scale", first.scale, header.scale)
        require_same(subject, "the grid of the fixed sums", first.fixed, header.fixed)
        require_same(subject, "the count", first.totals.count, header.totals.count)
        require_same(subject, "the number of microbatches", first.totals.microbatches, header.totals.microbatches)
        require_same(subject, "the weight", first.totals.weight, header.totals.weight)
        require_same(subject, "the loss", repr(float(first.totals.loss)), repr(float(header.totals.loss)))
        require_same(subject, "the auxiliary loss", *(repr(float(h.totals.auxiliary)) for h in (first, header)))
        require_same(subject, "the auxiliary terms", repr(first.totals.terms), repr(header.totals.terms))
        require_same(subject, "the tally", first.totals.tally, header.totals.tally)
    gradients = {}
    for name, move in moves.items():
        present = name in records[next(iter(move.sources))].gradients
        for record in (records[index] for index in move.sources):
            if record.header.replica != replica:
                raise StateError(f"{name}: the sums are {_scope(record.header.replica)}, not {_scope(replica)}")
            require_same(name, "the presence of its gradient", present, name in record.gradients)
        if present:
            gradients[name] = move.copy({index: records[index].gradients[name] for index in move.sources})
    return WindowRecord(replace(first, placements=_placements(moves), replica=replica), gradients)


def _optimizer(records: Sequence[OptimizerRecord], planner: Planner) -> OptimizerRecord:
    for record in records:
        record.check()
        require_same_options(records[0].options, record.options)
    moves = plan([record.placements for record in records], planner)
    roles, states = {}, {}
    for name, move in moves.items():
        first, *others = (records[index] for index in move.sources)
        for other in others:
            require_same(name, "the role", first.roles[name], other.roles[name])
            require_same(name, "the presence of its state", name in first.states, name in other.states)
            if name in first.states:
                require_same(name, "the clock", first.states[name].clock, other.states[name].clock)
        roles[name] = first.roles[name]
        if state := first.states.get(name):
            held = {index: records[index].states[name].tensors for index in move.sources}
            tensors = {kind: move.copy({index: t[kind] for index, t in held.items()}) for kind in state.tensors}
            states[name] = ParameterState(state.clock, tensors)
    return OptimizerRecord(records[0].options, _placements(moves), roles, states)


def _of_one_kind(records: Sequence[Any]) -> Sequence[Any]:
    if len({type(record) for record in records}) > 1:
        raise StateError("the records are not all of one kind")
    return records


def _stored(records: Sequence[Any], planner: Planner) -> Any:
    adapters = _of_one_kind(records) and isinstance(records[0], AdapterRecord)
    return (_adapters if adapters else _storage)(records, planner)


def _adapters(records: Sequence[AdapterRecord], planner: Planner) -> AdapterRecord:
    for record in records:
        record.check()
        records[0].header.require_same_model(record.header)
        records[0].base.require_identity(record.base.identity)
        records[0].base.require_same_adapters(record.base)
    moves = plan([record.header.placements for record in records], planner, packed_too=True)
    scales = {name: scale for name, scale in records[0].base.scales.items() if name in moves}
    pieces = {name: moves[name].copy({i: records[i].pieces[name] for i in moves[name].sources}) for name in scales}
    header = replace(records[0].header, placements=_placements(moves))
    return AdapterRecord(header, replace(records[0].base, scales=scales), pieces)


def _storage(records: Sequence[StorageRecord], planner: Planner) -> StorageRecord:
    for record in records:
        record.check()
        records[0].header.require_same_model(record.header)
        require_same("the model", "the list of buffers", sorted(records[0].buffers), sorted(record.buffers))
        for name, buffer in record.buffers.items():
            if not torch.equal(buffer, records[0].buffers[name]):
                raise StateError(f"the records differ in the buffer {name}, so they are not of one moment")
    moves = plan([record.header.placements for record in records], planner, packed_too=True)
    pieces = {name: move.copy({i: records[i].pieces[name] for i in move.sources}) for name, move in moves.items()}
    buffers = {name: buffer.clone() for name, buffer in records[0].buffers.items()}
    return StorageRecord(replace(records[0].header, placements=_placements(moves)), pieces, buffers)


def _placements(moves: dict[str, Move]) -> tuple[Placement, ...]:
    return tuple(move.target for move in moves.values())


def _scope(replica: int | None) -> str:
    return "the whole window's" if replica is None else f"replica {replica}'s part"
