"""Gradient norms that cannot depend on where the pieces are cut.

A floating sum changes with its order. So each square is turned into an integer, against the largest magnitude in its
whole tensor, and the integers are added exactly. An element loses less than 2**-54 of the largest square.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ductile.kernels.cpu.library import call
from ductile.kernels.cpu.state import are_flat
from ductile.layout.chunks import chunks
from ductile.transport.group import Group

_BITS = 28  # scaled magnitudes are below 2**28, so that a block of squares is below 2**62
_BLOCK = 64
_LOW_BITS = 31


def largest_magnitudes(pieces: Sequence[Tensor], group: Group) -> list[float]:
    """Collective. For each logical tensor; infinite if it holds a NaN."""
    if not pieces:
        return []
    ends = [torch.stack(torch.aminmax(piece)) if piece.numel() else piece.new_zeros(2) for piece in pieces]
    largest = torch.stack([pair.double() for pair in ends]).abs().nan_to_num(math.inf, math.inf).amax(dim=1)
    return group.all_reduce(largest, dist.ReduceOp.MAX).tolist()


def tensor_norms(pieces: Sequence[Tensor], group: Group) -> list[float]:
    """Collective. The Euclidean norm of each logical tensor; infinite if it holds an infinity or a NaN."""
    if not pieces:
        return []
    largest = largest_magnitudes(pieces, group)
    sums = torch.zeros(len(pieces), 2, dtype=torch.int64, device=pieces[0].device)
    shifts = []
    for piece, magnitude, total in zip(pieces, largest, sums, strict=True):
        wide = piece.dtype == torch.float64
        shifts.append(min(_BITS - math.frexp(magnitude)[1], 1023 if wide else 127))  # the factor itself must be finite
        if 0 < magnitude < math.inf and are_flat([piece]):
            call("sum_squares", piece, piece.numel(), 2.0 ** shifts[-1], total)
        elif 0 < magnitude < math.inf:
            for (part,) in chunks(piece):
                scaled = (part if wide else part.float()) * 2.0 ** shifts[-1]
                squares = scaled.mul_(scaled).to(torch.int64)
                if rest := len(squares) % _BLOCK:
                    squares = torch.nn.functional.pad(squares, (0, _BLOCK - rest))
                blocks = squares.view(-1, _BLOCK).sum(dim=1)
                total += torch.stack([blocks >> _LOW_BITS, blocks & (2**_LOW_BITS - 1)]).sum(dim=1)
    halves = group.all_reduce(sums, dist.ReduceOp.SUM).tolist()
    return [
        math.sqrt((high << _LOW_BITS) + low) * 2.0**-shift if magnitude < math.inf else math.inf
        for (high, low), shift, magnitude in zip(halves, shifts, largest, strict=True)
    ]
