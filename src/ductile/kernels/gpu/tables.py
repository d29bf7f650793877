"""Multi-tensor apply: one kernel launch over many flat tensors, through a table of their addresses.

A table is a vector of int64: the index of each row's first program, and then the rows. A row holds a length, a flag for
whether all its addresses are 16-byte aligned, the addresses, and its scalars as fp64 bit patterns. A program handles
one span of one row: whole blocks with 16-byte vector loads, and the tail with masked loads.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ductile.transport.device import upload

BLOCK = 2048  # elements per iteration. No result depends on it.
_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32, torch.float64: tl.float64}
# Keeps the bits: with no fused multiply-add and no flushing of denormals, an element is rounded alike wherever it is.
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False, "enable_reflect_ftz": False}

Row = tuple[Sequence[Tensor | None], Sequence[float]]
"""Tensors of one length, of which any but the first may be None, and the scalars that go with them."""


@dataclass(frozen=True)
class Table:
    grid: tuple[int]
    arguments: tuple[Tensor, int, int]  # the table, its number of rows, and their width
    types: tuple[Any, ...]  # the Triton dtypes of a row's tensors, with None for an absent one
    options: dict[str, Any]


def are_flat(rows: Iterable[Sequence[Tensor | None]]) -> bool:
    """Whether each row's tensors are contiguous floats of one length on one device, so that addresses describe them."""
    device = None
    for tensors in rows:
        assert tensors[0] is not None
        length, device = tensors[0].numel(), device or tensors[0].device
        for t in tensors:
            if t is not None and not (
                t.dtype in _TYPES and t.numel() == length and t.is_contiguous() and t.device == device
            ):
                return False
    return True


def tables(rows: Iterable[Row], blocks: int = 8) -> list[Table]:
    """Build one table for each combination of dtypes. A program handles up to `blocks` blocks."""
    kinds: dict[tuple[torch.dtype | None, ...], list[tuple[int, list[int], Sequence[float]]]] = defaultdict(list)
    for tensors, scalars in rows:
        assert tensors[0] is not None
        if length := tensors[0].numel():
            device, addresses = tensors[0].device, [0 if t is None else t.data_ptr() for t in tensors]
            kinds[tuple([None if t is None else t.dtype for t in tensors])].append((length, addresses, scalars))
    return [table(device, dtypes, same, blocks) for dtypes, same in kinds.items()]


def table(
    device: torch.device,
    dtypes: Sequence[torch.dtype | None],
    rows: Sequence[tuple[int, Sequence[int], Sequence[float]]],
    blocks: int,
) -> Table:
    """Build a table from rows of (length above 0, addresses, scalars). All rows must have the same width."""
    integers = np.array([(n, not functools.reduce(operator.or_, at) % 16, *at) for n, at, _ in rows], dtype=np.int64)
    body = np.hstack([integers, np.array([scalars for _, _, scalars in rows], dtype=np.float64).view(np.int64)])
    ends = np.cumsum(-(-integers[:, 0] // (blocks * BLOCK)))
    values = upload(torch.from_numpy(np.concatenate([[0], ends[:-1], body.ravel()])), device)
    types = tuple(dtype and (_TYPES | {torch.int64: tl.int64})[dtype] for dtype in dtypes)
    return Table(
        (int(ends[-1]),), (values, len(rows), body.shape[1]), types, {"BLOCK": BLOCK, "BLOCKS": blocks, **_OPTIONS}
    )


over_table = triton.jit(do_not_specialize=["rows", "width"])
"""Decorates a kernel whose first arguments are `table, rows, width`."""


@triton.jit
def my_span(table, rows, width, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    """Find this program's work by binary search.

    Returns a pointer to its row's first address, and three element offsets: where it starts, where its whole aligned
    blocks end, and where it stops.
    """
    program, low, high = tl.program_id(0), rows * 0, rows
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle) <= program
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    row = table + rows + low * width
    start = (program - tl.load(table + low)) * (BLOCK * BLOCKS)
    stop = tl.minimum(start + BLOCK * BLOCKS, tl.load(row))
    return row + 2, start, start + (stop - start) // BLOCK * BLOCK * tl.load(row + 1), stop


@triton.jit
def _block(address, at, TYPE: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    first = tl.load(address).to(tl.pointer_type(TYPE)) + at
    if WHOLE:
        first = tl.multiple_of(first, 16)
    return first + tl.arange(0, BLOCK)


@triton.jit
def read(address, at, stop, TYPE: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    """Load a block, in at least fp32, of the tensor whose address is stored at `address`. From `stop` on it is zero."""
    if WHOLE:
        values = tl.load(_block(address, at, TYPE, BLOCK, True))
    else:
        inside = tl.arange(0, BLOCK) < (stop - at).to(tl.int32)
        values = tl.load(_block(address, at, TYPE, BLOCK, False), inside, other=0.0)
    return widened(values)


@triton.jit
def widened(values):
    if values.dtype.primitive_bitwidth < 32:
        values = values.to(tl.float32)
    return values


@triton.jit
def write(address, at, stop, values, TYPE: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    if WHOLE:
        tl.store(_block(address, at, TYPE, BLOCK, True), values.to(TYPE))
    else:
        inside = tl.arange(0, BLOCK) < (stop - at).to(tl.int32)
        tl.store(_block(address, at, TYPE, BLOCK, False), values.to(TYPE), inside)


@triton.jit
def scalar(place, TYPE: tl.constexpr = tl.float32):
    """Load a scalar from the table. It is rounded once from fp64, as torch rounds a Python number."""
    return tl.load(place).to(tl.float64, bitcast=True).to(TYPE)
