"""Copies between whole tensors and the buffer of a collective, which has a row for each rank.

A tensor's `columns` say where each rank's slice of it lies in that rank's row. They ascend from 0, and may have gaps.
"""

from collections.abc import Sequence

from torch import Tensor

from ductile.kernels.choice import Operation


@Operation
def unpack_slices(rows: Tensor, columns: Sequence[slice], wholes: Sequence[Tensor]) -> None:
    """Fill each contiguous [ranks, slots] tensor of `wholes` from its columns."""
    for whole, its_columns in zip(wholes, columns, strict=True):
        whole.copy_(rows[:, its_columns])


@Operation
def pack_slices(rows: Tensor, columns: Sequence[slice], flats: Sequence[Tensor], first: int = 0) -> None:
    """Fill the rows, which are those of the ranks from `first` on. Gaps, and slots past a tensor's end, get zeros."""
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
