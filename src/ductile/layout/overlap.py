"""Where two spans of one tensor hold the same elements."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ductile.layout.piece import Box, Piece, Shape, Span


@dataclass(frozen=True)
class Strided:
    """A strided view of a span's flat elements."""

    offset: int
    size: Shape
    strides: Shape

    @property
    def extent(self) -> int:
        """The distance from the first element to just past the last."""
        return 1 + sum((n - 1) * stride for n, stride in zip(self.size, self.strides, strict=True))

    @property
    def dense(self) -> bool:
        return self.extent == math.prod(self.size)

    def of(self, flat: Tensor) -> Tensor:
        """This view of a contiguous flat tensor."""
        return flat[self.offset :].as_strided(self.size, self.strides)


def overlaps(source: Span, target: Span) -> Iterator[tuple[Strided, Strided]]:
    """Pairs of views, of the source and of the target, that hold the same elements in the same order."""
    if source.boxes == target.boxes:
        start, stop = max(source.start, target.start), min(source.stop, target.stop)
        if start < stop:
            size = (stop - start,)
            yield Strided(start - source.start, size, (1,)), Strided(start - target.start, size, (1,))
        return
    target_blocks = list(_blocks(target))
    for source_offset, source_block in _blocks(source):
        for target_offset, target_block in target_blocks:
            if shared := source_block.intersect(target_block):
                yield _view(source_offset, source_block, shared), _view(target_offset, target_block, shared)


def source_ranks(source: Piece, target: Span) -> list[int]:
    """The ranks of the source's group that may hold part of the target, found without visiting the others."""
    ranks: set[int] = set()
    for view, _ in overlaps(Span.of(*source.boxes), target):
        ranks.update(source.holders(view.offset, view.offset + view.extent))
    return sorted(ranks)


def _view(offset: int, block: Box, part: Box) -> Strided:
    strides = tuple(math.prod(block.size[dim + 1 :]) for dim in range(len(block.size)))
    inside = sum((a - b) * stride for a, b, stride in zip(part.start, block.start, strides, strict=True))
    return Strided(offset + inside, part.size, strides)


def _blocks(span: Span) -> Iterator[tuple[int, Box]]:
    """Cut a span into boxes that are each stored densely, with their offsets in the span."""
    offset = before = 0
    for box in span.boxes:
        for block in _cut(box, max(span.start - before, 0), min(span.stop - before, box.numel)):
            yield offset, block
            offset += block.numel
        before += box.numel


def _cut(box: Box, start: int, stop: int) -> Iterator[Box]:
    """Elements [start, stop) of a box, as the end of a row, whole rows, and the beginning of a row."""
    if start >= stop:
        return
    if not box.size:
        yield box
        return
    row = Box(box.start[1:], box.size[1:])
    width = row.numel
    while start < stop:
        index, inside = divmod(start, width)
        rows = 0 if inside else (stop - start) // width
        if rows:
            yield Box((box.start[0] + index, *row.start), (rows, *row.size))
            start += rows * width
        else:
            length = min(stop - start, width - inside)
            for block in _cut(row, inside, inside + length):
                yield Box((box.start[0] + index, *block.start), (1, *block.size))
            start += length
