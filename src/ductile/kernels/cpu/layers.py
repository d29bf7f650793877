"""The autograd functions of the C kernels for RMSNorm, SwiGLU, RoPE and the sum over experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ductile.kernels.autograd import first_order
from ductile.kernels.cpu.native.library import CallQueue, call, takes
from ductile.kernels.layers import is_plain_rotation

_SUMMED_ROWS = 128  # One thread sums this many rows of a norm's weight gradient.


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float | None = None) -> Tensor:
    fits = offset is None and takes(x, weight) and weight.shape == x.shape[-1:]
    return _RmsNorm.apply(x, weight, eps) if fits else NotImplemented


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, weight, width = x.contiguous(), weight.contiguous(), x.shape[-1]
        out, factors = torch.empty_like(x), x.new_empty(x.numel() // width, dtype=torch.float32)
        call("rms_norm", x, weight, out, factors, factors.numel(), width, eps)
        ctx.save_for_backward(x, weight, factors)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, factors = ctx.saved_tensors
        rows, width, d_x = factors.numel(), x.shape[-1], torch.empty_like(x)
        parts = factors.new_zeros(-(-rows // _SUMMED_ROWS), width) if ctx.needs_input_grad[1] else None
        call("rms_norm_backward", x, weight, factors, d_out.contiguous(), d_x, parts, rows, width, _SUMMED_ROWS)
        return d_x, None if parts is None else parts.sum(dim=0).to(weight.dtype), None


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    fits = takes(gate) and gate.shape[-1] % 2 == 0 if up is None else takes(gate, up) and gate.shape == up.shape
    return _Swiglu.apply(gate, up) if fits else NotImplemented


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None) -> Tensor:
        gate, up = gate.contiguous(), None if up is None else up.contiguous()
        width = gate.shape[-1] // (2 if up is None else 1)
        out = gate.new_empty(*gate.shape[:-1], width)
        call("swiglu", gate, _up(gate, up), gate.shape[-1], out, out.numel() // width, width)
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor | None]:
        gate, up = ctx.saved_tensors
        d_gate, d_up, width = torch.empty_like(gate), None if up is None else torch.empty_like(up), d_out.shape[-1]
        gradients = d_out.contiguous(), d_gate, _up(d_gate, d_up)
        call("swiglu_backward", gate, _up(gate, up), gate.shape[-1], *gradients, d_out.numel() // width, width)
        return d_gate, d_up


def _up(gate: Tensor, up: Tensor | None) -> Tensor:
    return gate[..., gate.shape[-1] // 2 :] if up is None else up


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    fits = takes(query, key, cos, sin) and all(is_plain_rotation(x, cos, sin) for x in (query, key))
    return _Rotate.apply(cos, sin, query, key) if fits else NotImplemented


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cos: Tensor, sin: Tensor, *heads: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return _rotated(cos, sin, heads, backward=False)

    @staticmethod
    @first_order
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, None, *_rotated(cos, sin, d_outs, backward=True)


def _rotated(cos: Tensor, sin: Tensor, inputs: Sequence[Tensor], *, backward: bool) -> tuple[Tensor, ...]:
    calls, outs = CallQueue(), []
    for x in inputs:
        rows, heads, length, width = x.shape
        strides = length * heads * width, width, heads * width, 1
        outs.append(x.new_empty_strided(x.shape, strides))
        angles = ((angle if len(angle) == rows else angle.expand(rows, -1, -1)).contiguous() for angle in (cos, sin))
        by_position = x if x.stride() == strides else x.transpose(1, 2).contiguous()
        calls.add("rotate", by_position, *angles, outs[-1], rows * length, heads, width // 2, backward)
    calls.run()
    return tuple(outs)


def combine(rows: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    fits = takes(rows) and dtype == rows.dtype and weights.shape == rows.shape[:2] and weights.itemsize <= 4
    return _Combine.apply(rows, weights.float()) if fits else NotImplemented


def sum_of_choices(rows: Tensor) -> Tensor:
    return _Combine.apply(rows, rows.new_ones(rows.shape[:2], dtype=torch.float32)) if takes(rows) else NotImplemented


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor) -> Tensor:
        rows, weights, out = rows.contiguous(), weights.contiguous(), rows.new_empty(rows.shape[::2])
        call("combine", rows, weights, out, *rows.shape)
        ctx.save_for_backward(rows, weights)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        rows, weights = ctx.saved_tensors
        d_rows, d_weights = torch.empty_like(rows), torch.empty_like(weights)
        call("combine_backward", rows, weights, d_out.contiguous(), d_rows, d_weights, *rows.shape)
        return d_rows, d_weights
