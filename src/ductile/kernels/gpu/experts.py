"""All of a rank's experts by grouped matmuls: three kernel launches forward, five backward, and no host sync.

The first matmul gathers its tokens and the second scatters its results, so no row is copied just to be sorted. Backward
saves the tokens, the first matmul's result, and each adapter's latent, which is the output of its A matrix.
"""

import functools
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from ductile.kernels.experts import ExpertGroups, ExpertsKernel, ExpertStack, GradientBuffers
from ductile.kernels.gpu.grouped.forward import matmul
from ductile.kernels.gpu.grouped.gradient import gradient
from ductile.kernels.gpu.grouped.rows import dropped, gated, gated_backward
from ductile.kernels.gpu.grouped.tiling import Indexed
from ductile.kernels.gpu.launch import FLOATS
from ductile.kernels.projection import Factors, Weight
from ductile.transport.device import upload


def experts_kernel(experts: ExpertStack) -> ExpertsKernel | None:
    """This ignores autocast, because a rank that only runs experts for other ranks is outside it."""
    weights = experts.up, experts.down
    if any(t is not None and t.dtype != experts.dtype for w in weights for t in (w.values, w.bias)):
        return None
    if any(f.a.dtype != f.b.dtype or f.a.dtype not in FLOATS for w in weights for f in w.adapters):
        return None
    return _Kernel(experts) if experts.dtype in FLOATS else None


class _Kernel:
    def __init__(self, experts: ExpertStack) -> None:
        self._experts = experts
        self._latents: dict[Factors, Tensor] = {}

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

    def backward(self, d_results: Tensor, gradients: GradientBuffers, *, adding: bool, idle: Collection[int]) -> Tensor:
        up, down, groups = self._experts.up, self._experts.down, self._groups
        if not len(d_results) or len(idle) == groups.sources:  # An idle rank drops its rows' gradients.
            for buffer in () if adding else gradients.values():
                assert isinstance(buffer, Tensor)
                buffer.zero_()
            return torch.empty_like(d_results)
        self._gradients, self._adding, self._stops = gradients, adding, _stops(groups, idle)
        d_out = Indexed(d_results.contiguous(), groups.places)
        d_gated = Indexed(d_results.new_empty(len(d_results), down.inputs))
        d_latent = self._input_gradient(d_gated, d_out, down)
        middle, d_hidden = map(Indexed, gated_backward(self._hidden, d_gated.values, self._experts.gate))
        del self._hidden, d_gated
        self._weight_gradients(down, middle, d_out, d_latent)
        del middle
        d_rows = Indexed(d_results.new_empty(d_results.shape), groups.places)
        self._weight_gradients(up, self._tokens, d_hidden, self._input_gradient(d_rows, d_hidden, up))
        return d_rows.values

    def _project(self, out: Indexed, x: Indexed, weight: Weight) -> Tensor:
        """One projection, with all adapter terms added before the result is rounded.

        One adapter is fused into the base matmul by extending its reduction. Any others are summed in fp32 first.
        """
        groups, low_rank, added = self._groups, None, None
        for adapter in weight.adapters:
            latent = self._latents[adapter] = self._latent_of(self._dropped(adapter, x), adapter.a, adapter)
            if low_rank is None and adapter.outputs is None and latent.dtype == out.values.dtype:
                low_rank = latent, adapter.b
            else:
                added = latent.new_zeros(len(latent), weight.outputs, dtype=torch.float32) if added is None else added
                part = _part(added, adapter)
                matmul(Indexed(part), Indexed(latent), adapter.b, groups, added=part)
        return matmul(out, x, weight.matrix(), groups, bias=weight.bias, low_rank=low_rank, added=added)

    def _input_gradient(self, d_x: Indexed, d_out: Indexed, weight: Weight) -> list[Tensor]:
        """Write `d_x`, and return the gradient of each adapter's latent."""
        groups, low_rank, added, d_latents = self._groups, None, None, []
        for adapter in weight.adapters:
            d_latent = self._latent_of(Indexed(_part(d_out.values, adapter), d_out.index), adapter.b.mT, adapter)
            d_latents.append(d_latent)
            if low_rank is None and not adapter.dropout and d_latent.dtype == d_x.values.dtype:
                low_rank = d_latent, adapter.a.mT
            else:
                buffer = d_latent.new_empty(len(d_latent), weight.inputs, dtype=torch.float32)
                term = Indexed(matmul(Indexed(buffer), Indexed(d_latent), adapter.a.mT, groups))
                buffer = self._dropped(adapter, term, torch.float32).values
                added = buffer if added is None else added.add_(buffer)
        matmul(d_x, d_out, weight.matrix().mT, groups, low_rank=low_rank, added=added)
        return d_latents

    def _weight_gradients(self, weight: Weight, x: Indexed, d_out: Indexed, d_latents: list[Tensor]) -> None:
        for trained, left, right in self._gradient_operands(weight, x, d_out, d_latents):
            out = self._gradients[trained]
            out = out if trained.ndim == 3 else out[..., None]
            gradient(out, left, right, self._groups, self._stops, trained.dtype, self._adding)

    def _gradient_operands(
        self, weight: Weight, x: Indexed, d_out: Indexed, d_latents: list[Tensor]
    ) -> Iterator[tuple[Tensor, Indexed, Indexed]]:
        """Yield each trained tensor with `left` and `right`, such that its gradient is left.T @ right."""
        if weight.values is not None and weight.values in self._gradients:
            yield (weight.values, x, d_out) if weight.transposed else (weight.values, d_out, x)
        if weight.bias is not None and weight.bias in self._gradients:
            yield weight.bias, d_out, Indexed(weight.bias.new_ones(len(self._groups.places), 1))
        for adapter, d_latent in zip(weight.adapters, d_latents, strict=True):
            if adapter.a in self._gradients:
                yield adapter.a, Indexed(d_latent), self._dropped(adapter, x)
            if adapter.b in self._gradients:
                yield adapter.b, Indexed(_part(d_out.values, adapter), d_out.index), Indexed(self._latents[adapter])

    def _latent_of(self, x: Indexed, factor: Tensor, adapter: Factors) -> Tensor:
        out = factor.new_empty(len(self._groups.places), factor.shape[1])
        return matmul(Indexed(out), x, factor, self._groups, scale=adapter.scale)

    def _dropped(self, adapter: Factors, x: Indexed, dtype: torch.dtype | None = None) -> Indexed:
        """Apply the adapter's dropout. Backward draws the same mask again, so none is saved."""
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
    """Each group's end, with an idle source's groups made empty so that its rows, which may be NaN, are never read."""
    if not idle:
        return None
    is_idle = upload(torch.tensor([source in idle for source in range(groups.sources)]), groups.starts.device)
    starts, stops = (edges.view(-1, groups.sources) for edges in (groups.starts[:-1], groups.starts[1:]))
    return starts.where(is_idle, stops)
