"""The split layers' forward passes, and the collectives between the ranks that share a microbatch.

Outside those layers the ranks hold equal activations, and so get equal gradients. Their all-reduces add in rank order,
so that the activations stay equal in every bit.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ductile.internals import own_parameters
from ductile.nn.projection import Projection
from ductile.parallel.tensor.split import COLUMNS, ON_SLICES, ROTARY_KEY, ROWS, TensorSplit, projection_of
from ductile.transport.group import Group


class TensorRanks:
    """The differentiable collectives between the ranks that share a microbatch."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._last: tuple[Tensor, Tensor] | None = None

    def install(self, split: TensorSplit) -> None:
        """Make each split module compute only this rank's slice."""
        for module, style in split.styles.items():
            if style == ROTARY_KEY:
                module.register_forward_hook(functools.partial(self._share_rotary_key, split.rotary_width))
            elif style != ON_SLICES:
                projection = projection_of(module)
                size = (projection.outputs if style in COLUMNS else projection.inputs) // self.group.world
                projection = replace(projection, part=(int(style in ROWS), self.group.rank * size, size))
                forward = self._columns if style in COLUMNS else self._rows
                plain = replace(projection, bias=None) if style in ROWS else projection
                module.forward = functools.partial(forward, module, plain, style)

    def visit(self, visit: Callable[[Tensor, Tensor, int], Tensor], tokens: Tensor, chosen: Tensor) -> Tensor:
        """Call the experts' `visit`. Experts are not sliced, so each tensor rank sends them a share of the tokens."""
        count, group = len(tokens), self.group
        mine = self._slice(chosen, 0)
        results = visit(
            _WithAdjoint.apply(tokens, lambda t: self._slice(t, 0), lambda d: self._join(d, 0, count)), mine, group.rank
        )
        return _WithAdjoint.apply(results, lambda r: self._join(r, 0, count), lambda d: self._slice(d, 0))

    def _columns(self, module: Any, projection: Projection, style: str, x: Tensor) -> Tensor:
        # The query, key and value projections share one input, so its gradient is all-reduced only once.
        if self._last is None or self._last[0] is not x or not self._last[1].requires_grad:
            self._last = x, _WithAdjoint.apply(x, Tensor.detach, self._sum)
        out = _apply(module, projection, self._last[1])
        if style == "colwise":
            return out
        return _WithAdjoint.apply(out, lambda t: self._join(t, -1, projection.outputs), lambda d: self._slice(d, -1))

    def _rows(self, module: Any, projection: Projection, style: str, x: Tensor) -> Tensor:
        self._last = None
        if style != "rowwise":
            x = _WithAdjoint.apply(x, lambda t: self._slice(t, -1), lambda d: self._join(d, -1, projection.inputs))
        out = _WithAdjoint.apply(_apply(module, projection, x), self._sum, Tensor.detach)
        return out if module.bias is None else out + module.bias

    def _share_rotary_key(self, width: int, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        """Latent attention gives this part of the key to every head, without a sliced layer in between."""
        latent, rotary = output.split([output.shape[-1] - width, width], dim=-1)
        return torch.cat([latent, _WithAdjoint.apply(rotary, Tensor.detach, self._sum)], dim=-1)

    def _sum(self, tensor: Tensor) -> Tensor:
        return self.group.sum_in_order(tensor.reshape(-1)).view(tensor.shape).detach()

    def _slice(self, tensor: Tensor, dim: int) -> Tensor:
        size = -(-tensor.shape[dim] // self.group.world)
        start = min(self.group.rank * size, tensor.shape[dim])
        return tensor.narrow(dim, start, min(size, tensor.shape[dim] - start)).clone(
            memory_format=torch.contiguous_format
        )

    def _join(self, part: Tensor, dim: int, total: int) -> Tensor:
        part, size = part.movedim(dim, 0), -(-total // self.group.world)
        padded = F.pad(part, (0, 0) * (part.ndim - 1) + (0, size - len(part)))
        rows = self.group.all_gather(padded.reshape(-1)).wait().view(size * self.group.world, *part.shape[1:])
        return rows[:total].movedim(0, dim).contiguous().detach()


def _apply(module: Any, projection: Projection, x: Tensor) -> Tensor:
    out = projection(own_parameters(module), x.reshape(-1, x.shape[-1]), module.training)
    return out.view(*x.shape[:-1], out.shape[-1])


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
