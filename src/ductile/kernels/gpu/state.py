"""Gradient accumulation, clipping and the gradient norm, in one launch per dtype for any number of tensors."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ductile.kernels.gpu.launch import FLOATS, HALF, launch
from ductile.kernels.gpu.tables import Table, are_flat, my_span, over_table, read, scalar, table, tables, widened, write
from ductile.kernels.state import LOW_BITS, SCALED_BITS, Addition, IntegerAddition, largest_shift


def add_in_order(additions: Sequence[Addition]) -> Any:
    if any(sums.dtype not in (torch.float32, torch.float64) for sums, _ in additions):
        return NotImplemented
    works = _tables_of_parts([(sums, parts, []) for sums, parts in additions])
    for work in works or ():
        # Left to itself, ptxas may spill to get down to 32 registers.
        launch(add_parts, work.grid, *work.arguments, *work.types, maxnreg=64, **work.options)
    return NotImplemented if works is None else None


def _tables_of_parts(additions: Sequence[tuple[Tensor, Sequence[Tensor] | Tensor, list[float]]]) -> list[Table] | None:
    """A table for each pair of dtypes, or None if addresses cannot describe these sums, parts and scalars.

    A row has the sums, the parts, the scalars, and last the number of parts.
    """
    kinds = defaultdict(list)
    for sums, parts, scalars in additions:
        if not (len(parts) and sums.numel()):
            continue
        if isinstance(parts, Tensor):
            first, step = parts.data_ptr(), parts.stride(0) * parts.itemsize
            addresses, parts = [first + index * step for index in range(len(parts))], [parts[0]]
        else:
            addresses = [part.data_ptr() for part in parts]
        dtype = parts[0].dtype
        alike = dtype in FLOATS and all(part.dtype == dtype for part in parts) and are_flat([parts])
        if not (alike and sums.is_contiguous() and (sums.numel(), sums.device) == (parts[0].numel(), parts[0].device)):
            return None
        kinds[sums.dtype, dtype].append((sums, addresses, [*scalars, len(addresses)]))
    works = []
    for dtypes, same in kinds.items():
        most = max(len(addresses) for _, addresses, _ in same)
        rows = [(sums.numel(), [sums.data_ptr(), *at, *[0] * (most - len(at))], scalars) for sums, at, scalars in same]
        works.append(
            table(same[0][0].device, dtypes, rows, blocks=1)
        )  # Short tensors with many parts need many programs.
    return works


@triton.jit
def _add(row, count, at, stop, SUMS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    total = read(row, at, stop, SUMS, BLOCK, WHOLE)
    for part in tl.range(0, count, loop_unroll_factor=4 if WHOLE else 1):
        total += read(row + 1 + part, at, stop, PARTS, BLOCK, WHOLE).to(SUMS)
    write(row, at, stop, total, SUMS, BLOCK, WHOLE)


@over_table
def add_parts(table, rows, width, SUMS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    row, start, ragged, stop = my_span(table, rows, width, BLOCK, BLOCKS)
    count = scalar(row + width - 3, tl.int32)  # the number of parts, which is the row's last entry
    for at in range(start, ragged, BLOCK):
        _add(row, count, at, stop, SUMS, PARTS, BLOCK, True)
    for at in range(ragged, stop, BLOCK):
        _add(row, count, at, stop, SUMS, PARTS, BLOCK, False)


def add_rounded(additions: Sequence[IntegerAddition]) -> Any:
    works = _tables_of_parts([(sums.integers, parts, [sums.index, sums.factor]) for sums, parts in additions])
    for work in works or ():
        launch(
            add_integers, work.grid, *work.arguments, additions[0][0].peaks, *work.types, maxnreg=128, **work.options
        )
    return NotImplemented if works is None else None


@triton.jit
def to_integers(values, factor):
    """Scale fp32 values by a power of two, and round them to the nearest even int64. What does not fit gives 0."""
    scaled = values * factor
    size = tl.abs(scaled)
    size = tl.where(size < 2.0**23, size + 2.0**23 - 2.0**23, size)  # From 2**23 on, every fp32 is an integer.
    return tl.where(size < 2.0**63, tl.where(scaled < 0, -size, size), 0.0).to(tl.int64)


@triton.jit
def magnitude_bits(values):
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def note_peak(peak, bits):
    tl.atomic_max(peak, tl.minimum(tl.max(bits), 0x7F800000), sem="relaxed")  # A NaN counts as infinite.


@triton.jit
def _add_integers(
    row,
    count,
    factor,
    peak,
    at,
    stop,
    SUMS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
):
    total, largest = read(row, at, stop, SUMS, BLOCK, WHOLE), tl.zeros([BLOCK], tl.int32)
    for part in tl.range(0, count, loop_unroll_factor=2 if WHOLE else 1):
        values = read(row + 1 + part, at, stop, PARTS, BLOCK, WHOLE)
        total, largest = total + to_integers(values, factor), tl.maximum(largest, magnitude_bits(values))
    write(row, at, stop, total, SUMS, BLOCK, WHOLE)
    note_peak(peak, largest)


@over_table
def add_integers(
    table, rows, width, peaks, SUMS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
):
    row, start, ragged, stop = my_span(table, rows, width, BLOCK, BLOCKS)
    peak, factor = peaks + scalar(row + width - 5, tl.int32), scalar(row + width - 4)
    count = scalar(row + width - 3, tl.int32)
    for at in range(start, ragged, BLOCK):
        _add_integers(row, count, factor, peak, at, stop, SUMS, PARTS, BLOCK, True)
    for at in range(ragged, stop, BLOCK):
        _add_integers(row, count, factor, peak, at, stop, SUMS, PARTS, BLOCK, False)


def divide(pieces: Sequence[Tensor], divisor: float) -> Any:
    if not (are_flat(zip(pieces)) and all(piece.dtype not in HALF for piece in pieces)):
        return NotImplemented
    for work in tables(([piece], [divisor]) for piece in pieces):
        launch(divide_or_clamp, work.grid, *work.arguments, *work.types, True, **work.options)
    return None


def clamp(pieces: Sequence[Tensor], limit: float) -> Any:
    if not are_flat(zip(pieces)):
        return NotImplemented
    for work in tables(([piece], [limit]) for piece in pieces):
        launch(divide_or_clamp, work.grid, *work.arguments, *work.types, False, **work.options)
    return None


@triton.jit
def _change(row, at, stop, TYPE: tl.constexpr, DIVIDE: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    values = read(row, at, stop, TYPE, BLOCK, WHOLE)
    by = scalar(row + 1, values.dtype)
    if not DIVIDE:
        values = tl.minimum(tl.maximum(values, -by), by)
    elif TYPE.is_fp64():
        values = values / by
    else:
        values = tl.div_rn(values, by)  # In fp32, `/` is approximate.
    write(row, at, stop, values, TYPE, BLOCK, WHOLE)


@over_table
def divide_or_clamp(
    table, rows, width, TYPE: tl.constexpr, DIVIDE: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
):
    row, start, ragged, stop = my_span(table, rows, width, BLOCK, BLOCKS)
    for at in range(start, ragged, BLOCK):
        _change(row, at, stop, TYPE, DIVIDE, BLOCK, True)
    for at in range(ragged, stop, BLOCK):
        _change(row, at, stop, TYPE, DIVIDE, BLOCK, False)


def largest_magnitudes(pieces: Sequence[Tensor]) -> Any:
    if not are_flat(zip(pieces)):
        return NotImplemented
    bits = pieces[0].new_zeros(len(pieces), dtype=torch.int64)  # fp64 magnitudes sort like their bit patterns.
    for work in tables(([piece], [index]) for index, piece in enumerate(pieces)):
        launch(find_largest, work.grid, *work.arguments, bits, *work.types, **work.options)
    return bits.view(torch.float64)


@triton.jit
def _larger(largest, values):
    return tl.maximum(largest, tl.where(values == values, tl.abs(values), float("inf")))


@over_table
def find_largest(table, rows, width, bits, TYPE: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    row, start, ragged, stop = my_span(table, rows, width, BLOCK, BLOCKS)
    largest = widened(tl.zeros([BLOCK], TYPE))
    for at in range(start, ragged, BLOCK):
        largest = _larger(largest, read(row, at, stop, TYPE, BLOCK, True))
    for at in range(ragged, stop, BLOCK):
        largest = _larger(largest, read(row, at, stop, TYPE, BLOCK, False))
    found = tl.max(largest).to(tl.float64).to(tl.int64, bitcast=True)
    tl.atomic_max(bits + scalar(row + 1, tl.int32), found, sem="relaxed")


def sum_squares(pieces: Sequence[Tensor], largest: Tensor) -> Any:
    if not are_flat(zip(pieces)):
        return NotImplemented
    sums, bits = largest.new_zeros(len(pieces), 2, dtype=torch.int64), largest.contiguous().view(torch.int64)
    for work in tables(([piece], [index, largest_shift(piece.dtype)]) for index, piece in enumerate(pieces)):
        launch(add_squares, work.grid, *work.arguments, bits, sums, *work.types, SCALED_BITS, LOW_BITS, **work.options)
    return sums


@triton.jit
def _squares(values, factor):
    scaled = values * factor.to(values.dtype)
    return (scaled * scaled).to(tl.int64)


@over_table
def add_squares(
    table,
    rows,
    width,
    largest_bits,
    sums,
    TYPE: tl.constexpr,
    SCALED_BITS: tl.constexpr,
    LOW_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    tl.static_assert(BLOCKS <= 1 << (63 - 2 * SCALED_BITS))  # so that a lane's sum fits in int64
    row, start, ragged, stop = my_span(table, rows, width, BLOCK, BLOCKS)
    index = scalar(row + 1, tl.int32)
    exponent = tl.load(largest_bits + index) >> 52
    if exponent < 2047:  # It is finite.
        shift = tl.minimum(SCALED_BITS + 1022 - exponent, scalar(row + 2, tl.int64))
        factor = ((shift + 1023) << 52).to(tl.float64, bitcast=True)
        lanes = tl.zeros([BLOCK], tl.int64)
        for at in range(start, ragged, BLOCK):
            lanes += _squares(read(row, at, stop, TYPE, BLOCK, True), factor)
        for at in range(ragged, stop, BLOCK):
            lanes += _squares(read(row, at, stop, TYPE, BLOCK, False), factor)
        # Keeps the bits: integer atomics give the same sum in any order.
        low = tl.sum(lanes & ((1 << LOW_BITS) - 1))
        tl.atomic_add(sums + 2 * index, tl.sum(lanes >> LOW_BITS) + (low >> LOW_BITS), sem="relaxed")
        tl.atomic_add(sums + 2 * index + 1, low & ((1 << LOW_BITS) - 1), sem="relaxed")
