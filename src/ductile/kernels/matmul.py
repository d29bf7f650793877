"""Matmuls outside autograd."""

import torch
from torch import Tensor

from ductile.kernels.choice import Operation


@Operation
def product(
    left: Tensor,
    right: Tensor,
    added: Tensor | None = None,
    *,
    beta: float = 1.0,
    alpha: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """alpha x left right + beta x added. `out` may be `added`."""
    if added is None and alpha == 1:
        return torch.mm(left, right, out=out)
    added, beta = (left.new_empty(()), 0) if added is None else (added, beta)
    return torch.addmm(added, left, right, beta=beta, alpha=alpha, out=out)
