"""Multi-tensor elementwise optimizer updates. All the tensors of one piece have the same length.

Keeps the bits: the plain forms use only multiplications, additions, divisions and square roots that are each rounded
once. A fused multiply-add, as in `alpha=`, `lerp` and CUDA's fused AdamW, may be used in a kernel's vector loop and not
in its tail. The GPU kernels match the plain forms bit for bit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ductile.kernels.choice import Operation
from ductile.layout.chunks import chunks


class AdamWPiece(NamedTuple):
    weight: Tensor
    gradient: Tensor
    mean: Tensor
    square: Tensor
    largest_square: Tensor | None  # for AMSGrad
    copy: Tensor | None  # the 16-bit copy of an fp32 master weight, which is updated too
    factor: float  # The gradient is first scaled in place by this clipping factor.
    clock: int  # the step count for bias correction, from 1
    decay: float


@dataclass(frozen=True)
class AdamWRule:
    lr: float
    betas: tuple[float, float]
    eps: float
    cautious: bool

    def corrections(self, clock: int) -> tuple[float, float]:
        """The bias-corrected step size, and the bias correction for the second moment's square root."""
        return self.lr / (1 - self.betas[0] ** clock), 1 / math.sqrt(1 - self.betas[1] ** clock)


class MomentumPiece(NamedTuple):
    momentum: Tensor
    gradient: Tensor
    direction: Tensor
    factor: float  # The gradient is first scaled in place by this clipping factor.
    gain: float  # the gradient's coefficient in the momentum


class UpdatePiece(NamedTuple):
    weight: Tensor
    update: Tensor
    copy: Tensor | None  # the 16-bit copy of an fp32 master weight, which is updated too
    rate: float
    decay: float  # weight decay times the learning rate


@Operation
def adamw(pieces: Sequence[AdamWPiece], rule: AdamWRule) -> None:
    """One AdamW step, computed in fp32 whatever the stored dtypes are."""
    first, second = rule.betas
    for piece in pieces:
        scale(piece.gradient, piece.factor)
        step_size, correction = rule.corrections(piece.clock)
        for stored in chunks(*(tensor for tensor in piece[:5] if isinstance(tensor, Tensor))):
            weight, gradient, mean, square, *largest = wide = [tensor.float() for tensor in stored]
            mean.mul_(first).add_(gradient * (1 - first))
            square.mul_(second).add_((gradient * gradient).mul_(1 - second))
            root = _root(torch.maximum(largest[0], square, out=largest[0]) if largest else square)
            change = (mean / root.mul_(correction).add_(rule.eps)).mul_(step_size)
            shrink = weight * (rule.lr * piece.decay)
            weight.sub_(change.add_(cautiously(shrink, mean) if rule.cautious else shrink))
            for tensor, values in zip(stored, wide, strict=True):
                if values is not tensor and values is not gradient:
                    tensor.copy_(values)
        if piece.copy is not None:
            piece.copy.copy_(piece.weight)


@Operation
def move_momentum(pieces: Sequence[MomentumPiece], beta: float, nesterov: float | None) -> None:
    """Set momentum = beta x momentum + gain x gradient, and write Muon's direction.

    The direction is the momentum itself, or with `nesterov` it is beta x momentum + nesterov x gradient.
    """
    for piece in pieces:
        scale(piece.gradient, piece.factor)
        for stored, gradient, direction in chunks(piece.momentum, piece.gradient, piece.direction):
            gradient = gradient.float()
            added = gradient if piece.gain == 1 else gradient * piece.gain
            momentum = stored.float().mul_(beta).add_(added)
            if momentum is not stored:
                stored.copy_(momentum)
            if nesterov is not None:
                momentum = (momentum * beta).add_(added if nesterov == piece.gain else gradient * nesterov)
            direction.copy_(momentum)


@Operation
def apply_updates(pieces: Sequence[UpdatePiece], cautious: bool) -> None:
    """weight = (1 - decay) x weight - rate x update."""
    for piece in pieces:
        for stored, direction in chunks(piece.weight, piece.update):
            values = stored.float()
            if piece.decay and cautious:
                values.sub_(cautiously(values * piece.decay, direction))
            elif piece.decay:
                values.mul_(1 - piece.decay)
            values.sub_(direction.to(torch.float32, copy=True).mul_(piece.rate))
            if values is not stored:
                stored.copy_(values)
        if piece.copy is not None:
            piece.copy.copy_(piece.weight)


def scale(gradient: Tensor, factor: float) -> None:
    if factor != 1:
        gradient.mul_(factor)


def cautiously(shrink: Tensor, direction: Tensor) -> Tensor:
    """Cautious weight decay: zero the decay wherever the update, which is -direction, moves a weight away from zero."""
    return shrink.masked_fill_(shrink.sign() * direction.sign() < 0, 0.0)


def _root(values: Tensor) -> Tensor:
    """A correctly rounded square root. torch's fp32 one on a CPU may be off by one ulp."""
    return values.double().sqrt_().float()
