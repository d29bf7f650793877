"""Multi-tensor operations for gradient accumulation, clipping and the gradient norm.

No two tensors that one call writes may overlap. Each kernel matches its plain form bit for bit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ductile.kernels.choice import Operation
from ductile.layout.chunks import chunks
from ductile.transport.device import upload

SCALED_BITS = 28  # For a norm, magnitudes are scaled to below 2**28, so that a block of squares is below 2**62.
LOW_BITS = 31  # as in cpu/native/state.c
_BLOCK = 64

Addition = tuple[Tensor, Sequence[Tensor] | Tensor]
"""An accumulator and the parts to add to it. The parts may be the rows of one tensor, which has less host overhead."""


@Operation
def add_in_order(additions: Sequence[Addition]) -> None:
    """Add the parts to each accumulator. Keeps the bits: they are added one by one in order, as on a single rank."""
    for sums, parts in additions:
        for total, *chunked in chunks(sums, *parts):
            for part in chunked:
                total.add_(part)


@dataclass(frozen=True, eq=False)
class IntegerSums:
    """Contiguous int64 accumulators for one parameter. It is indexed and added to like a tensor of floating sums."""

    integers: Tensor
    factor: float  # the power of two that scales an addend before it is rounded
    peaks: Tensor  # int32: the fp32 bit pattern of each parameter's largest magnitude in any addend so far
    index: int  # this parameter's place in `peaks`

    @property
    def device(self) -> torch.device:
        return self.integers.device

    def __getitem__(self, key: Any) -> "IntegerSums":
        return replace(self, integers=self.integers[key])

    def add_(self, addend: Tensor) -> None:
        add_rounded([(replace(self, integers=self.integers.view(-1)), [addend.reshape(-1)])])


IntegerAddition = tuple[IntegerSums, Sequence[Tensor] | Tensor]


@Operation
def add_rounded(additions: Sequence[IntegerAddition]) -> None:
    """Add each part, scaled and rounded to the nearest even integer, to flat accumulators that share their `peaks`.

    A value that is not finite, or does not fit in int64, adds 0, and a sum may wrap. The peaks show both, with a NaN
    counted as infinite.
    """
    for sums, parts in additions:
        peak = sums.peaks[sums.index]
        for total, *chunked in chunks(sums.integers, *parts):
            for part in chunked:
                magnitudes = (values := part.float()).abs()
                peak.clamp_(min=magnitudes.amax().nan_to_num(math.inf, math.inf).view(torch.int32))
                fits = magnitudes.mul_(sums.factor) < 2.0**63
                total.add_((values * sums.factor).round_().where(fits, 0.0).long())


@Operation
def divide(pieces: Sequence[Tensor], divisor: float) -> None:
    """Divide in place. The divisor is first rounded to each piece's dtype, which is fp32 or fp64."""
    for piece in pieces:
        piece.div_(piece.new_full((), divisor))  # Given a Python number, CUDA would multiply by the reciprocal.


@Operation
def clamp(pieces: Sequence[Tensor], limit: float) -> None:
    """Clamp in place to [-limit, limit]. The pieces must hold no NaN."""
    for piece in pieces:
        piece.clamp_(-limit, limit)


@Operation
def largest_magnitudes(pieces: Sequence[Tensor]) -> Tensor:
    """Each piece's largest absolute value in fp64: infinite if the piece holds a NaN, and 0 if it is empty."""
    ends = [torch.stack(torch.aminmax(piece)) if piece.numel() else piece.new_zeros(2) for piece in pieces]
    return torch.stack([pair.double() for pair in ends]).abs().nan_to_num(math.inf, math.inf).amax(dim=1)


def shift_of(largest: float, dtype: torch.dtype) -> int:
    """The exponent of the power of two that scales this magnitude to just below 2**SCALED_BITS without overflowing."""
    return min(SCALED_BITS - math.frexp(largest)[1], largest_shift(dtype))


def largest_shift(dtype: torch.dtype) -> int:
    return 1023 if dtype == torch.float64 else 127


@Operation
def sum_squares(pieces: Sequence[Tensor], largest: Tensor) -> Tensor:
    """Each piece's sum of squares as an exact integer, which therefore does not depend on how a tensor is sharded.

    The terms are floor((x * 2**shift)**2), where shift is `shift_of` the full tensor's largest magnitude. The sum is 0
    if that is infinite. The result is [pieces, 2] in int64, and a sum is (first << LOW_BITS) + second.
    """
    sums = torch.zeros(len(pieces), 2, dtype=torch.int64, device=largest.device)
    # This is `shift_of` computed from fp64 bit patterns, which avoids a host sync.
    limits = upload(torch.tensor([largest_shift(piece.dtype) for piece in pieces], device="cpu"), largest.device)
    shifts = (SCALED_BITS + 1022 - (largest.view(torch.int64) >> 52)).minimum(limits)
    for piece, factor, total in zip(pieces, ((shifts + 1023) << 52).view(torch.float64), sums, strict=True):
        for (part,) in chunks(piece):
            scaled = (part if part.dtype == torch.float64 else part.float()) * factor
            squares = scaled.mul_(scaled).to(torch.int64)
            if rest := len(squares) % _BLOCK:
                squares = torch.nn.functional.pad(squares, (0, _BLOCK - rest))
            blocks = squares.view(-1, _BLOCK).sum(dim=1)
            total += torch.stack([blocks >> LOW_BITS, blocks & (2**LOW_BITS - 1)]).sum(dim=1)
    return sums.mul_((largest < math.inf).unsqueeze(1))
