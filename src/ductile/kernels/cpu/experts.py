"""The C kernel that runs all of a rank's experts in one call. It supports only SwiGLU experts."""

import itertools
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from ductile.kernels.cpu.native.library import call, integers
from ductile.kernels.cpu.native.matmul import in_use
from ductile.kernels.cpu.native.operands import Operand
from ductile.kernels.experts import ExpertGroups, ExpertsKernel, ExpertStack, Gate, GradientBuffers
from ductile.kernels.projection import Weight

_TILE_ROWS = 8  # The C matmul computes this many rows at once, and needs no other padding.

_Span = tuple[int, int, int]  # a group's expert, first row and row count


def row_multiple(rows: Tensor) -> int:
    """This ignores autocast, so that forward and backward get the same answer."""
    return _TILE_ROWS if rows.dtype == torch.bfloat16 and in_use() else NotImplemented


def experts_kernel(experts: ExpertStack) -> ExpertsKernel | None:
    if experts.gate != Gate() or experts.dtype != torch.bfloat16 or not in_use():
        return None
    matrices = [matrix for weight in (experts.up, experts.down) if (matrix := _matrix(weight))]
    return _Kernel((experts.up, experts.down), matrices) if len(matrices) == 2 else None


def _matrix(weight: Weight) -> Operand | None:
    adapter, *others = weight.adapters or (None,)
    if weight.bias is not None or others or (adapter and (adapter.outputs is not None or adapter.dropout)):
        return None
    if any(tensor is not None and tensor.dtype != torch.bfloat16 for tensor in _floating(weight)):
        return None
    values = weight.nf4() if weight.values is None else weight.matrix()
    if values is None:
        return None
    return Operand(values, adapter.a, adapter.b, adapter.scale) if adapter else Operand(values)


def _floating(weight: Weight) -> tuple[Tensor | None, ...]:
    """The floating-point base weight, LoRA A and LoRA B. Each may be None."""
    return weight.values, *((weight.adapters[0].a, weight.adapters[0].b) if weight.adapters else (None, None))


class _Kernel:
    def __init__(self, weights: Sequence[Weight], matrices: Sequence[Operand]) -> None:
        self._weights, self._matrices = weights, matrices

    def forward(self, tokens: Tensor, groups: ExpertGroups) -> Tensor:
        (gate_up, down), count = self._matrices, len(groups.places)
        if count and tokens.shape[1] != gate_up.shape[1]:
            raise RuntimeError(f"tokens of width {tokens.shape[1]} do not fit experts of {gate_up.shape}")
        self._tokens, self._groups, self._starts = tokens.contiguous(), groups, groups.starts.tolist()
        self._saved = tokens.new_empty(count * (gate_up.shape[0] + gate_up.rank + down.rank))
        results = tokens.new_empty(count, tokens.shape[1])
        results.index_fill_(0, groups.places[self._starts[-1] :], torch.nan)
        self._call("experts", self._spans(range(groups.sources)), {}, results)
        return results

    def backward(self, d_results: Tensor, gradients: GradientBuffers, *, adding: bool, idle: Collection[int]) -> Tensor:
        groups, d_rows = self._groups, torch.empty_like(d_results)  # An idle rank's rows stay unset, and it drops them.
        sources = [source for source in range(groups.sources) if groups.merged or source not in idle]
        if groups.merged and idle:
            self._zero_idle_rows(idle, d_rows)
        floating = {weight: buffer for weight, buffer in gradients.items() if isinstance(buffer, Tensor)}
        if not adding:
            self._write(sources, floating, d_results, d_rows)
        elif all(weight in floating and floating[weight].dtype == torch.float32 for weight in gradients):
            self._call("experts_backward", self._spans(sources), floating, d_results, d_rows)
        else:  # The kernel adds in fp32 only.
            parts = {weight: weight.new_empty(weight.shape) for weight in gradients}
            for source in sources[:1] if groups.merged else sources:
                self._write([source], parts, d_results, d_rows)
                for weight, sums in gradients.items():
                    sums.add_(parts[weight])
        return d_rows

    def _write(self, sources: Sequence[int], gradients: Mapping[Tensor, Tensor], *rows: Tensor) -> None:
        self._call("experts_backward", spans := self._spans(sources), gradients, *rows)
        visited = {expert for expert, _, _ in spans}
        for stack in gradients.values():
            for expert in set(range(len(stack))) - visited:
                stack[expert].zero_()

    def _spans(self, sources: Sequence[int]) -> list[_Span]:
        """The non-empty groups of these sources, in order. A merged group always covers all sources."""
        starts, step = self._starts, self._groups.sources
        parts = [(0, step)] if self._groups.merged else [(source, source + 1) for source in sources]
        return [
            (expert, starts[at + first], count)
            for expert, at in enumerate(range(0, len(starts) - 1, step))
            for first, last in parts
            if (count := starts[at + last] - starts[at + first])
        ]

    def _zero_idle_rows(self, idle: Collection[int], scratch: Tensor) -> None:
        """Rerun the merged groups that hold an idle rank's rows, with zeros in their place, since 0 x NaN is NaN."""
        tainted = set()
        for group, (first, last) in enumerate(itertools.pairwise(self._starts)):
            expert, source = divmod(group, self._groups.sources)
            if source in idle and first < last:
                self._groups.tokens[first:last] = -1
                tainted.add(expert)
        self._call("experts", [span for span in self._spans(()) if span[0] in tainted], {}, scratch)

    def _call(self, name: str, spans: Sequence[_Span], gradients: Mapping[Tensor, Tensor], *rows: Tensor) -> None:
        if spans:
            matrices = [
                matrix.as_struct([None if tensor is None else gradients.get(tensor) for tensor in _floating(weight)])
                for matrix, weight in zip(self._matrices, self._weights, strict=True)
            ]
            where = integers(*itertools.chain.from_iterable(spans)), len(spans)
            call(name, *matrices, *where, self._tokens, self._groups.tokens, self._groups.places, self._saved, *rows)
