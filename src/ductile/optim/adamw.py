"""AdamW on flat pieces, through torch's fused kernel."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ductile.layout.chunks import chunks
from ductile.state.options import AdamW

# Keeps the bits: the CPU kernel rounds differently in its scalar tail, so it gets only whole vectors.
_VECTOR = 64


def adamw_update(
    weight: Tensor, gradient: Tensor, state: Mapping[str, Tensor], clock: int, options: AdamW, lr: float, decay: float
) -> None:
    """Make update number `clock`, counted from 1. All the tensors have one length."""
    kinds = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if options.amsgrad else [])]
    tensors = [weight, gradient.to(weight.dtype), *(state[kind] for kind in kinds)]
    body = len(weight) - len(weight) % _VECTOR if weight.device.type == "cpu" else len(weight)
    tail = [torch.nn.functional.pad(t[body:], (0, -len(weight) % _VECTOR)) for t in tensors if body < len(weight)]
    cautious = options.cautious and decay > 0
    bodies = tuple(t[:body] for t in tensors)
    parts = [*(chunks(*bodies) if cautious or not body else [bodies]), *([tuple(tail)] if tail else [])]
    for weights, gradients, mean, square, *largest in parts:
        shrink = weights.float() * (lr * decay) if cautious else None
        adamw(
            [weights],
            [gradients],
            [mean],
            [square],
            largest,
            [torch.full((), clock - 1, dtype=torch.float32, device=weight.device)],
            fused=True,
            amsgrad=options.amsgrad,
            beta1=options.betas[0],
            beta2=options.betas[1],
            lr=lr,
            weight_decay=0.0 if cautious else decay,
            eps=options.eps,
            maximize=False,
        )
        if shrink is not None:
            weights.sub_(cautiously(shrink, mean))
    for tensor, padded in zip(tensors, tail, strict=False):
        tensor[body:] = padded[: len(weight) - body]


def cautiously(shrink: Tensor, direction: Tensor) -> Tensor:
    """Keep the decay only where the update, which is against `direction`, does not move the weight away from zero."""
    return shrink.masked_fill_(shrink.sign() * direction.sign() < 0, 0.0)
