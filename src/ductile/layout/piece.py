"""What part of a logical tensor a rank holds."""

import math
from dataclasses import dataclass

from ductile.errors import StateError

Shape = tuple[int, ...]

MAX_ELEMENTS = 2**63 - 1


@dataclass(frozen=True)
class Box:
    """A rectangular part of a tensor."""

    start: Shape
    size: Shape

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    @staticmethod
    def whole(shape: Shape) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    def intersect(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.start, other.start))
        ends = (min(a + m, b + n) for a, m, b, n in zip(self.start, self.size, other.start, other.size, strict=True))
        size = tuple(end - first for first, end in zip(start, ends, strict=True))
        return Box(start, size) if all(n > 0 for n in size) else None


@dataclass(frozen=True)
class Span:
    """Elements [start, stop) of the concatenation of some boxes, each flattened in row-major order."""

    boxes: tuple[Box, ...]
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @staticmethod
    def of(*boxes: Box) -> "Span":
        return Span(boxes, 0, sum(box.numel for box in boxes))

    def part(self, offset: int, length: int) -> "Span":
        """Up to `length` elements from `offset` on."""
        start = min(self.start + offset, self.stop)
        return Span(self.boxes, start, min(start + length, self.stop))


@dataclass(frozen=True)
class Piece:
    """One rank's share of a tensor of the logical `shape`.

    `boxes` (by default the whole tensor) are flattened into N elements and cut into `world` runs of ceil(N / world)
    slots. Slots past N are padding, and hold zeros.
    """

    shape: Shape
    rank: int = 0
    world: int = 1
    boxes: tuple[Box, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        if not 0 <= self.rank < self.world:
            raise StateError(f"rank {self.rank} is not one of a world of {self.world}")
        if any(n < 0 for n in self.shape):
            raise StateError(f"the shape {self.shape} has a negative size")
        if math.prod(max(n, 1) for n in self.shape) + self.world > MAX_ELEMENTS:
            raise StateError(f"the shape {self.shape} over {self.world} ranks does not fit in 64 bits")
        for index, box in enumerate(self.boxes):
            if not len(box.start) == len(box.size) == len(self.shape) or not all(
                0 <= a <= a + n <= limit for a, n, limit in zip(box.start, box.size, self.shape, strict=True)
            ):
                raise StateError(f"{box} does not lie inside the shape {self.shape}")
            if any(box.intersect(earlier) for earlier in self.boxes[:index]):
                raise StateError(f"{box} overlaps another box of its piece")
        object.__setattr__(self, "boxes", tuple(self.boxes) or (Box.whole(self.shape),))

    @property
    def numel(self) -> int:
        """The number of elements in the boxes, over all ranks."""
        return sum(box.numel for box in self.boxes)

    @property
    def slots(self) -> int:
        """The length of a rank's flat tensor, padding included."""
        return -(-self.numel // self.world)

    @property
    def span(self) -> Span:
        """The elements that this rank holds. They fill its first slots."""
        return self.span_of(self.rank)

    def span_of(self, rank: int) -> Span:
        numel = self.numel
        slots = -(-numel // self.world)
        return Span(self.boxes, min(rank * slots, numel), min((rank + 1) * slots, numel))

    def holders(self, start: int, stop: int) -> range:
        """The ranks that hold elements [start, stop) of the flattened boxes."""
        slots = self.slots
        return range(start // slots, (stop - 1) // slots + 1) if start < stop else range(0)
