"""The output head fused with a weighted cross-entropy, so that only one chunk of logits is in memory at a time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.linears import linear
from ductile.kernels.loss import cross_entropy, rows_at_once
from ductile.kernels.matmul import matmul

Transform = Callable[[Tensor], Tensor]

IGNORED = -100
"""The label of a position that the loss ignores."""

_MIN_CHUNK_ROWS = 512


def cross_entropy_sum(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The unfused reference: sum(weight x cross-entropy), in fp32."""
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

    The gradients are computed during forward. `scale` is the expected gradient of the result, such as a loss scale:
    applying it this early keeps small fp16 gradients from underflowing. Backward corrects for any other value.
    """
    wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (hidden, weight, bias)]
    return _HeadLoss.apply(hidden, weight, bias, labels, weights, transform, scale, wanted)


def chunk_rows(targets: int, width: int, device: torch.device) -> int:
    """The number of rows in a chunk of logits, chosen so that a chunk is about as large as the head's weight gradient.

    With several chunks, that gradient is accumulated in an fp32 buffer, so up to four chunks need as much memory as one
    large one. A GPU, where each pass over that buffer is costly, therefore runs up to four as one.
    """
    rows = max(width, _MIN_CHUNK_ROWS)
    return targets if device.type != "cpu" and rows < targets <= 4 * rows else rows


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
        step = chunk_rows(len(hidden), width, hidden.device)
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        d_hidden = torch.empty_like(hidden) if wanted[0] else None
        d_bias = hidden.new_zeros(vocabulary, dtype=torch.float32) if wanted[2] else None
        d_weight = None
        for start in range(0, max(len(hidden), 1), step):
            chunk = slice(start, start + step)
            logits = linear(hidden[chunk], weight, bias)
            factors = weights[chunk] * scale if any(wanted) else None
            losses[chunk] = _losses_then_gradient(logits, labels[chunk], factors, transform)
            if d_hidden is not None:
                matmul(logits, weight, out=d_hidden[chunk])
            if d_bias is not None:
                d_bias += logits.sum(dim=0, dtype=torch.float32)
            if wanted[1]:
                part = matmul(logits.T, hidden[chunk])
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
    if transform is None:
        return cross_entropy(logits, labels, factors)
    losses, step = logits.new_empty(len(logits), dtype=torch.float32), rows_at_once(logits)
    for rows in (slice(start, start + step) for start in range(0, len(logits), step)):
        with torch.set_grad_enabled(factors is not None):
            final = transform(raw := logits[rows].detach().requires_grad_())
        gradient = final.detach().clone(memory_format=torch.contiguous_format)
        losses[rows] = cross_entropy(gradient, labels[rows], None if factors is None else factors[rows])
        if factors is not None:
            logits[rows] = torch.autograd.grad(final, raw, gradient)[0]
    return losses
