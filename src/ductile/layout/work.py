"""Which rank of an owner runs which experts.

An owner's stacks of experts are flat-sharded, so a piece may end inside an expert. The work is divided by whole experts
instead: each rank runs the range whose ends are nearest to the ends of its piece.
"""

import itertools

from ductile.layout.overlap import overlaps
from ductile.layout.owners import Boundaries
from ductile.layout.piece import Piece, Span


def first_expert(experts: int, rank: int, ranks: int) -> int:
    """Where a rank's range starts among its owner's experts: experts x rank / ranks, rounded to the nearest."""
    return (2 * experts * rank + ranks) // (2 * ranks)


def rank_boundaries(owners: Boundaries, ranks: int) -> Boundaries:
    """The boundaries between the experts that a replica's `ranks` run, given the boundaries between its owners."""
    size = ranks // (len(owners) - 1)
    starts = (a + first_expert(b - a, rank, size) for a, b in itertools.pairwise(owners) for rank in range(size))
    return (*starts, owners[-1])


def work_shape(piece: Piece) -> tuple[int, ...]:
    """The shape of the stack of experts that this piece's rank runs."""
    experts, *each = piece.boxes[0].size
    first, last = (first_expert(experts, rank, piece.world) for rank in (piece.rank, piece.rank + 1))
    return last - first, *each


def shared_part(piece: Piece, holder: int, runner: int) -> tuple[slice, slice]:
    """Where the piece of `holder` overlaps the experts of `runner`, as a slice of the piece and of the flat stack."""
    experts = piece.boxes[0].size[0]
    each = piece.numel // max(experts, 1)
    work = Span(piece.boxes, *(each * first_expert(experts, rank, piece.world) for rank in (runner, runner + 1)))
    for held, run in overlaps(piece.span_of(holder), work):  # Spans of the same box share one range at most.
        return slice(held.offset, held.offset + held.extent), slice(run.offset, run.offset + run.extent)
    return slice(0, 0), slice(0, 0)
