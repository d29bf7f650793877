"""Cross-entropy on a chunk of logits, which are overwritten with their gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.choice import Operation

_BLOCK = 512


def rows_at_once(logits: Tensor) -> int:
    """How many rows torch should process at a time, so that temporaries stay small and fit a CPU's cache."""
    return max(1, (1 << 18 if logits.is_cpu else 1 << 27) // logits.shape[1])


def top_tokens(logits: Tensor) -> Tensor:
    """`logits.argmax(dim=1)`. A CPU's argmax is not vectorised, so there it first finds the best block."""
    vocabulary = logits.shape[1]
    if not logits.is_cpu or vocabulary < 2 * _BLOCK:
        return logits.argmax(dim=1)
    whole = vocabulary // _BLOCK * _BLOCK
    maxima = [logits[:, :whole].unflatten(1, (-1, _BLOCK)).amax(dim=2), logits[:, -_BLOCK:].amax(dim=1, keepdim=True)]
    starts = (torch.cat(maxima, dim=1).argmax(dim=1) * _BLOCK).clamp(max=vocabulary - _BLOCK)
    return starts + logits.gather(1, starts[:, None] + torch.arange(_BLOCK)).argmax(dim=1)


@Operation
def cross_entropy(logits: Tensor, labels: Tensor, factors: Tensor | None) -> Tensor:
    """Return each row's loss in fp32, from contiguous [rows, vocabulary] logits and outside autograd.

    With `factors`, the logits are overwritten by the gradient of sum(factor x loss).
    """
    losses, step = logits.new_empty(len(logits), dtype=torch.float32), rows_at_once(logits)
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        log_probabilities, places = F.log_softmax(logits[rows], dim=1, dtype=torch.float32), labels[rows, None]
        chosen = log_probabilities.gather(1, places)
        losses[rows] = -chosen[:, 0]
        if factors is not None:
            logits[rows] = log_probabilities.exp_().scatter_(1, places, chosen.expm1()).mul_(factors[rows, None])
    return losses
