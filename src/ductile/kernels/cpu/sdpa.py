"""A faster replacement for torch's `scaled_dot_product_attention` (SDPA) on CPUs with bf16 instructions.

There, plain bf16 matmuls beat torch's fused kernel. Each block of queries meets only the keys up to its end. As in the
fused kernel, nothing quadratic in the length is saved, and backward recomputes the probabilities. The C kernel, where
it is available, takes half the time, and also skips keys in other documents or outside a sliding window.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ductile.internals import (
    cpu_has_avx512_bf16,
    only_function_mode,
    softmax_backward,
    without_function_mode,
    write_count,
)
from ductile.kernels.attention_band import Band
from ductile.kernels.autograd import kept
from ductile.kernels.cpu.attention import NativeAttention, first_keys
from ductile.kernels.cpu.native.matmul import is_native

_BLOCK = 128
_bands = WeakTensorKeyDictionary()


def with_fast_attention(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a layer's forward so that its causal bf16 SDPA calls run here. All other calls still go to torch."""
    if not cpu_has_avx512_bf16():
        return forward

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        on_cpu = next((a.is_cpu for a in (*args, *kwargs.values()) if isinstance(a, Tensor)), False)
        with _Replacing() if on_cpu else nullcontext():
            return forward(*args, **kwargs)

    return run


def without_fast_attention(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that uses no attention, without the overhead that `with_fast_attention` adds to torch calls."""
    if type(only_function_mode()) is not _Replacing:
        return function(*arguments)
    with without_function_mode():
        return function(*arguments)


class _Replacing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_attention if func is F.scaled_dot_product_attention else func)(*args, **(kwargs or {}))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    plain = not dropout_p and query.dtype == torch.bfloat16 and query.ndim == 4
    if plain and key.shape[:-1] == value.shape[:-1] and (len(key), key.shape[2]) == (len(query), query.shape[2]):
        factor = query.shape[-1] ** -0.5 if scale is None else float(scale)
        if is_causal and attn_mask is None:
            return causal_attention(query, key, value, factor).transpose(1, 2)
        if not is_causal and _fits_our_kernel(query, key, value) and (starts := _band(attn_mask, query)) is not None:
            return NativeAttention.apply(query, key, value, factor, starts).transpose(1, 2)
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attention from [rows, heads, length, width] to [rows, length, heads, width], with grouped-query support."""
    if _fits_our_kernel(query, key, value):
        return NativeAttention.apply(query, key, value, scale, None)
    return _CausalAttention.apply(query, key, value, scale)


def banded_attention(query: Tensor, key: Tensor, value: Tensor, band: Band, scale: float) -> Tensor | None:
    """Like `causal_attention`, under any band. None unless a fused kernel can do that without a dense mask."""
    if _fits_our_kernel(query, key, value):
        return NativeAttention.apply(query, key, value, scale, None if band.is_causal else band.limits[..., 0].long())
    if band.is_causal and query.shape[3] == value.shape[3]:
        out = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
        return out.transpose(1, 2)
    return None


def _fits_our_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    fits = is_native(query, key, value) and query.shape[3] == key.shape[3] and query.shape[1] % key.shape[1] == 0
    return fits and len(key) * key.shape[1] >= torch.get_num_threads()  # It gives each thread whole key heads.


def _band(mask: Tensor | None, query: Tensor) -> Tensor | None:
    """`first_keys`, cached so that layers that share a mask analyse it once."""
    rows, _, length, _ = query.shape
    if mask is None or mask.dtype != torch.bool or mask.shape not in [(n, 1, length, length) for n in (1, rows)]:
        return None
    if mask.is_inference():  # An inference tensor has no version counter.
        return first_keys(mask)
    if mask not in _bands or _bands[mask][0] != write_count(mask):
        _bands[mask] = write_count(mask), first_keys(mask)
    return _bands[mask][1]


class _CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.scale = scale
        return kept(_each_block, query, key, value, scale)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value = ctx.saved_tensors
        keys, values = key.flatten(0, 1), value.flatten(0, 1)
        d_query = torch.empty_like(query)
        d_keys, d_values = (t.new_zeros(t.shape, dtype=torch.float32) for t in (keys, values))
        for block in _blocks(query.shape[2]):
            seen = slice(block.stop)
            queries, d_block = _grouped(query, block, len(keys)), _grouped(d_out.transpose(1, 2), block, len(keys))
            probabilities = _probabilities(queries, keys, block, ctx.scale)
            d_values[:, seen] += torch.bmm(probabilities.mT, d_block)
            d_probabilities = torch.bmm(d_block, values[:, seen].mT)
            d_scores = softmax_backward(d_probabilities, probabilities)
            _ungroup(torch.bmm(d_scores, keys[:, seen]).mul_(ctx.scale), d_query, block)
            d_keys[:, seen] += torch.bmm(d_scores.mT, queries)
        return (
            d_query,
            d_keys.mul_(ctx.scale).to(key.dtype).view(key.shape),
            d_values.to(key.dtype).view(value.shape),
            None,
        )


def _each_block(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    rows, heads, length, _ = query.shape
    out = query.new_empty(rows, length, heads, value.shape[-1])
    keys, values = key.flatten(0, 1), value.flatten(0, 1)
    for block in _blocks(length):
        probabilities = _probabilities(_grouped(query, block, len(keys)), keys, block, scale)
        _ungroup(torch.bmm(probabilities, values[:, : block.stop]), out.transpose(1, 2), block)
    return out


def _blocks(length: int) -> Iterator[slice]:
    return (slice(start, min(start + _BLOCK, length)) for start in range(0, length, _BLOCK))


def _grouped(heads: Tensor, block: slice, groups: int) -> Tensor:
    """A block of queries from all the heads that share a key head, as the rows of one matrix."""
    return heads[:, :, block].reshape(groups, -1, heads.shape[-1])


def _ungroup(grouped: Tensor, heads: Tensor, block: slice) -> None:
    target = heads[:, :, block]
    target.copy_(grouped.view(target.shape))


def _probabilities(queries: Tensor, keys: Tensor, block: slice, scale: float) -> Tensor:
    size = block.stop - block.start
    scores = torch.baddbmm(queries.new_empty(()), queries, keys[:, : block.stop].mT, beta=0, alpha=scale)
    future = queries.new_full((size, size), -torch.inf).triu_(1)
    scores.view(-1, size, block.stop)[:, :, block].add_(future)
    return scores.softmax(dim=-1)
