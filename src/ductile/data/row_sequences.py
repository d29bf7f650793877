"""Sequences of rows that read a row only when it is asked for, and views of them."""

import bisect
import itertools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ductile.data.rows import Row


class LazyRows(Sequence[Row]):
    """A subclass implements `__len__` and `row`, and gets bounds checks, negative indices and slices."""

    @abstractmethod
    def row(self, number: int) -> Row: ...

    def __getitem__(self, at: Any) -> Any:
        chosen = range(len(self))[at]
        return [*map(self.row, chosen)] if isinstance(chosen, range) else self.row(chosen)


class RowsInParts(LazyRows):
    """The rows of several parts of these sizes, indexed as one."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._starts = [0, *itertools.accumulate(sizes)]

    @abstractmethod
    def row_of_part(self, part: int, number: int) -> Row: ...

    def __len__(self) -> int:
        return self._starts[-1]

    def row(self, number: int) -> Row:
        part = bisect.bisect_right(self._starts, number) - 1
        return self.row_of_part(part, number - self._starts[part])


class Chained(RowsInParts):
    def __init__(self, parts: Sequence[Sequence[Row]]) -> None:
        super().__init__([*map(len, parts)])
        self._parts = parts

    def row_of_part(self, part: int, number: int) -> Row:
        return self._parts[part][number]


class Chosen(LazyRows):
    """Some rows of another sequence."""

    def __init__(self, rows: Sequence[Row], numbers: NDArray[np.intp]) -> None:
        self._rows, self._numbers = rows, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def row(self, number: int) -> Row:
        return self._rows[int(self._numbers[number])]
