"""SwiGLU. Backward saves only the two inputs, and recomputes the activation."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ductile.kernels.autograd import first_order
from ductile.kernels.gpu.launch import launch, takes, tiled


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    fits = takes(gate) and gate.shape[-1] % 2 == 0 if up is None else takes(gate, up) and gate.shape == up.shape
    return _Swiglu.apply(gate, up) if fits and gate.shape[-1] else NotImplemented


class _Swiglu(torch.autograd.Function):
    """Keeps the bits: with no fused multiply-add, an element is rounded the same wherever its row lies."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None) -> Tensor:
        gate, up = gate.contiguous(), None if up is None else up.contiguous()
        stride, width = gate.shape[-1], gate.shape[-1] // (2 if up is None else 1)
        out, rows = gate.new_empty(*gate.shape[:-1], width), gate.numel() // stride
        grid, tile = tiled(rows, width)
        launch(_swiglu, grid, gate, _up(gate, up), out, rows, stride, width, *tile, enable_fp_fusion=False)
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor | None]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = torch.empty_like(gate), None if up is None else torch.empty_like(up)
        stride, width = gate.shape[-1], d_out.shape[-1]
        grid, tile = tiled(rows := gate.numel() // stride, width)
        tensors = gate, _up(gate, up), d_out.contiguous(), d_gate, _up(d_gate, d_up)
        launch(_swiglu_backward, grid, *tensors, rows, stride, width, *tile, num_warps=8, enable_fp_fusion=False)
        return d_gate, d_up


def _up(gate: Tensor, up: Tensor | None) -> Tensor:
    return gate[..., gate.shape[-1] // 2 :] if up is None else up


@triton.jit(do_not_specialize=["rows"])
def _swiglu(gate, up, out, rows, stride, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = row * stride + column, (row < rows) & (column < width)
    g, u = tl.load(gate + at, inside, 0.0).to(tl.float32), tl.load(up + at, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + column, (g * tl.sigmoid(g) * u).to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def _swiglu_backward(gate, up, d_out, d_gate, d_up, rows, stride, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = row * stride + column, (row < rows) & (column < width)
    g, u = tl.load(gate + at, inside, 0.0).to(tl.float32), tl.load(up + at, inside, 0.0).to(tl.float32)
    d, sigmoid = tl.load(d_out + row * width + column, inside, 0.0).to(tl.float32), tl.sigmoid(g)
    tl.store(d_gate + at, (d * u * sigmoid * (1.0 + g * (1.0 - sigmoid))).to(d_gate.dtype.element_ty), inside)
    tl.store(d_up + at, (d * g * sigmoid).to(d_up.dtype.element_ty), inside)
