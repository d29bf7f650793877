"""What the kernels' autograd functions share."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """`once_differentiable`, at no cost where no graph is being made."""
    guarded = once_differentiable(backward)
    return lambda ctx, *d_outs: (guarded if torch.is_grad_enabled() else backward)(ctx, *d_outs)
