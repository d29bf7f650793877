"""Causal attention by our kernel."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from ductile.nn.native.library import call, first_order, integers


class NativeAttention(torch.autograd.Function):
    """From [rows, heads, length, width] to [rows, length, heads, width]. Keys and values may have fewer heads."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = map(_dense, (query, key, value))
        rows, heads, length, width = query.shape
        ctx.sizes, ctx.scale = integers(rows, heads, key.shape[1], length, width, value.shape[3]), scale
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
        return *gradients, None


def _dense(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def _heads(*tensors: Tensor) -> ctypes.Array[ctypes.c_int64]:
    return integers(*(value for t in tensors for value in (t.data_ptr(), *t.stride()[:3])))
