"""Passes over flat tensors that have kernels. The bits are those of the torch code, so ranks may even mix the two."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ductile.kernels import state
from ductile.kernels.cpu.library import Calls, takes


def are_flat(wide: Sequence[Tensor], narrow: Sequence[Tensor] = ()) -> bool:
    """Whether kernels can take these fp32 and bf16 tensors, element by element."""
    alike = all(tensor.shape == wide[0].shape and tensor.is_contiguous() for tensor in (*wide, *narrow))
    return alike and takes(*wide, dtype=torch.float32) and takes(*narrow)


def add_in_order(additions: Sequence[state.Addition]) -> None:
    calls = Calls()
    for sums, parts in additions:
        if are_flat([sums], parts := [*parts]):
            for first, second in itertools.zip_longest(parts[::2], parts[1::2]):
                calls.add("add_in_order", sums, first, second, sums.numel())
        else:
            state.add_in_order.plain([(sums, parts)])
    calls.run()
