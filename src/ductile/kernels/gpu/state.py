"""The window's sums and the gradient's norm, in one launch for each dtype, however many tensors there are."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ductile.kernels.gpu.launch import FLOATS, launch
from ductile.kernels.gpu.tables import are_flat, my_stretch, over_table, read, scalar, table, write
from ductile.kernels.state import Addition


def add_in_order(additions: Sequence[Addition]) -> Any:
    kinds = defaultdict(list)
    for sums, parts in additions:
        if not (len(parts) and sums.numel()):
            continue
        if isinstance(parts, Tensor):
            first, step = parts.data_ptr(), parts.stride(0) * parts.itemsize
            addresses, parts = [first + index * step for index in range(len(parts))], [parts[0]]
        else:
            addresses = [part.data_ptr() for part in parts]
        dtype = parts[0].dtype
        alike = dtype in FLOATS and all(part.dtype == dtype for part in parts)
        if not (alike and sums.dtype in (torch.float32, torch.float64) and are_flat([(sums, *parts)])):
            return NotImplemented
        kinds[sums.dtype, dtype].append((sums, addresses))
    for dtypes, same in kinds.items():
        most = max(len(addresses) for _, addresses in same)
        rows = [(sums.numel(), [sums.data_ptr(), *at, *[0] * (most - len(at))], [len(at)]) for sums, at in same]
        work = table(same[0][0].device, dtypes, rows, blocks=1)  # Short sums of many parts need many programs.
        launch(add_parts, work.grid, *work.arguments, *work.types, **work.options)
    return None


@triton.jit
def _add(row, count, at, stop, SUMS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    total = read(row, at, stop, SUMS, BLOCK, WHOLE)
    for part in tl.range(0, count, loop_unroll_factor=4 if WHOLE else 1):
        total += read(row + 1 + part, at, stop, PARTS, BLOCK, WHOLE).to(SUMS)
    write(row, at, stop, total, SUMS, BLOCK, WHOLE)


@over_table
def add_parts(table, rows, width, SUMS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    row, start, ragged, stop = my_stretch(table, rows, width, BLOCK, BLOCKS)
    count = scalar(row + width - 3, tl.int32)  # the last of the row
    for at in range(start, ragged, BLOCK):
        _add(row, count, at, stop, SUMS, PARTS, BLOCK, True)
    for at in range(ragged, stop, BLOCK):
        _add(row, count, at, stop, SUMS, PARTS, BLOCK, False)
