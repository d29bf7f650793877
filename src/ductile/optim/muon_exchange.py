"""One rank's part in an exchange of Muon's plan: what it sends, and how what it receives forms whole matrices.

This is computed once. Adjacent slices are merged, so that a step does no host work for each expert of a stack.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ductile.layout.piece import Shape
from ductile.optim.muon_plan import MatrixTask
from ductile.state.options import Role


@dataclass(frozen=True)
class MatrixBatch:
    """This rank's matrices of one stored shape and role. Their elements are these slices of what it receives."""

    shape: Shape
    role: Role
    fragments: list[slice]


@dataclass(frozen=True)
class Exchange:
    slots: list[tuple[str, slice]]  # of this rank's pieces, in the order that they are sent
    sent: list[int]  # the number of elements for each rank
    received: list[int]  # the number of elements from each rank
    batches: list[MatrixBatch]


def exchange_of(matrices: Sequence[MatrixTask], roles: Mapping[str, Role], rank: int, world: int) -> Exchange:
    matrices = sorted(matrices, key=lambda matrix: matrix.worker)
    slots: list[tuple[str, slice]] = []
    sent, received = [0] * world, [0] * world
    for name, same in itertools.groupby(matrices, lambda matrix: matrix.name):
        held = []
        for matrix in same:
            held.append(local := matrix.local)
            sent[matrix.worker] += local.stop - local.start
        slots += [(name, joined) for joined in _joined(held)]

    mine = [matrix for matrix in matrices if matrix.worker == rank]
    for holder, length in (part for matrix in mine for part in matrix.parts()):
        received[holder] += length
    unread = [0, *itertools.accumulate(received)]
    fragments: dict[tuple[Shape, Role], list[slice]] = defaultdict(list)
    for matrix in mine:
        role = roles[matrix.name]
        kind = Role("muon", transposed=role.transposed, parts=role.parts, interleaved=role.interleaved)
        for holder, length in matrix.parts():
            fragments[matrix.piece.shape[-2:], kind].append(slice(unread[holder], unread[holder] + length))
            unread[holder] += length
    return Exchange(slots, sent, received, [MatrixBatch(*kind, _joined(parts)) for kind, parts in fragments.items()])


def _joined(slices: Sequence[slice]) -> list[slice]:
    """Drop the empty slices, and merge those that are adjacent."""
    joined: list[slice] = []
    for part in slices:
        if joined and joined[-1].stop == part.start:
            joined[-1] = slice(joined[-1].start, part.stop)
        elif part.start < part.stop:
            joined.append(part)
    return joined
