"""Tensor parallelism: the ranks that share a microbatch each compute a slice of its wide layers.

Outside those layers they hold equal activations, and so get equal gradients. Their all-reduces add in rank order,
so that the activations stay equal in every bit.
"""

import fnmatch
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ductile.errors import InputError
from ductile.internals import own_parameters
from ductile.nn.experts import routing_of
from ductile.nn.projection import Projection, projections_of
from ductile.transport.group import Group

# These are the styles in transformers' tensor-parallel plans.
_COLUMNS, _ROWS = ("colwise", "colwise_gather_output"), ("rowwise", "rowwise_split_input")
_ON_SLICES, _ROTARY_KEY = "replicated_with_grad_allreduce", "mla_kv_a_proj"
_LEFT_WHOLE = ("replicate", "embedding_rowwise", "embedding_colwise")
# Some models' own plans omit a module that works on slices, or split an input that a module needs whole.
_ALWAYS_ON_SLICES = ("act_fn", "q_norm", "k_norm", "q_layernorm", "k_layernorm", "query_layernorm", "key_layernorm")
_NEEDS_THE_WHOLE = ("activation_sparsity", "dt_proj")


@dataclass(frozen=True, eq=False)
class TensorSplit:
    """How tensor parallelism divides a model."""

    styles: dict[nn.Module, str]
    dims: dict[Tensor, int]  # for each sliced parameter, the dim along which it is sliced
    partial: set[Tensor]  # the unsliced parameters whose gradient is a sum over the tensor ranks
    rotary_width: int


def plan_split(
    root: Any, units: Sequence[nn.Module], degree: int, plan: Mapping[str, str] | None = None
) -> TensorSplit:
    """Apply `plan`, or by default the model's own plan inside its units. A degree that does not fit is refused."""
    if degree == 1:
        return TensorSplit({}, {}, set(), 0)
    styles = _styles(root, units, plan)
    if degree not in (degrees := _degrees(root, styles)):
        raise InputError(
            f"the tensor degree (layout.tensor) is {degree}, and must divide the model's heads, its key-value heads "
            f"and the widths that are split: {', '.join(map(str, degrees))}"
        )
    dims, partial = dict[Tensor, int](), set[Tensor]()
    for module, style in styles.items():
        if style == _ON_SLICES:
            partial.update(module.parameters())
        elif style != _ROTARY_KEY:
            projection, dim = _projection(module), 0 if style in _COLUMNS else 1
            names = {"weight": dim} | ({"bias": 0} if dim == 0 else {})
            for a, b in map(projection.names_of, projection.adapters):
                names[(b, a)[dim]] = dim
                partial.add(module.get_parameter((a, b)[dim]))
            dims |= {p: names[name] for name, p in module.named_parameters() if name in names}
    return TensorSplit(styles, dims, partial, _setting(root, "qk_rope_head_dim"))


def valid_degrees(root: Any, units: Sequence[nn.Module]) -> list[int]:
    """The tensor degrees that the model's own plan allows."""
    try:
        return _degrees(root, _styles(root, units, None))
    except InputError:
        return [1]


def _setting(root: Any, key: str) -> int:
    """A number in a transformers model's config. It is 0 if there is none, or if it differs by layer."""
    with suppress(Exception):
        return int(getattr(root.config.get_text_config(), key))
    return 0


def _styles(root: Any, units: Sequence[nn.Module], plan: Mapping[str, str] | None) -> dict[nn.Module, str]:
    modules = dict(root.named_modules())
    inside = {module for unit in units for module in unit.modules()}
    styles = {}
    for pattern, style in (plan or getattr(root, "tp_plan", None) or {}).items():
        names = [name for name in fnmatch.filter(modules, pattern) if name.count(".") == pattern.count(".")]
        if plan and not names:
            raise InputError(f"the tensor plan's {pattern} matches no module")
        for name, module in ((name, modules[name]) for name in names):
            if style in _LEFT_WHOLE or routing_of(module) or not (plan or module in inside):
                continue
            linear = isinstance(module, nn.Linear) and (type(module) is nn.Linear or projections_of(module))
            if style not in (_ON_SLICES, _ROTARY_KEY) and not (linear and style in (*_COLUMNS, *_ROWS)):
                raise InputError(
                    f"the tensor degree must be 1: the plan splits {name} as {style}, which is not supported"
                )
            styles[module] = style
    for name, block in () if plan else modules.items():
        if "colwise" in map(styles.get, block.children()):
            for mark in (mark for mark in _NEEDS_THE_WHOLE if getattr(block, mark, None)):
                raise InputError(f"the tensor degree must be 1: the {mark} of {name} needs what the plan splits")
            styles |= {child: _ON_SLICES for key, child in block.named_children() if key in _ALWAYS_ON_SLICES}
    if not any(style in _COLUMNS + _ROWS for style in styles.values()):
        raise InputError("the tensor degree must be 1: the model has no tensor-parallel plan that splits its layers")
    return styles


def _degrees(root: Any, styles: Mapping[nn.Module, str]) -> list[int]:
    sizes = []
    for name, module in root.named_modules():
        if (style := styles.get(module)) in _COLUMNS + _ROWS:
            sizes.append(module.out_features if style in _COLUMNS else module.in_features)
        if style == "colwise" and ("attn" in name or "attention" in name):
            sizes += [_setting(root, key) for key in ("num_attention_heads", "num_key_value_heads")]
        parent, _, attribute = name.rpartition(".")
        head = getattr(root.get_submodule(parent), "head_dim", None)
        if style == "colwise" and attribute in ("q_proj", "k_proj", "v_proj") and head:
            sizes.append(module.out_features // head)
    common = math.gcd(*sizes)
    return [degree for degree in range(1, common + 1) if common % degree == 0]


def _projection(linear: Any) -> Projection:
    found = projections_of(linear).get("weight")
    return found or Projection("weight", linear.out_features, linear.in_features, linear.weight.dtype, bias="bias")


class TensorRanks:
    """The differentiable collectives between the ranks that share a microbatch."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._last: tuple[Tensor, Tensor] | None = None

    def install(self, split: TensorSplit) -> None:
        """Make each split module compute only this rank's slice."""
        for module, style in split.styles.items():
            if style == _ROTARY_KEY:
                module.register_forward_hook(functools.partial(self._share_rotary_key, split.rotary_width))
            elif style != _ON_SLICES:
                projection = _projection(module)
                size = (projection.outputs if style in _COLUMNS else projection.inputs) // self.group.world
                projection = replace(projection, part=(int(style in _ROWS), self.group.rank * size, size))
                forward = self._columns if style in _COLUMNS else self._rows
                plain = replace(projection, bias=None) if style in _ROWS else projection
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
