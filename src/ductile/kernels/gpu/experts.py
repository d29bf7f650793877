"""All of a rank's experts by grouped matmuls: three launches forward and five backward, and no host sync.

The first matmul gathers its tokens and the second scatters its results, so no row is copied just to be sorted. Backward
keeps the tokens, the first matmul's result, and the narrow rows between each adapter's A and B.
"""

import functools
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from ductile.kernels.experts import ExpertGroups, ExpertsKernel, ExpertStack
from ductile.kernels.gpu.grouped.forward import matmul
from ductile.kernels.gpu.grouped.gradient import gradient
from ductile.kernels.gpu.grouped.rows import dropped, gated, gated_backward
from ductile.kernels.gpu.grouped.tiling import Indexed
from ductile.kernels.gpu.launch import FLOATS
from ductile.kernels.projection import Factors, Weight
from ductile.transport.device import upload


def experts_kernel(experts: ExpertStack) -> ExpertsKernel | None:
    """It takes no notice of autocast, which a rank that only serves the others is not inside."""
    weights = experts.up, experts.down
    if any(t is not None and t.dtype != experts.dtype for w in weights for t in (w.values, w.bias)):
        return None
    if any(f.a.dtype != f.b.dtype or f.a.dtype not in FLOATS for w in weights for f in w.adapters):
        return None
    return _Kernel(experts) if experts.dtype in FLOATS else None


class _Kernel:
    def __init__(self, experts: ExpertStack) -> None:
        self._experts = experts
        self._narrow: dict[Factors, Tensor] = {}

    def forward(self, tokens: Tensor, groups: ExpertGroups) -> Tensor:
        up, down, count = self._experts.up, self._experts.down, len(groups.places)
        self._groups, self._tokens = groups, Indexed(tokens.contiguous(), groups.tokens)
        results = tokens.new_empty(count, tokens.shape[1])
        if count:
            if not tokens.shape[1] == up.inputs == down.outputs:
                raise RuntimeError(f"tokens of width {tokens.shape[1]} do not fit experts of {(up.outputs, up.inputs)}")
            self._hidden = self._project(Indexed(tokens.new_empty(count, up.outputs)), self._tokens, up)
            self._project(Indexed(results, groups.places), Indexed(gated(self._hidden, self._experts.gate)), down)
        return results

    def backward(
        self, d_results: Tensor, gradients: Mapping[Tensor, Tensor], *, adding: bool, idle: Collection[int]
    ) -> Tensor:
        up, down, groups = self._experts.up, self._experts.down, self._groups
        if not len(d_results) or len(idle) == groups.sources:  # An idle rank drops its rows' gradients.
            for room in () if adding else gradients.values():
                room.zero_()
            return torch.empty_like(d_results)
        self._gradients, self._adding, self._stops = gradients, adding, _stops(groups, idle)
        d_out = Indexed(d_results.contiguous(), groups.places)
        d_gated = Indexed(d_results.new_empty(len(d_results), down.inputs))
        d_narrow = self._project_back(d_gated, d_out, down)
        middle, d_hidden = map(Indexed, gated_backward(self._hidden, d_gated.values, self._experts.gate))
        del self._hidden, d_gated
        self._learn(down, middle, d_out, d_narrow)
        del middle
        d_rows = Indexed(d_results.new_empty(d_results.shape), groups.places)
        self._learn(up, self._tokens, d_hidden, self._project_back(d_rows, d_hidden, up))
        return d_rows.values

    def _project(self, out: Indexed, x: Indexed, weight: Weight) -> Tensor:
        """All adapters' terms are added before the product is rounded. One makes the matmul a little deeper, and any
        others are summed in fp32 first."""
        groups, low_rank, added = self._groups, None, None
        for adapter in weight.adapters:
            narrow = self._narrow[adapter] = self._narrowed(self._input_of(adapter, x), adapter.a, adapter)
            if low_rank is None and adapter.outputs is None and narrow.dtype == out.values.dtype:
                low_rank = narrow, adapter.b
            else:
                added = narrow.new_zeros(len(narrow), weight.outputs, dtype=torch.float32) if added is None else added
                part = _part(added, adapter)
                matmul(Indexed(part), Indexed(narrow), adapter.b, groups, added=part)
        return matmul(out, x, weight.matrix(), groups, bias=weight.bias, low_rank=low_rank, added=added)

    def _project_back(self, d_x: Indexed, d_out: Indexed, weight: Weight) -> list[Tensor]:
        """Writes `d_x`, and gives the gradient of each adapter's A x."""
        groups, low_rank, added, d_narrows = self._groups, None, None, []
        for adapter in weight.adapters:
            d_narrow = self._narrowed(Indexed(_part(d_out.values, adapter), d_out.index), adapter.b.mT, adapter)
            d_narrows.append(d_narrow)
            if low_rank is None and not adapter.dropout and d_narrow.dtype == d_x.values.dtype:
                low_rank = d_narrow, adapter.a.mT
            else:
                room = d_narrow.new_empty(len(d_narrow), weight.inputs, dtype=torch.float32)
                term = Indexed(matmul(Indexed(room), Indexed(d_narrow), adapter.a.mT, groups))
                room = self._input_of(adapter, term, torch.float32).values
                added = room if added is None else added.add_(room)
        matmul(d_x, d_out, weight.matrix().mT, groups, low_rank=low_rank, added=added)
        return d_narrows

    def _learn(self, weight: Weight, x: Indexed, d_out: Indexed, d_narrows: list[Tensor]) -> None:
        for trained, left, right in self._gradient_operands(weight, x, d_out, d_narrows):
            out = self._gradients[trained]
            out = out if out.ndim == 3 else out[..., None]
            gradient(out, left, right, self._groups, self._stops, trained.dtype, self._adding)

    def _gradient_operands(
        self, weight: Weight, x: Indexed, d_out: Indexed, d_narrows: list[Tensor]
    ) -> Iterator[tuple[Tensor, Indexed, Indexed]]:
        """Each trained tensor, with the two sets of rows whose product is its gradient."""
        if weight.values is not None and weight.values in self._gradients:
            yield (weight.values, x, d_out) if weight.transposed else (weight.values, d_out, x)
        if weight.bias is not None and weight.bias in self._gradients:
            yield weight.bias, d_out, Indexed(weight.bias.new_ones(len(self._groups.places), 1))
        for adapter, d_narrow in zip(weight.adapters, d_narrows, strict=True):
            if adapter.a in self._gradients:
                yield adapter.a, Indexed(d_narrow), self._input_of(adapter, x)
            if adapter.b in self._gradients:
                yield adapter.b, Indexed(_part(d_out.values, adapter), d_out.index), Indexed(self._narrow[adapter])

    def _narrowed(self, x: Indexed, factor: Tensor, adapter: Factors) -> Tensor:
        out = factor.new_empty(len(self._groups.places), factor.shape[1])
        return matmul(Indexed(out), x, factor, self._groups, scale=adapter.scale)

    def _input_of(self, adapter: Factors, x: Indexed, dtype: torch.dtype | None = None) -> Indexed:
        """After the adapter's dropout. Backward draws the same mask again, so none is kept."""
        if not adapter.dropout:
            return x
        stream = [*self._experts.up.adapters, *self._experts.down.adapters].index(adapter)
        return Indexed(dropped(x, self._seeds, stream, adapter.dropout, dtype or adapter.a.dtype))

    @functools.cached_property
    def _seeds(self) -> Tensor:
        return self._groups.seeds()


def _part(outputs: Tensor, adapter: Factors) -> Tensor:
    return outputs if adapter.outputs is None else outputs[:, adapter.outputs]


def _stops(groups: ExpertGroups, idle: Collection[int]) -> Tensor | None:
    """An idle source's groups end where they start, so that its rows are never read: they may hold NaN."""
    if not idle:
        return None
    is_idle = upload(torch.tensor([source in idle for source in range(groups.sources)]), groups.starts.device)
    starts, stops = (edges.view(-1, groups.sources) for edges in (groups.starts[:-1], groups.starts[1:]))
    return starts.where(is_idle, stops)
