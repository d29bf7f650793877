"""The optimizers' passes over many flat tensors at once. The tensors of one entry have one length.

Keeps the bits: the plain forms use only products, sums, quotients and roots that are each rounded once. A fused
multiply-add, as in `alpha=`, `lerp` and CUDA's fused AdamW, may be in a kernel's vector loop and not in its tail.
A GPU's kernels give the very bits of the plain forms.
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
    copy: Tensor | None  # gets the new weight, in 16 bits
    factor: float  # The gradient is first multiplied by this, in place.
    clock: int  # the number of this update, from 1
    decay: float


@dataclass(frozen=True)
class AdamWRule:
    lr: float
    betas: tuple[float, float]
    eps: float
    cautious: bool

    def corrections(self, clock: int) -> tuple[float, float]:
        """The step size, and the factor of the second moment's root, with their bias corrections."""
        return self.lr / (1 - self.betas[0] ** clock), 1 / math.sqrt(1 - self.betas[1] ** clock)


class MomentumPiece(NamedTuple):
    momentum: Tensor
    gradient: Tensor
    direction: Tensor
    factor: float  # The gradient is first multiplied by this, in place.
    kept: float  # the gradient's weight in the momentum


class UpdatePiece(NamedTuple):
    weight: Tensor
    update: Tensor
    copy: Tensor | None  # gets the new weight, in 16 bits
    rate: float
    decay: float  # the fraction of the weight that is lost


@Operation
def adamw(pieces: Sequence[AdamWPiece], rule: AdamWRule) -> None:
    """Computed in fp32, whatever the dtypes are."""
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
def move_momentum(pieces: Sequence[MomentumPiece], beta: float, ahead: float | None) -> None:
    """momentum = beta x momentum + kept x gradient. That is the direction too, unless `ahead` asks for Nesterov's:
    beta x momentum + ahead x gradient."""
    for piece in pieces:
        scale(piece.gradient, piece.factor)
        for stored, gradient, direction in chunks(piece.momentum, piece.gradient, piece.direction):
            gradient = gradient.float()
            added = gradient if piece.kept == 1 else gradient * piece.kept
            momentum = stored.float().mul_(beta).add_(added)
            if momentum is not stored:
                stored.copy_(momentum)
            if ahead is not None:
                momentum = (momentum * beta).add_(added if ahead == piece.kept else gradient * ahead)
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
    """Keep the decay only where the update, which is against `direction`, does not move the weight away from zero."""
    return shrink.masked_fill_(shrink.sign() * direction.sign() < 0, 0.0)


def _root(values: Tensor) -> Tensor:
    """Correctly rounded. A CPU's root in fp32 may be off by one place."""
    return values.double().sqrt_().float()
