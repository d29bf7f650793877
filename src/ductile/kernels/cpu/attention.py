"""Causal attention by our kernel."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from ductile.kernels.autograd import first_order
from ductile.kernels.cpu.native.library import call, integers


def first_keys(mask: Tensor) -> Tensor | None:
    """[rows, length], if each query sees all keys from some first one up to its own, and no earlier than the last did.

    So it is in packed rows and in sliding windows. `mask` is boolean, of [rows, 1, length, length].
    """
    positions = torch.arange(mask.shape[3], device=mask.device)
    starts = positions + 1 - mask[:, 0].sum(dim=2)
    band = (starts[..., None] <= positions) & (positions <= positions[:, None])
    ordered = (starts >= 0).all() and (starts <= positions).all() and (starts.diff() >= 0).all()
    return starts if ordered and torch.equal(band, mask[:, 0]) else None


class NativeAttention(torch.autograd.Function):
    """From [rows, heads, length, width] to [rows, length, heads, width]. Keys and values may have fewer heads.

    `starts` is from `first_keys`.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, starts: Tensor | None) -> Tensor:
        query, key, value = map(_dense, (query, key, value))
        rows, heads, length, width = query.shape
        ctx.starts, ctx.scale = None if starts is None else starts.expand(rows, length).contiguous(), scale
        address = 0 if starts is None else ctx.starts.data_ptr()
        ctx.sizes = integers(rows, heads, key.shape[1], length, width, value.shape[3], address)
        out = query.new_empty(rows, length, heads, value.shape[3])
        logs = query.new_empty(rows, heads, length, 2, dtype=torch.float32)
        call("attention", _heads(query, key, value, out.transpose(1, 2)), ctx.sizes, logs, scale)
        ctx.save_for_backward(query, key, value, out, logs)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, out, logs = ctx.saved_tensors
        gradients = [t.new_empty(t.transpose(1, 2).shape).transpose(1, 2) for t in inputs]
        d_out = _dense(d_out)
        heads = _heads(*inputs, out.transpose(1, 2), *gradients, d_out.transpose(1, 2))
        call("attention_backward", heads, ctx.sizes, logs, ctx.scale)
        return *gradients, None, None


def _dense(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def _heads(*tensors: Tensor) -> ctypes.Array[ctypes.c_int64]:
    return integers(*(value for t in tensors for value in (t.data_ptr(), *t.stride()[:3])))
