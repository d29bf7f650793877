"""Cross-entropy by the C kernel, which allocates no temporaries."""

import torch
from torch import Tensor

from ductile.kernels.cpu.native.library import call, takes


def cross_entropy(logits: Tensor, labels: Tensor, factors: Tensor | None) -> Tensor:
    rows = len(logits)
    if not (takes(logits) and labels.dtype == torch.int64 and 0 <= labels.min() <= labels.max() < logits.shape[1]):
        return NotImplemented
    losses = logits.new_empty(rows, dtype=torch.float32)
    wide = None if factors is None else factors.float().expand(rows).contiguous()
    call("cross_entropy", logits, labels.expand(rows).contiguous(), wide, losses, *logits.shape)
    return losses
