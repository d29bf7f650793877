"""Copying between the pieces of two layouts. Loading, resuming, resharding, import and export all use this."""

from collections.abc import Callable

import torch
from torch import Tensor

from ductile.layout.overlap import overlaps
from ductile.layout.piece import Box, Span

Read = Callable[[int, Tensor], None]
"""`read(offset, out)` fills the flat tensor `out` with a span's elements from `offset` on."""

Fill = Callable[[str, Span, Tensor], None]
"""`fill(name, span, out)` writes that span of the named logical tensor to the first slots of the flat `out`."""


def copy_overlap(source: Span, values: Tensor | Read, target: Span, out: Tensor) -> None:
    """Copy the elements that both spans hold from the flat `values` to the flat `out`, and touch nothing else."""
    for there, here in overlaps(source, target):
        if isinstance(values, Tensor):
            part = values[there.offset : there.offset + there.extent].contiguous()
        elif there.dense and here.dense:
            values(there.offset, out[here.offset : here.offset + here.extent])
            continue
        else:
            part = out.new_empty(there.extent)
            values(there.offset, part)
        here.of(out).copy_(part.as_strided(there.size, there.strides))


def copy_from_whole(whole: Tensor, target: Span, out: Tensor) -> None:
    """Copy a span of a whole tensor to the first slots of the flat `out`."""
    with torch.no_grad():
        copy_overlap(Span.of(Box.whole(tuple(whole.shape))), whole.reshape(-1), target, out)
