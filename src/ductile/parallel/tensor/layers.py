"""The forward passes of the layers that tensor parallelism splits.

Outside those layers the tensor ranks hold equal activations, and so get equal gradients.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ductile.internals import own_parameters, write_count
from ductile.layout.slices import Slicing, slice_of
from ductile.nn.collectives import TensorRanks, select_ranges
from ductile.nn.projection import projections_of
from ductile.parallel.tensor.split import COLUMNS, GATHERED, ROWS, TensorSplit, projection_of
from ductile.parallel.tensor.whole import show_whole


def install_split(root: nn.Module, split: TensorSplit, ranks: TensorRanks) -> None:
    """Make each split module compute only this rank's slice. The module must still have its own parameters."""
    inputs = _SharedInput(ranks)
    for module in root.modules():
        style, weights = split.styles.get(module), own_parameters(module)
        if style in COLUMNS + ROWS:
            layer = GatheredColumns if style == GATHERED else _Columns if style in COLUMNS else _Rows
            vars(module)["forward"] = layer(module, split, inputs)
        if any(split.styles.get(child) in COLUMNS for child in module.children()):
            module.register_forward_hook(inputs.forget)
        if width := split.shared_tails.get(module):
            module.register_forward_hook(functools.partial(_share_tail, ranks, width))
        if slicing := split.selections.get(module):
            module.register_forward_hook(functools.partial(_select, ranks, slicing))
        vars(module).update(split.settings.get(module, {}))
        sliced = {
            name: p for name, p in weights.items() if p in split.tables or (style == GATHERED and p in split.dims)
        }
        if sliced:
            show_whole(module, {name: (tuple(p.shape), split.dims[p]) for name, p in sliced.items()}, ranks)


def visit_by_shares(
    ranks: TensorRanks, visit: Callable[[Tensor, Tensor, int], Tensor], tokens: Tensor, chosen: Tensor
) -> Tensor:
    """Call the experts' `visit`. Experts are not sliced, so each tensor rank sends them a share of the tokens."""
    mine = chosen.narrow(0, *slice_of(len(chosen), ranks.group.rank, ranks.group.world))
    results = visit(ranks.take(tokens, 0), mine.clone(memory_format=torch.contiguous_format), ranks.group.rank)
    return ranks.join(results, 0, len(tokens))


class _SharedInput:
    """The query, key and value projections have one input, so its gradient is all-reduced only once."""

    def __init__(self, ranks: TensorRanks) -> None:
        self.ranks = ranks
        self._last: tuple[Tensor, int, Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and x.requires_grad):
            return x
        if self._last is None or self._last[0] is not x or self._last[1] != write_count(x):
            self._last = x, write_count(x), self.ranks.share(x)
        return self._last[2]

    def forget(self, *_: object) -> None:
        self._last = None


class _SplitLinear:
    def __init__(self, module: Any, split: TensorSplit, inputs: _SharedInput) -> None:
        self.ranks, self._module, self._inputs = inputs.ranks, module, inputs
        self._style, self._plain, group = split.styles[module], projection_of(module), inputs.ranks.group
        self.outputs, self._by_rows = self._plain.outputs, self._style in ROWS
        parts = (self._plain.inputs,) if self._by_rows else split.fused.get(module, (self.outputs,))
        self._part = int(self._by_rows), Slicing(0, parts).ranges(group.rank, group.world)

    def _project(self, x: Tensor) -> Tensor:
        # The module's projection is read at each call, since it loses its adapters while those are off.
        whole = projections_of(self._module).get("weight", self._plain)
        projection = replace(whole, part=self._part, bias=None if self._by_rows else whole.bias)
        out = projection(own_parameters(self._module), x.reshape(-1, x.shape[-1]), self._module.training)
        return out.view(*x.shape[:-1], out.shape[-1])


class _Columns(_SplitLinear):
    """A layer that returns this rank's slice of its outputs."""

    def own_outputs(self, x: Tensor) -> Tensor:
        return self._project(self._inputs(x))

    def __call__(self, x: Tensor) -> Tensor:
        return self.own_outputs(x)


class GatheredColumns(_Columns):
    """A layer that computes a slice of its outputs, and returns all of them."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.ranks.join(self.own_outputs(x), -1, self.outputs)


class _Rows(_SplitLinear):
    """A layer that reads a slice of its inputs, and adds the ranks' results."""

    def __call__(self, x: Tensor) -> Tensor:
        self._inputs.forget()
        out = self.ranks.add(self._project(x if self._style == "rowwise" else self.ranks.take(x, -1)))
        return out if self._module.bias is None else out + self._module.bias


def _share_tail(ranks: TensorRanks, width: int, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """Latent attention gives the end of this output to every head as a key, without a split layer in between."""
    latent, rotary = output.split([output.shape[-1] - width, width], dim=-1)
    return torch.cat([latent, ranks.share(rotary)], dim=-1)


def _select(ranks: TensorRanks, slicing: Slicing, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    ranges = slicing.ranges(ranks.group.rank, ranks.group.world)
    return select_ranges(ranks.share(output), -1, ranges).clone(memory_format=torch.contiguous_format)
