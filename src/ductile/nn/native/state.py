"""Passes over flat tensors that have kernels. The bits are those of the torch code, so ranks may even mix the two."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ductile.layout.chunks import chunks
from ductile.nn.native.library import call, takes


def are_flat(wide: Sequence[Tensor], narrow: Sequence[Tensor] = ()) -> bool:
    """Whether kernels can take these fp32 and bf16 tensors, element by element."""
    alike = all(tensor.shape == wide[0].shape and tensor.is_contiguous() for tensor in (*wide, *narrow))
    return alike and takes(*wide, dtype=torch.float32) and takes(*narrow)


def add_in_order(sums: Tensor, parts: Sequence[Tensor]) -> None:
    """Keeps the bits: one addition for each part, in order, as a single process makes them."""
    if are_flat([sums], parts):
        for index in range(0, len(parts), 2):
            call("add_in_order", sums, parts[index], parts[index + 1] if index + 1 < len(parts) else None, len(sums))
        return
    for total, *additions in chunks(sums, *parts):
        for addition in additions:
            total.add_(addition)
