"""Which rank orthogonalises which matrix, and in which exchange. Every rank computes the same plan."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ductile.layout.piece import Piece

EXCHANGE_ELEMENTS = 1 << 24
GPU_EXCHANGE_ELEMENTS = 1 << 26  # With smaller batches, a GPU would wait for kernel launches.


@dataclass(frozen=True)
class MatrixTask:
    """Elements [start, stop) of a parameter's flattened boxes, and the rank that orthogonalises them."""

    name: str
    piece: Piece
    start: int
    stop: int
    worker: int

    def parts(self) -> Iterator[tuple[int, int]]:
        """Each rank that holds some of the matrix, and how much, in the order of the elements."""
        slots = self.piece.slots
        for rank in self.piece.holders(self.start, self.stop):
            yield rank, min(self.stop, (rank + 1) * slots) - max(self.start, rank * slots)

    @property
    def local(self) -> slice:
        """The slots of this rank's piece that lie in the matrix."""
        span = self.piece.span
        first, last = (min(max(edge - span.start, 0), len(span)) for edge in (self.start, self.stop))
        return slice(first, last)


def plan_exchanges(
    pieces: Sequence[tuple[str, Piece]], world: int, budget: int | None = None
) -> list[list[MatrixTask]]:
    """Balance the matrices over the ranks, and group them so that no rank sends or receives much more than `budget`."""
    found = []
    for name, piece in pieces:
        short, long = sorted(piece.shape[-2:])
        if size := short * long:
            cost = short * short * (2 * long + short)
            found += [(cost, name, piece, start, start + size) for start in range(0, piece.numel, size)]
    found.sort(key=lambda matrix: -matrix[0])

    loads = [0] * world
    workers = {}
    for cost, name, piece, start, stop in found:  # In a stack, a matrix that one rank holds whole stays there.
        holders = piece.holders(start, stop)
        if len(holders) == 1 and stop - start < piece.numel:
            workers[name, start] = holders[0]
            loads[holders[0]] += cost
    lightest = sorted((load, rank) for rank, load in enumerate(loads))
    for cost, name, _, start, _ in found:
        if (name, start) not in workers:
            load, workers[name, start] = lightest[0]
            heapq.heapreplace(lightest, (load + cost, workers[name, start]))

    # Interleave the workers' matrices, so that every rank has work in every exchange.
    done = [0] * world
    queue = []
    for cost, name, piece, start, stop in found:
        worker = workers[name, start]
        queue.append((done[worker], MatrixTask(name, piece, start, stop, worker)))
        done[worker] += cost
    queue.sort(key=lambda item: item[0])

    limit = max([budget or EXCHANGE_ELEMENTS, *(math.prod(piece.shape[-2:]) + world for _, piece in pieces)])
    exchanges: list[list[MatrixTask]] = []
    sent, received = [0] * world, [0] * world
    for _, matrix in queue:
        size, parts = matrix.stop - matrix.start, list(matrix.parts())
        if not exchanges or received[matrix.worker] + size > limit or any(sent[r] + n > limit for r, n in parts):
            exchanges.append([])
            sent, received = [0] * world, [0] * world
        exchanges[-1].append(matrix)
        received[matrix.worker] += size
        for rank, length in parts:
            sent[rank] += length
    return exchanges
