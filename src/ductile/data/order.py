"""Which rows go into each window and microbatch. The position in the data is one number, independent of the ranks."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ductile.nn.seeds import derive_seed

_ROUNDS = 8
_MASK = (1 << 64) - 1


@dataclass(frozen=True)
class Order:
    """Maps positions to rows.

    A position counts rows from the start of the run, across epochs. A window never crosses the end of an epoch.
    """

    rows: int
    step_rows: int
    micro_rows: int
    seed: int
    shuffle: bool
    shares: tuple[tuple[int, float], ...] = ()  # in a mixture, each source's row count and weight
    in_place: tuple[bool, ...] = ()  # for each source, whether it is of token files, with too many rows to list
    _shuffled: dict[int, tuple[int, NDArray[np.intp]]] = field(default_factory=dict, init=False, compare=False)

    @property
    def steps_an_epoch(self) -> int:
        return -(-self.rows // self.step_rows)

    def rest_of_window(self, position: int) -> list[range]:
        """The positions of each microbatch from `position` to the end of its window."""
        offset = position % self.rows
        end = position + min(self.step_rows - offset % self.step_rows, self.rows - offset)
        return [range(start, min(start + self.micro_rows, end)) for start in range(position, end, self.micro_rows)]

    def row_at(self, position: int) -> int:
        """Return the index of the row at `position`. Each source of a mixture has its own epochs."""
        if not self.shares:
            return self._within(0, self.rows, position)
        first = 0
        for source, ((rows, _), share) in enumerate(zip(self.shares, self._shares_of_remainder, strict=True)):
            # A source takes each position at which its rounded quota increases. Later sources share the remaining
            # positions.
            taken, then = (math.floor(at * share + Fraction(1, 2)) for at in (position, position + 1))
            if then > taken:
                return first + self._within(source, rows, taken)
            position, first = position - taken, first + rows
        raise AssertionError("the last source takes all that is left")

    @functools.cached_property
    def _shares_of_remainder(self) -> list[Fraction]:
        """Each source's share of the positions that the sources before it did not take."""
        shares = proportions([weight for _, weight in self.shares])
        return [share / sum(shares[source:]) for source, share in enumerate(shares)]

    def _within(self, source: int, rows: int, position: int) -> int:
        epoch, offset = divmod(position, rows)
        if not self.shuffle:
            return offset
        key = (self.seed, epoch, source) if self.shares else (self.seed, epoch)
        if self.in_place and self.in_place[source]:
            return permuted(offset, rows, derive_seed("order", *key))
        if source not in self._shuffled or self._shuffled[source][0] != epoch:
            self._shuffled[source] = epoch, permutation(rows, derive_seed("order", *key))
        return int(self._shuffled[source][1][offset])


def proportions(weights: Sequence[float]) -> list[Fraction]:
    """Normalise weights exactly from their decimal form, so that 0.7 and 0.3 give the same result as 7 and 3."""
    exact = [Fraction(repr(weight)) for weight in weights]
    return [weight / sum(exact) for weight in exact]


def permutation(length: int, seed: int) -> NDArray[np.intp]:
    """Keeps the bits: the shuffle sorts by a fixed hash (SplitMix64), which no library release can change."""
    return np.argsort(_split_mix(np.arange(1, length + 1, dtype=np.uint64), seed), kind="stable")


def permuted(index: int, length: int, seed: int) -> int:
    """Return one element of a random permutation of `range(length)`, in constant time and memory.

    A Feistel network permutes the numbers of an even count of bits. It is repeated until the result is in range.
    """
    half = max(((length - 1).bit_length() + 1) // 2, 1)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_split_mix(right * _ROUNDS + turn + 1, seed) & mask)
        if (index := left << half | right) < length:
            return index


def _split_mix(counter: Any, seed: int) -> Any:
    """Hash a Python integer, or each element of an array of uint64."""
    key = (counter * 0x9E3779B97F4A7C15 + seed) & _MASK
    key = ((key ^ (key >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    key = ((key ^ (key >> 27)) * 0x94D049BB133111EB) & _MASK
    return key ^ (key >> 31)
