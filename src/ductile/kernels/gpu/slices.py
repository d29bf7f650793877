"""Copies into and out of a collective's buffer in one launch each, by the two kernels that torch has for FSDP2."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ductile.internals import chunk_and_concatenate
from ductile.kernels.slices import gaps_after


def unpack_slices(rows: Tensor, columns: Sequence[slice], wholes: Sequence[Tensor]) -> None:
    if any(whole.dtype != rows.dtype for whole in wholes):
        return NotImplemented
    outs = []
    for whole, gap in zip(wholes, gaps_after(columns, rows), strict=True):
        outs += [whole, rows.new_empty(len(rows), gap)] if gap else [whole]
    outs = [out for out in outs if out.numel()]
    torch.split_with_sizes_copy(rows, [out.shape[1] for out in outs], dim=1, out=outs)


def pack_slices(rows: Tensor, columns: Sequence[slice], flats: Sequence[Tensor], first: int = 0) -> None:
    """This relies on torch cutting each tensor into one equal slice per row, and padding the last with zeros."""
    ranks, dtypes = len(rows), {flat.dtype for flat in flats if len(flat)} or {rows.dtype}
    parts: list[Tensor | int] = []  # a number stands for that many columns of zeros
    for flat, its_columns, gap in zip(flats, columns, gaps_after(columns, rows), strict=True):
        slots = its_columns.stop - its_columns.start
        if first or len(dtypes) > 1 or not ranks or (len(flat) and -(-len(flat) // ranks) != slots):
            return NotImplemented
        parts += [flat.contiguous(), gap] if len(flat) else [slots + gap]
    zeros = rows.new_zeros(ranks * max(part for part in parts if isinstance(part, int)), dtype=dtypes.pop())
    tensors = [zeros[: ranks * part] if isinstance(part, int) else part for part in parts]
    chunk_and_concatenate([tensor for tensor in tensors if len(tensor)], ranks, rows)
