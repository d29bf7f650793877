"""The ranks that share a microbatch's tokens, and how they put their results together."""

import functools
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ductile.errors import InputError
from ductile.layout.context import TokenSlice
from ductile.layout.grid import Grid
from ductile.nn.seeds import derive_seed
from ductile.transport.device import seed_generators
from ductile.transport.group import Group

CONTEXT_HOOK = "_ductile_context_hook"
"""A module's optional `hook(module, degree)`, which refuses a model whose rows cannot be sliced."""

_MARK = "_ductile_slices"


@dataclass(frozen=True, eq=False)
class Slices:
    """One microbatch's rows, divided among the ranks of `group`. The methods that return tensors are collective."""

    group: Group
    mine: TokenSlice

    def gather(self, values: Tensor) -> Tensor:
        """Every rank's tensor of one shape, stacked. It is differentiable."""
        return _Gather.apply(values, self.group)

    def total(self, values: Tensor) -> Tensor:
        """The sum of every rank's tensor, with the same bits on each. It is differentiable."""
        if values.is_floating_point():
            return functools.reduce(torch.add, self.gather(values).unbind())
        return self.group.all_reduce(values.clone(), dist.ReduceOp.SUM)

    @contextmanager
    def own_randomness(self, module: nn.Module) -> Iterator[None]:
        """Give each slice its own dropout masks. Once the module returns, the ranks draw the same numbers again."""
        seed = int(torch.randint(2**62, (), device="cpu"))
        seed_generators(derive_seed("slice", seed, self.group.rank))
        with module.register_forward_hook(lambda *_: seed_generators(derive_seed("after", seed)), always_call=True):
            yield

    def mark(self, attention_mask: Tensor) -> None:
        """Make a call of the model that is given this mask known as a call on a slice."""
        setattr(attention_mask, _MARK, self)

    @staticmethod
    def of_call(keywords: Mapping[str, Any]) -> "Slices | None":
        """The slices of a call of the model with these keyword arguments, or None if it is given whole rows."""
        return getattr(keywords.get("attention_mask"), _MARK, None)


def require_sliceable_module(module: nn.Module, grid: Grid) -> None:
    """Refuse a context degree above 1 for a module that is known not to work with it."""
    if grid.context == 1:
        return
    if not hasattr(getattr(module, "config", None), "get_text_config"):
        raise InputError(
            f"the context degree must be 1: heads are exchanged in transformers' attention interface, and a "
            f"{type(module).__name__} is no transformers model"
        )
    if hook := vars(module).get(CONTEXT_HOOK):
        hook(module, grid.context)


def check_calls(module: nn.Module, group: Group) -> None:
    """Warn about the first trained call of the module that the context ranks in `group` do not slice."""

    @functools.cache
    def warn_once() -> None:
        logging.getLogger("ductile").warning(
            "The model was called directly, so each context rank runs the whole microbatch. The gradients are right, "
            "but no memory or time is saved. Call it through ductile.CausalLoss or ductile.LanguageModel."
        )

    def check(_: nn.Module, args: Any, keywords: Mapping[str, Any]) -> None:
        if Slices.of_call(keywords) is None and torch.is_grad_enabled() and group.rank == 0:
            warn_once()

    if group.world > 1:
        module.register_forward_pre_hook(check, with_kwargs=True)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.all_gather(values.detach().contiguous().view(-1)).wait().view(group.world, *values.shape).detach()

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None]:
        # Keeps the bits: a reduce-scatter would add in an order of the backend's.
        return functools.reduce(torch.add, ctx.group.all_to_all(gradients.contiguous()).wait().unbind()), None
