"""What the kernels' autograd functions share: a decorator for backward, and a way to mark their costly results."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

R = TypeVar("R")


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Like `once_differentiable`, but without its overhead when backward is not building a graph."""
    guarded = once_differentiable(backward)
    return lambda ctx, *d_outs: (guarded if torch.is_grad_enabled() else backward)(ctx, *d_outs)


class Keeper(Protocol):
    """Holds a unit's costly results from its forward pass, and hands them back when the unit is recomputed."""

    def keep(self, compute: Callable[..., R], arguments: tuple[Any, ...], random: bool, collective: bool) -> R: ...

    def adding_to(self, out: Tensor) -> AbstractContextManager[None]: ...


keeper: ContextVar[Keeper | None] = ContextVar("keeper", default=None)
"""Set while a unit runs under `recompute="selective"`."""


def kept(compute: Callable[..., R], *arguments: Any, random: bool = False, collective: bool = False) -> R:
    """`compute(*arguments)`, which selective recompute does not repeat. Use it in an autograd function's forward.

    `compute` runs matmuls or attention, and returns new tensors. With `random`, it draws from the generator of its
    first argument's device. With `collective`, other ranks rely on its not being repeated.
    """
    active = keeper.get()
    return compute(*arguments) if active is None else active.keep(compute, arguments, random, collective)


def adding_to(out: Tensor) -> AbstractContextManager[None]:
    """Around code that only adds a product to a matmul's result, which nothing has read yet.

    Selective recompute then keeps the sum, instead of both of its terms.
    """
    active = keeper.get()
    return nullcontext() if active is None else active.adding_to(out)
