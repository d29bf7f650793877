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


def largest_magnitudes(pieces: Sequence[Tensor], group: Group) -> list[float]:
    """Collective. The largest absolute value in each logical tensor; infinite if it holds a NaN."""
    return download(_largest(pieces, group)).tolist() if pieces else []


def tensor_norms(pieces: Sequence[Tensor], group: Group) -> list[float]:
    """Collective. The Euclidean norm of each logical tensor; infinite if it holds an infinity or a NaN."""
    if not pieces:
        return []
    largest = _largest(pieces, group)
    sums = group.all_reduce(state.sum_squares(pieces, largest), dist.ReduceOp.SUM)
    bits, halves = download(torch.cat([largest.view(torch.int64), sums.flatten()])).tensor_split([len(pieces)])
    return [
        math.sqrt((high << state.LOW_BITS) + low) * 2.0 ** -state.shift_of(magnitude, piece.dtype)
        if magnitude < math.inf
        else math.inf
        for piece, magnitude, (high, low) in zip(
            pieces, bits.view(torch.float64).tolist(), halves.view(-1, 2).tolist(), strict=True
        )
    ]


def _largest(pieces: Sequence[Tensor], group: Group) -> Tensor:
    return group.all_reduce(state.largest_magnitudes(pieces), dist.ReduceOp.MAX)
