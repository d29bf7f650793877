"""Helpers that the grouped matmul and its gradient share."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Indexed:
    """Rows with an optional gather index: sorted row i is `values[index[i]]`, or with no index `values[i]`."""

    values: Tensor
    index: Tensor | None = None


def tile_side(size: int, most: int) -> int:
    return min(most, max(16, triton.next_power_of_2(size)))


@triton.jit
def row_at(index, rows, live):
    """Look up rows in the index. A row number fits in 32 bits, which saves registers, but its offset may not."""
    if index is not None:
        return tl.load(index + rows, live, 0).to(tl.int32).to(tl.int64)
    else:
        return rows.to(tl.int64)


@triton.jit
def below(places, SIZE: tl.constexpr, TILE: tl.constexpr):
    """The mask `places < SIZE`, which compiles to nothing if `SIZE` is a multiple of `TILE`."""
    if SIZE % TILE:
        return places < SIZE
    else:
        return tl.full(places.shape, True, tl.int1)


@triton.jit
def pick(mask, values):
    return tl.sum(tl.where(mask, values, 0))


@triton.jit
def cast(values, DTYPE: tl.constexpr):
    if values.dtype != DTYPE:
        return values.to(tl.float32).to(DTYPE)
    else:
        return values
