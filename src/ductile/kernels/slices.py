"""Copies between full tensors and the buffer of an all-gather or reduce-scatter, which has a row for each rank.

A tensor's `columns` are the part of each row that holds that rank's piece of it. They ascend from 0, and may have gaps.
"""

from collections.abc import Sequence

from torch import Tensor

from ductile.kernels.choice import Operation


@Operation
def unpack_slices(rows: Tensor, columns: Sequence[slice], wholes: Sequence[Tensor]) -> None:
    """Copy out of the buffer: fill each contiguous [ranks, slots] tensor of `wholes` from its columns."""
    for whole, its_columns in zip(wholes, columns, strict=True):
        whole.copy_(rows[:, its_columns])


@Operation
def pack_slices(rows: Tensor, columns: Sequence[slice], flats: Sequence[Tensor], first: int = 0) -> None:
    """Copy flat tensors into the buffer, whose first row belongs to rank `first`. Gaps and padding get zeros."""
    for flat, its_columns, gap in zip(flats, columns, gaps_after(columns, rows), strict=True) if len(rows) else ():
        slots = its_columns.stop - its_columns.start
        values = flat[first * slots : (first + len(rows)) * slots]
        full, rest = divmod(len(values), slots) if slots else (0, 0)
        if full < len(rows):
            rows[full:, its_columns].zero_()
        if gap:
            rows[:, its_columns.stop : its_columns.stop + gap].zero_()
        rows[:full, its_columns] = values[: full * slots].view(full, slots)
        if rest:
            rows[full, its_columns][:rest] = values[full * slots :]


def gaps_after(columns: Sequence[slice], rows: Tensor) -> list[int]:
    ends = [*(its_columns.start for its_columns in columns[1:]), rows.shape[1]]
    return [end - its_columns.stop for its_columns, end in zip(columns, ends, strict=True)]
