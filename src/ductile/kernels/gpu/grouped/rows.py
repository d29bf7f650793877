"""The elementwise kernels between an expert's matmuls: the gated activation, and LoRA dropout.

Keeps the bits: multiplies and adds are never fused, so an element is rounded the same at every place in a tile.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ductile.kernels.experts import Gate
from ductile.kernels.gpu.grouped.tiling import Indexed
from ductile.kernels.gpu.launch import launch

_TILE = 16, 128


def gated(hidden: Tensor, gate: Gate) -> Tensor:
    """The gated activation of contiguous rows, computed in fp32 and rounded once."""
    out = hidden.new_empty(len(hidden), hidden.shape[1] // (2 if gate.halves else 1))
    _launch_gate(out, hidden, None, None, gate)
    return out


def gated_backward(hidden: Tensor, d_out: Tensor, gate: Gate) -> tuple[Tensor, Tensor]:
    """Return the result of `gated`, recomputed so that it need not be saved, and the gradient of `hidden`."""
    out, d_hidden = torch.empty_like(d_out), torch.empty_like(hidden)
    _launch_gate(out, hidden, d_out, d_hidden, gate)
    return out, d_hidden


def dropped(x: Indexed, seeds: Tensor, stream: int, probability: float, dtype: torch.dtype) -> Tensor:
    """Apply dropout. Keeps the bits: an element's mask depends only on its row's seed, `stream` and its column."""
    out = x.values.new_empty(len(seeds), x.values.shape[1], dtype=dtype)
    factor = 1 / (1 - probability) if probability < 1 else 0.0
    sizes = len(out), stream, probability, factor, x.values.stride(0), out.shape[1], *_TILE
    launch(_dropout, _grid(out), out, x.values, x.index, seeds, *sizes)
    return out


def _launch_gate(out: Tensor, hidden: Tensor, d_out: Tensor | None, d_hidden: Tensor | None, gate: Gate) -> None:
    form: Any = gate.activation, gate.halves, gate.alpha, gate.limit, gate.limit_after, gate.offset
    launch(_expert_gate, _grid(out), out, hidden, d_out, d_hidden, *out.shape, *form, *_TILE, enable_fp_fusion=False)


def _grid(out: Tensor) -> tuple[int]:
    return (triton.cdiv(len(out), _TILE[0]) * triton.cdiv(out.shape[1], _TILE[1]),)


@triton.jit
def _tile(LENGTH: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """This program's rows, and its first column."""
    across: tl.constexpr = (LENGTH + WIDTH - 1) // WIDTH
    return (tl.program_id(0) // across).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT), tl.program_id(0) % across * WIDTH


@triton.jit(do_not_specialize=["count"])
def _expert_gate(
    out,
    hidden,
    d_out,
    d_hidden,
    count,
    LENGTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    LIMIT_AFTER: tl.constexpr,
    OFFSET: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    rows, first = _tile(LENGTH, HEIGHT, WIDTH)
    rows, columns = rows[:, None], first + tl.arange(0, WIDTH)[None, :]
    at, mask = rows * LENGTH + columns, (rows < count) & (columns < LENGTH)
    if HALVES == "interleaved":
        pairs = 2 * first + tl.arange(0, 2 * WIDTH)[None, :]
        wide, wide_mask = rows * (2 * LENGTH) + pairs, (rows < count) & (pairs < 2 * LENGTH)
        x, up = tl.split(tl.reshape(tl.load(hidden + wide, wide_mask, 0.0).to(tl.float32), (HEIGHT, WIDTH, 2)))
    elif HALVES == "apart":
        wide = at + rows * LENGTH
        x = tl.load(hidden + wide, mask, 0.0).to(tl.float32)
        up = tl.load(hidden + wide + LENGTH, mask, 0.0).to(tl.float32)
    else:
        x, up = tl.load(hidden + at, mask, 0.0).to(tl.float32), tl.full((HEIGHT, WIDTH), 1.0, tl.float32)

    # Clamping uses comparisons, so that a NaN propagates.
    if LIMIT is None:
        value, slope = _activation(x, ACTIVATION, ALPHA)
        by_up = value
    else:
        if LIMIT_AFTER:
            value, slope = _activation(x, ACTIVATION, ALPHA)
            value, slope = tl.where(value > LIMIT, LIMIT, value), tl.where(value > LIMIT, 0.0, slope)
        else:
            value, slope = _activation(tl.where(x > LIMIT, LIMIT, x), ACTIVATION, ALPHA)
            slope = tl.where(x > LIMIT, 0.0, slope)
        by_up = tl.where(tl.abs(up) > LIMIT, 0.0, value)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    up += OFFSET
    dtype: tl.constexpr = out.dtype.element_ty
    tl.store(out + at, (value * up).to(dtype), mask)

    if d_out is not None:
        given = tl.load(d_out + at, mask, 0.0).to(tl.float32)
        d_x, d_up = (given * up * slope).to(dtype), (given * by_up).to(dtype)
        if HALVES == "interleaved":
            tl.store(d_hidden + wide, tl.interleave(d_x, d_up), wide_mask)
        elif HALVES == "apart":
            tl.store(d_hidden + wide, d_x, mask)
            tl.store(d_hidden + wide + LENGTH, d_up, mask)
        else:
            tl.store(d_hidden + at, d_x, mask)


@triton.jit
def _activation(x, KIND: tl.constexpr, ALPHA: tl.constexpr):
    """Return the activation and its derivative."""
    if KIND == "relu_squared":
        positive = tl.where(x < 0, 0.0, x)
        return positive * positive, 2 * positive
    else:
        if KIND == "silu":
            inner, rate = ALPHA * x, ALPHA
        else:  # (1 + tanh(y)) / 2 is sigmoid(2 y), and the constant is 2 sqrt(2 / pi).
            inner = 1.5957691216057308 * (x + 0.044715 * x * x * x)
            rate = 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
        share = 1 / (1 + tl.exp(-inner))
        return x * share, share + x * share * (1 - share) * rate


@triton.jit(do_not_specialize=["count", "stream"])
def _dropout(
    out,
    x,
    index,
    seeds,
    count,
    stream,
    probability,
    factor,
    STRIDE: tl.constexpr,
    LENGTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    rows, first = _tile(LENGTH, HEIGHT, WIDTH)
    live, columns = rows < count, first + tl.arange(0, WIDTH)[None, :]
    mask = live[:, None] & (columns < LENGTH)
    read = rows if index is None else tl.load(index + rows, live, 0)
    values = tl.load(x + read[:, None] * STRIDE + columns, mask, 0.0).to(tl.float32)
    # One round of Philox gives the draws for four columns.
    zeros = tl.zeros((HEIGHT, WIDTH // 4), tl.uint32)
    fours = zeros + (first // 4 + tl.arange(0, WIDTH // 4)).to(tl.uint32)[None, :]
    seed = tl.broadcast_to(tl.load(seeds + rows, live, 0)[:, None], (HEIGHT, WIDTH // 4))
    a, b, c, d = tl.philox(seed, fours, zeros + stream.to(tl.uint32), zeros, zeros)
    draws = tl.uint_to_uniform_float(tl.interleave(tl.interleave(a, b), tl.interleave(c, d)))
    result = tl.where(draws >= probability, values * factor, 0.0)
    tl.store(out + rows[:, None] * LENGTH + columns, result.to(out.dtype.element_ty), mask)
