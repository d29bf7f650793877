"""Optimizer updates on a CPU. AdamW uses torch's fused kernel. Muon's C kernels match the plain forms' bits."""

from collections.abc import Sequence

import torch
from torch.optim.adamw import adamw as torch_adamw

from ductile.kernels import updates
from ductile.kernels.cpu.native.library import call
from ductile.kernels.cpu.state import are_flat
from ductile.kernels.updates import AdamWPiece, AdamWRule, MomentumPiece, UpdatePiece, cautiously, scale
from ductile.layout.chunks import chunks

# Keeps the bits: the fused kernel rounds differently in its scalar tail, so it gets only whole vectors.
_VECTOR = 64


def adamw(pieces: Sequence[AdamWPiece], rule: AdamWRule) -> None:
    for piece in pieces:
        scale(piece.gradient, piece.factor)
        _fused_adamw(piece, rule)
        if piece.copy is not None:
            piece.copy.copy_(piece.weight)


def _fused_adamw(piece: AdamWPiece, rule: AdamWRule) -> None:
    tensors = [piece.weight, piece.gradient.to(piece.weight.dtype), piece.mean, piece.square]
    tensors += [] if piece.largest_square is None else [piece.largest_square]
    length = len(piece.weight)
    body = length - length % _VECTOR
    tail = [torch.nn.functional.pad(t[body:], (0, -length % _VECTOR)) for t in tensors if body < length]
    cautious = rule.cautious and piece.decay > 0
    bodies = tuple(t[:body] for t in tensors)
    parts = [*(chunks(*bodies) if cautious or not body else [bodies]), *([tuple(tail)] if tail else [])]
    for weights, gradients, mean, square, *largest in parts:
        shrink = weights.float() * (rule.lr * piece.decay) if cautious else None
        torch_adamw(
            [weights],
            [gradients],
            [mean],
            [square],
            largest,
            [weights.new_full((), piece.clock - 1, dtype=torch.float32)],
            fused=True,
            amsgrad=bool(largest),
            beta1=rule.betas[0],
            beta2=rule.betas[1],
            lr=rule.lr,
            weight_decay=0.0 if cautious else piece.decay,
            eps=rule.eps,
            maximize=False,
        )
        if shrink is not None:
            weights.sub_(cautiously(shrink, mean))
    for tensor, padded in zip(tensors, tail, strict=False):
        tensor[body:] = padded[: length - body]


def move_momentum(pieces: Sequence[MomentumPiece], beta: float, nesterov: float | None) -> None:
    for piece in pieces:
        momentum, gradient, out, factor, gain = piece
        if are_flat([momentum, gradient], [out]):
            scale(gradient, factor)
            call("muon_direction", momentum, gradient, out, len(out), beta, gain, nesterov or 0.0, nesterov is not None)
        else:
            updates.move_momentum.plain([piece], beta, nesterov)


def apply_updates(pieces: Sequence[UpdatePiece], cautious: bool) -> None:
    for piece in pieces:
        weight, update, copy, rate, decay = piece
        if not (decay and cautious) and are_flat([weight], [update]):
            call("muon_apply", weight, update, len(weight), 1 - decay, rate)
            if copy is not None:
                copy.copy_(weight)
        else:
            updates.apply_updates.plain([piece], cautious)
