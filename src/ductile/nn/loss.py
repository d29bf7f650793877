"""The output head and the weighted cross-entropy in one step, which never holds more than a chunk of logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.cpu.library import call, takes
from ductile.kernels.cpu.linears import linear
from ductile.kernels.cpu.products import product

Transform = Callable[[Tensor], Tensor]

IGNORED = -100
"""The label of a position that is no target."""

_MIN_CHUNK_ROWS = 512


def cross_entropy_sum(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The plain form: sum(weight x cross-entropy), in fp32."""
    return (F.cross_entropy(logits.float(), labels, reduction="none") * weights).sum()


def head_cross_entropy_sum(
    hidden: Tensor,  # [targets, width]
    weight: Tensor,  # [vocabulary, width]
    bias: Tensor | None,
    labels: Tensor,
    weights: Tensor,
    transform: Transform | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`cross_entropy_sum(transform(linear(hidden, weight, bias)), labels, weights)`, for an elementwise transform.

    Gradients are computed with the loss. `scale` is the factor that backward is expected to bring; applying it this
    early keeps small fp16 gradients from underflowing. Any other factor is still right.
    """
    wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (hidden, weight, bias)]
    return _HeadLoss.apply(hidden, weight, bias, labels, weights, transform, scale, wanted)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        weights: Tensor,
        transform: Transform | None,
        scale: float,
        wanted: list[bool],
    ) -> Tensor:
        vocabulary, width = weight.shape
        chunk_rows = max(width, _MIN_CHUNK_ROWS)  # so a chunk's logits are about as large as the head's own gradient
        block_rows = max(1, (1 << 18 if hidden.device.type == "cpu" else 1 << 27) // vocabulary)
        if transform is None and takes(hidden):  # The kernel has no temporaries.
            block_rows = chunk_rows
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        d_hidden = torch.empty_like(hidden) if wanted[0] else None
        d_bias = hidden.new_zeros(vocabulary, dtype=torch.float32) if wanted[2] else None
        d_weight = None
        for start in range(0, max(len(hidden), 1), chunk_rows):
            chunk = slice(start, start + chunk_rows)
            logits = linear(hidden[chunk], weight, bias)
            for first in range(0, len(logits), block_rows):
                block = logits[first : first + block_rows]
                rows = slice(start + first, start + first + len(block))
                factors = weights[rows] * scale if any(wanted) else None
                losses[rows] = _losses_then_gradient(block, labels[rows], factors, transform)
            if d_hidden is not None:
                product(logits, weight, out=d_hidden[chunk])
            if d_bias is not None:
                d_bias += logits.sum(dim=0, dtype=torch.float32)
            if wanted[1]:
                part = product(logits.T, hidden[chunk])
                d_weight = part if d_weight is None else d_weight.float().add_(part)
        ctx.scale = scale
        ctx.gradients = [None if g is None else g.to(weight.dtype) for g in (d_hidden, d_weight, d_bias)]
        return (losses * weights).sum()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        factor = d_loss / ctx.scale
        if factor.device.type != "cpu" or factor != 1:
            gradients = [None if gradient is None else gradient.mul_(factor) for gradient in gradients]
        return *gradients, None, None, None, None, None


def _losses_then_gradient(
    logits: Tensor, labels: Tensor, factors: Tensor | None, transform: Transform | None
) -> Tensor:
    """Each row's cross-entropy. With `factors`, the logits are overwritten by the gradient of sum(factor x loss)."""
    raw = final = logits
    if transform is not None:
        with torch.set_grad_enabled(factors is not None):
            raw = logits.detach().requires_grad_()
            final = transform(raw)
    if takes(final) and labels.dtype == torch.int64 and 0 <= labels.min() <= labels.max() < final.shape[1]:
        gradient = final if final is logits else final.detach().clone(memory_format=torch.contiguous_format)
        losses = final.new_empty(len(final), dtype=torch.float32)
        wide = None if factors is None else factors.float().expand(len(final)).contiguous()
        call("cross_entropy", gradient, labels.expand(len(final)).contiguous(), wide, losses, *final.shape)
    else:
        log_probabilities = F.log_softmax(final, dim=1, dtype=torch.float32)
        chosen = log_probabilities.gather(1, labels[:, None])
        losses = -chosen[:, 0]
        if factors is not None:
            gradient = log_probabilities.exp_().scatter_(1, labels[:, None], chosen.expm1()).mul_(factors[:, None])
    if factors is not None and gradient is not logits:
        logits.copy_(gradient if final is raw else torch.autograd.grad(final, raw, gradient.to(final.dtype))[0])
    return losses
