"""Which part of a tensor each tensor rank computes with."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ductile.layout.overlap import Strided, overlaps
from ductile.layout.piece import Box, Shape, Span

Range = tuple[int, int]  # a start and a length


def slice_of(length: int, rank: int, degree: int) -> Range:
    """A rank's run of ceil(length / degree) indices. The last ranks' runs are shorter, and may be empty."""
    size = -(-length // degree)
    start = min(rank * size, length)
    return start, min(size, length - start)


def reaches_every_rank(length: int, degree: int) -> bool:
    return slice_of(length, degree - 1, degree)[1] > 0


@dataclass(frozen=True)
class Slicing:
    """A dim that is made of consecutive parts, such as a fused gate and up. A rank has a slice of each, in order."""

    dim: int
    parts: tuple[int, ...]  # their lengths
    # If given, the number of slices in each part. With fewer slices than ranks, consecutive ranks have the same one.
    counts: tuple[int, ...] = ()

    def ranges(self, rank: int, degree: int) -> tuple[Range, ...]:
        ranges, before = [], 0
        for length, count in zip(self.parts, self.counts or [degree] * len(self.parts), strict=True):
            start, size = slice_of(length, rank * count // degree, count)
            ranges.append((before + start, size))
            before += length
        return tuple(ranges)

    def shape_of(self, shape: Shape, rank: int, degree: int) -> Shape:
        """The shape of a rank's slice of a tensor."""
        return self._with(shape, sum(size for _, size in self.ranges(rank, degree)))

    def overlaps(self, span: Span, shape: Shape, rank: int, degree: int) -> Iterator[tuple[Strided, Strided]]:
        """Pairs of views with the same elements: of a span of the tensor, and of a rank's contiguous slice."""
        strides, before = _strides(self.shape_of(shape, rank, degree)), 0
        for start, size in self.ranges(rank, degree):
            box = Box(self._with((0,) * len(shape), start), self._with(shape, size))
            for source, target in overlaps(span, Span.of(box)):
                corner = (target.offset // stride % n for stride, n in zip(target.strides, box.size, strict=True))
                offset = sum(index * stride for index, stride in zip(corner, strides, strict=True))
                yield source, Strided(offset + before * strides[self.dim], target.size, strides)
            before += size

    def _with(self, shape: Shape, value: int) -> Shape:
        return (*shape[: self.dim], value, *shape[self.dim + 1 :])


def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
