"""Causal attention under a `Band` mask. No implementation saves anything quadratic in the length for backward.

Queries, keys and values are [rows, heads, length, width], with any strides, and the result is [rows, length, heads,
width]. Keys and values may have fewer heads than queries, and values may have another width. `sinks` holds one extra
logit per head, which is counted in each softmax's denominator.

On a CPU, only context ranks call `attend`. Elsewhere `with_fast_attention` intercepts a layer's calls of torch's SDPA.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.attention_band import Band
from ductile.kernels.autograd import first_order, kept
from ductile.kernels.choice import Operation
from ductile.kernels.cpu.sdpa import banded_attention, with_fast_attention, without_fast_attention
from ductile.transport.device import generator_of

__all__ = ["Band", "Options", "attend", "with_fast_attention", "without_fast_attention"]

_BLOCK = 256


@dataclass(frozen=True)
class Options:
    scale: float
    softcap: float | None = None  # Scores become softcap x tanh(score / softcap).
    dropout: float = 0.0
    exact: bool = True  # If false, the bits of the gradients may differ from run to run.


def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, band: Band, options: Options) -> Tensor:
    """Run the fastest kernel that has passed its trial and supports these arguments."""
    plain_softmax = sinks is None and not options.softcap and not options.dropout
    if query.is_cpu and plain_softmax and (out := banded_attention(query, key, value, band, options.scale)) is not None:
        return out
    return flash_attention_3(query, key, value, sinks, band, options)


@Operation
def flash_attention_3(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, band: Band, options: Options
) -> Tensor:
    """Each library is a separate operation, so that it has its own trial and checkpoints record its name."""
    return cudnn_attention(query, key, value, sinks, band, options)


@Operation
def cudnn_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, band: Band, options: Options
) -> Tensor:
    return attention(query, key, value, sinks, band, options)


@Operation
def attention(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, band: Band, options: Options) -> Tensor:
    fused = query.itemsize == 2 and query.shape[3] == value.shape[3] <= 256  # what torch's FlashAttention takes
    if fused and band.is_causal and sinks is None and not options.softcap:
        return F.scaled_dot_product_attention(
            query, key, value, dropout_p=options.dropout, is_causal=True, scale=options.scale, enable_gqa=True
        ).transpose(1, 2)
    return _InBlocks.apply(query, key, value, sinks, band, options)


class _InBlocks(torch.autograd.Function):
    """Attention for one block of queries at a time. Backward recomputes each block with the same dropout mask."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, band: Band, options: Options
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks)
        ctx.band, ctx.options = band, options
        ctx.random = generator_of(query.device).get_state() if options.dropout else None
        return kept(_each_block, query, key, value, sinks, band, options, random=bool(options.dropout))

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [tensor for tensor in ctx.saved_tensors if tensor is not None]
        sums = [torch.zeros_like(t, dtype=torch.promote_types(t.dtype, torch.float32)) for t in inputs]
        if ctx.random is not None:
            generator = generator_of(d_out.device)
            present = generator.get_state()
            generator.set_state(ctx.random)
        for queries, keys in _blocks(ctx.band):
            places = [(..., span, slice(None)) for span in (queries, keys, keys)] + [(...,)]
            parts = [tensor[place].detach().requires_grad_() for tensor, place in zip(inputs, places, strict=False)]
            with torch.enable_grad():
                out = _block(ctx.band.mask(queries, keys), ctx.options, *parts)
            terms = torch.autograd.grad(out, parts, d_out[:, queries].to(out.dtype))
            for total, place, term in zip(sums, places, terms, strict=False):
                total[place].add_(term)
        if ctx.random is not None:
            generator.set_state(present)
        return *(total.to(t.dtype) for total, t in zip(sums, inputs, strict=True)), *[None] * (6 - len(inputs))


def _each_block(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, band: Band, options: Options
) -> Tensor:
    rows, heads, length, _ = query.shape
    out = query.new_empty(rows, length, heads, value.shape[3])
    for queries, keys in _blocks(band):
        parts = query[:, :, queries], key[:, :, keys], value[:, :, keys]
        out[:, queries] = _block(band.mask(queries, keys), options, *parts, sinks)
    return out


def _blocks(band: Band) -> Iterator[tuple[slice, slice]]:
    length = band.limits.shape[1]
    for start in range(0, length, _BLOCK):
        queries = slice(start, min(start + _BLOCK, length))
        yield queries, band.keys_of(queries)


def _block(
    mask: Tensor, options: Options, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None
) -> Tensor:
    rows, heads, count, _ = query.shape
    grouped = rows, key.shape[1], heads // key.shape[1] * count  # The heads that share a key head make one matrix.
    scores = (query.reshape(*grouped, query.shape[3]) @ key.mT).view(rows, heads, count, key.shape[2])
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)) * options.scale
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype).view(heads, 1, 1).expand(rows, heads, count, 1)], dim=3)
    weights = F.dropout(scores.softmax(dim=3)[..., : key.shape[2]].to(value.dtype), options.dropout)
    return (weights.reshape(*grouped, key.shape[2]) @ value).view(rows, heads, count, value.shape[3]).transpose(1, 2)
