"""The differentiable collectives between the tensor ranks, which share a microbatch.

A tensor that all of them hold is equal on each in every bit, and so is its gradient. Sums therefore add in rank order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.layout.slices import Range, slice_of
from ductile.transport.group import Group


@dataclass(frozen=True, eq=False)
class TensorRanks:
    """Every method is collective, in forward or in backward."""

    group: Group

    def share(self, whole: Tensor) -> Tensor:
        """Pass on a tensor that each rank uses for its own slice of the work. Backward adds the ranks' gradients."""
        return _WithAdjoint.apply(whole, Tensor.detach, self._sum)

    def add(self, term: Tensor) -> Tensor:
        """The sum of the ranks' terms."""
        return _WithAdjoint.apply(term, self._sum, Tensor.detach)

    def take(self, whole: Tensor, dim: int) -> Tensor:
        """This rank's slice along `dim`."""
        length = whole.shape[dim]
        return _WithAdjoint.apply(whole, lambda t: self._slice(t, dim), lambda d: self._join(d, dim, length))

    def join(self, part: Tensor, dim: int, length: int) -> Tensor:
        """The whole tensor, which has this length along `dim`, from the ranks' slices."""
        return _WithAdjoint.apply(part, lambda t: self._join(t, dim, length), lambda d: self._slice(d, dim))

    def stack(self, mine: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dim."""
        return self.join(mine[None], 0, self.group.world)

    def _sum(self, tensor: Tensor) -> Tensor:
        if not tensor.numel():
            return tensor.clone()
        return self.group.sum_in_order(tensor.reshape(-1)).view(tensor.shape).detach()

    def _slice(self, tensor: Tensor, dim: int) -> Tensor:
        mine = tensor.narrow(dim, *slice_of(tensor.shape[dim], self.group.rank, self.group.world))
        return mine.clone(memory_format=torch.contiguous_format)

    def _join(self, part: Tensor, dim: int, length: int) -> Tensor:
        dim, world = dim % part.ndim, self.group.world
        missing = slice_of(length, 0, world)[1] - part.shape[dim]
        padded = F.pad(part, (0, 0) * (part.ndim - 1 - dim) + (0, missing)) if missing else part
        if not padded.numel():
            return part.new_empty(*part.shape[:dim], length, *part.shape[dim + 1 :])
        parts = self.group.all_gather(padded.contiguous().view(-1)).wait().view(world, *padded.shape)
        return torch.cat([parts[r].narrow(dim, 0, slice_of(length, r, world)[1]) for r in range(world)], dim)


def select_ranges(tensor: Tensor, dim: int, ranges: Sequence[Range]) -> Tensor:
    """Some ranges along `dim`, one after the other. A single range is a view."""
    parts = [tensor.narrow(dim, *one) for one in ranges]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


class _WithAdjoint(torch.autograd.Function):
    """Applies one function in forward, and its adjoint to the gradient in backward."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, forward: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.adjoint = adjoint
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(gradient), None, None
