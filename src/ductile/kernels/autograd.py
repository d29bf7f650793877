"""A decorator for the kernels' autograd functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Like `once_differentiable`, but without its overhead when backward is not building a graph."""
    guarded = once_differentiable(backward)
    return lambda ctx, *d_outs: (guarded if torch.is_grad_enabled() else backward)(ctx, *d_outs)
