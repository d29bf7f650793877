"""Running linear layers through our matmul kernel. Siblings that share an input, such as Q, K and V, run together."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ductile.internals import has_hooks, own_children, write_count
from ductile.kernels.attention import without_fast_attention
from ductile.kernels.linears import linear, linears


def use_our_linear(module: nn.Linear) -> None:
    vars(module)["forward"] = functools.partial(_linear, module)


def is_our_linear(module: Any) -> bool:
    """Whether the layer runs through our kernel. Quantisation, LoRA and tensor parallelism each take it over."""
    return type(module) is nn.Linear and getattr(module.forward, "func", None) in (_linear, _sibling)


def was_hooked(module: nn.Module) -> bool:
    """True once the module has been seen with a hook, so that activation checkpointing recomputes by the same path."""
    if has_hooks(module):
        vars(module)["_hooked"] = True
    return "_hooked" in vars(module)


def join_siblings(parent: nn.Module, names: Sequence[str]) -> None:
    """Make the first of these layers to be called compute all their outputs, for use if they get the same input."""
    siblings: list[Any] = [own_children(parent).get(name) for name in names]
    if not all(map(is_our_linear, siblings)):
        return
    inner, ready = parent.forward, dict[nn.Module, Any]()
    for sibling in siblings:
        vars(sibling)["forward"] = functools.partial(_sibling, sibling, siblings, ready)

    @functools.wraps(inner)
    def forward(*args: Any, **kwargs: Any) -> Any:
        ready[parent] = None
        try:
            return inner(*args, **kwargs)
        finally:
            ready.clear()

    vars(parent)["forward"] = forward


def _linear(module: nn.Linear, input: Tensor) -> Tensor:
    if type(module) is not nn.Linear:  # The layer was quantised or given an adapter later.
        return type(module).forward(module, input)
    return without_fast_attention(linear, input, module.weight, module.bias)


def _sibling(module: nn.Linear, siblings: Sequence[Any], ready: dict[nn.Module, Any], input: Tensor) -> Tensor:
    if len(ready) == 1 and all(map(is_our_linear, siblings)):  # the first call in this forward of the parent
        without_fast_attention(_compute, siblings, ready, input)
    if found := ready.get(module):
        (operands, state, out), ready[module] = found, None
        same = all(a is b for a, b in zip(operands, (input, module.weight, module.bias), strict=True))
        if same and state == without_fast_attention(_state_of, input):
            return out
    return _linear(module, input)


def _compute(siblings: Sequence[Any], ready: dict[nn.Module, Any], input: Tensor) -> None:
    layers = [(sibling.weight, sibling.bias) for sibling in siblings]
    if not input.is_inference() and (outs := linears.kernel(input, layers)) is not NotImplemented:
        for sibling, layer, out in zip(siblings, layers, outs, strict=True):
            ready[sibling] = (input, *layer), _state_of(input), out


def _state_of(input: Tensor) -> tuple[int, bool]:
    return write_count(input), torch.is_grad_enabled()
