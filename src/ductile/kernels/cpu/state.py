"""The CPU back end of `kernels.state`. It matches the plain forms bit for bit, so ranks may even mix the two."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ductile.kernels import state
from ductile.kernels.cpu.native.library import CallQueue, integers, takes

_KINDS = torch.bfloat16, torch.float16, torch.float32  # as in sums.c


def are_flat(fp32: Sequence[Tensor], bf16: Sequence[Tensor] = ()) -> bool:
    """Whether these fp32 and bf16 tensors are contiguous and of one shape, as the elementwise C kernels need."""
    alike = all(tensor.shape == fp32[0].shape and tensor.is_contiguous() for tensor in (*fp32, *bf16))
    return alike and takes(*fp32, dtype=torch.float32) and takes(*bf16)


def add_in_order(additions: Sequence[state.Addition]) -> None:
    calls = CallQueue()
    for sums, parts in additions:
        if are_flat([sums], parts := [*parts]):
            for first, second in itertools.zip_longest(parts[::2], parts[1::2]):
                calls.add("add_in_order", sums, first, second, sums.numel())
        else:
            state.add_in_order.plain([(sums, parts)])
    calls.run()


def add_rounded(additions: Sequence[state.IntegerAddition]) -> None:
    calls = CallQueue()
    for sums, parts in additions:
        total, parts = sums.integers, [*parts]
        flat = all(tensor.shape == total.shape and tensor.is_contiguous() for tensor in (total, *parts))
        if parts and flat and (dtype := parts[0].dtype) in _KINDS and takes(*parts, dtype=dtype):
            addresses, peak = integers(*(part.data_ptr() for part in parts)), sums.peaks[sums.index]
            calls.add("add_rounded", total, addresses, len(parts), _KINDS.index(dtype), len(total), sums.factor, peak)
        else:
            state.add_rounded.plain([(sums, parts)])
    calls.run()


def sum_squares(pieces: Sequence[Tensor], largest: Tensor) -> Tensor:
    sums, calls, others = largest.new_zeros(len(pieces), 2, dtype=torch.int64), CallQueue(), []
    for index, (piece, magnitude) in enumerate(zip(pieces, largest.tolist(), strict=True)):
        if 0 < magnitude < math.inf and are_flat([piece]):
            calls.add("sum_squares", piece, piece.numel(), 2.0 ** state.shift_of(magnitude, piece.dtype), sums[index])
        elif 0 < magnitude < math.inf:
            others.append(index)
    calls.run()
    if others:
        sums[others] = state.sum_squares.plain([pieces[index] for index in others], largest[others])
    return sums
