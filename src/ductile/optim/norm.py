"""Gradient norms that do not depend on where the pieces are cut.

A floating sum changes with its order. So each square is scaled by the largest magnitude in its whole tensor and
truncated to an integer, and the integers are added exactly. An element loses less than 2**-54 of the largest square.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ductile.kernels import state
from ductile.transport.device import download
from ductile.transport.group import Group

NormParts = tuple[Tensor, Tensor]
"""For some pieces: the largest magnitudes of their logical tensors, and this rank's sums of squares."""


def largest_magnitudes(pieces: Sequence[Tensor], group: Group) -> list[float]:
    """Collective. The largest absolute value in each logical tensor; infinite if it holds a NaN.

    The pieces may be on different devices.
    """
    if not pieces:
        return []
    mine = torch.cat([state.largest_magnitudes([piece]).to(group.device) for piece in pieces])
    return download(group.all_reduce(mine, dist.ReduceOp.MAX)).tolist()


def tensor_norms(pieces: Sequence[Tensor], group: Group) -> list[float]:
    """Collective. The Euclidean norm of each logical tensor; infinite if it holds an infinity or a NaN."""
    return norms_from([norm_parts(pieces, group)] if pieces else [], [piece.dtype for piece in pieces], group)


def norm_parts(pieces: Sequence[Tensor], group: Group) -> NormParts:
    """Collective. The half of `tensor_norms` that reads the pieces. It makes no host sync."""
    largest = group.all_reduce(state.largest_magnitudes(pieces), dist.ReduceOp.MAX)
    return largest, state.sum_squares(pieces, largest)


def norms_from(parts: Sequence[NormParts], dtypes: Sequence[torch.dtype], group: Group) -> list[float]:
    """Collective. The other half, for the parts of any number of calls, whose pieces had these dtypes."""
    if not parts:
        return []
    largest, sums = map(torch.cat, zip(*parts, strict=True)) if parts[1:] else parts[0]
    sums = group.all_reduce(sums, dist.ReduceOp.SUM)
    bits, halves = download(torch.cat([largest.view(torch.int64), sums.flatten()])).tensor_split([len(dtypes)])
    return [
        math.sqrt((high << state.LOW_BITS) + low) * 2.0 ** -state.shift_of(magnitude, dtype)
        if magnitude < math.inf
        else math.inf
        for dtype, magnitude, (high, low) in zip(
            dtypes, bits.view(torch.float64).tolist(), halves.view(-1, 2).tolist(), strict=True
        )
    ]
