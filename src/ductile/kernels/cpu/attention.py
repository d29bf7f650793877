"""The autograd function of the C attention kernel."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from ductile.kernels.autograd import first_order, kept
from ductile.kernels.cpu.native.library import Argument, call, integers


def first_keys(mask: Tensor) -> Tensor | None:
    """Each query's first key as [rows, length], or None if the mask is not a causal band.

    In a band, each query attends to all keys from its first one up to itself, and first keys never decrease. Packed
    documents and sliding windows give such masks. `mask` is boolean [rows, 1, length, length].
    """
    positions = torch.arange(mask.shape[3], device=mask.device)
    starts = positions + 1 - mask[:, 0].sum(dim=2)
    band = (starts[..., None] <= positions) & (positions <= positions[:, None])
    ordered = (starts >= 0).all() and (starts <= positions).all() and (starts.diff() >= 0).all()
    return starts if ordered and torch.equal(band, mask[:, 0]) else None


class NativeAttention(torch.autograd.Function):
    """Attention from [rows, heads, length, width] to [rows, length, heads, width].

    Keys and values may have fewer heads. `starts` is the result of `first_keys`, or None for a plain causal mask.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, starts: Tensor | None) -> Tensor:
        query, key, value = map(_dense, (query, key, value))
        rows, heads, length, width = query.shape
        ctx.starts, ctx.scale = None if starts is None else starts.expand(rows, length).contiguous(), scale
        address = 0 if starts is None else ctx.starts.data_ptr()
        ctx.sizes = integers(rows, heads, key.shape[1], length, width, value.shape[3], address)
        out, statistics = kept(_attend, query, key, value, ctx.sizes, scale)
        ctx.save_for_backward(query, key, value, out, statistics)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, out, statistics = ctx.saved_tensors
        gradients = [t.new_empty(t.transpose(1, 2).shape).transpose(1, 2) for t in inputs]
        d_out = _dense(d_out)
        heads = _heads(*inputs, out.transpose(1, 2), *gradients, d_out.transpose(1, 2))
        call("attention_backward", heads, ctx.sizes, statistics, ctx.scale)
        return *gradients, None, None


def _attend(query: Tensor, key: Tensor, value: Tensor, sizes: Argument, scale: float) -> tuple[Tensor, Tensor]:
    rows, heads, length, _ = query.shape
    out = query.new_empty(rows, length, heads, value.shape[3])
    statistics = query.new_empty(rows, heads, length, 2, dtype=torch.float32)
    call("attention", _heads(query, key, value, out.transpose(1, 2)), sizes, statistics, scale)
    return out, statistics


def _dense(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def _heads(*tensors: Tensor) -> ctypes.Array[ctypes.c_int64]:
    return integers(*(value for t in tensors for value in (t.data_ptr(), *t.stride()[:3])))
