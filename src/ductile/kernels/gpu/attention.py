"""Attention by our Triton kernels: one launch forward, two backward, and one more for sinks."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ductile.kernels.attention import Band, Options
from ductile.kernels.autograd import first_order, kept
from ductile.kernels.gpu.flash.backward import attention_backward, attention_deltas, attention_sinks_backward
from ductile.kernels.gpu.flash.forward import attention_forward
from ductile.kernels.gpu.flash.libraries import cudnn_attention, flash_attention_3
from ductile.kernels.gpu.flash.tiles import STATISTICS_TILE
from ductile.kernels.gpu.launch import launch, takes
from ductile.transport.device import is_hopper

__all__ = ["attention", "cudnn_attention", "flash_attention_3"]


class _Tiles(NamedTuple):
    tile: int  # how many queries (or keys) a program holds
    block: int  # how many keys (or queries) it loads in each iteration
    warps: int
    stages: int
    registers: int | None = None  # a limit for each thread, so that one more program fits on an SM


# The (forward, backward) tiles, keyed by an upper bound on the padded key width plus the padded value width.
# Keeps the bits: nothing is tuned at run time. Hopper's tiles for a width of 128 are those of torch's FlexAttention.
# The tiles for other GPUs fit in 99 KiB of shared memory.
_HOPPER = {
    128: (_Tiles(128, 64, 8, 3, registers=128), _Tiles(64, 64, 4, 3)),
    256: (_Tiles(128, 64, 8, 3), _Tiles(128, 64, 8, 3)),
    384: (_Tiles(128, 64, 8, 3), _Tiles(128, 32, 8, 3)),
    512: (_Tiles(128, 64, 8, 2), _Tiles(128, 32, 8, 2)),
}
_OTHERS = {
    128: (_Tiles(128, 64, 8, 3), _Tiles(128, 32, 8, 3)),
    256: (_Tiles(128, 32, 8, 3), _Tiles(64, 32, 4, 2)),
    512: (_Tiles(32, 32, 4, 2), _Tiles(32, 32, 4, 2)),
}
_FP32 = {
    64: (_Tiles(64, 32, 8, 2), _Tiles(32, 32, 8, 2)),
    512: (_Tiles(32, 16, 8, 2), _Tiles(16, 16, 8, 1)),
}


def attention(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, band: Band, options: Options) -> Any:
    if not takes(query, key, value) or options.dropout or options.scale <= 0 or not _tiles(query, value):
        return NotImplemented
    return _Attention.apply(query, key, value, sinks, band.limits, options)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, limits: Tensor, options: Options
    ) -> Tensor:
        inputs = _dense(query), _dense(key), _dense(value)
        sinks = None if sinks is None else sinks.contiguous()
        out, lse = kept(_attend, *inputs, sinks, limits, options)
        ctx.save_for_backward(*inputs, sinks, limits, out, lse)
        ctx.options = options
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, limits, out, lse = ctx.saved_tensors
        inputs, options, d_out = (query, key, value), ctx.options, d_out.contiguous()
        (rows, heads, length, width), key_heads, tiles = query.shape, key.shape[1], _tiles(query, value)[1]
        deltas = torch.empty_like(lse)
        grid = (lse.numel() // STATISTICS_TILE.value,)
        launch(attention_deltas, grid, out, d_out, deltas, length, heads, VALUE_WIDTH=value.shape[3], num_warps=8)

        # The gradients get the memory layout of the projections' outputs, so that their backward copies nothing.
        gradients = [t.new_empty(rows, length, t.shape[1], t.shape[3]) for t in inputs]
        passes = 1 if max(width, value.shape[3]) <= 128 else 2
        launch(
            attention_backward,
            (rows * (passes * key_heads + heads) * math.ceil(length / tiles.tile),),
            *(*inputs, limits, lse, deltas, d_out, *gradients, *_strides(inputs), length, key_heads),
            *(options.scale, *_factors(options)),
            **_settings(inputs, options, tiles),
            TILE=tiles.tile,
            BLOCK=tiles.block,
            KEY_PASSES=passes,
        )
        d_sinks = None
        if ctx.needs_input_grad[3]:
            d_sinks = torch.empty_like(sinks)
            launch(attention_sinks_backward, (heads,), sinks, lse, deltas, d_sinks, rows, length, heads, BLOCK=2048)
        return *(gradient.transpose(1, 2) for gradient in gradients), d_sinks, None, None


def _attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, limits: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    """The result, and the log of each softmax's denominator."""
    inputs = query, key, value
    (rows, heads, length, _), tiles = query.shape, _tiles(query, value)[0]
    out = query.new_empty(rows, length, heads, value.shape[3])
    padded = math.ceil(length / STATISTICS_TILE.value) * STATISTICS_TILE.value
    lse = query.new_empty(rows, heads, padded, dtype=torch.float32)
    launch(
        attention_forward,
        (rows * heads * math.ceil(length / tiles.tile),),
        *(*inputs, sinks, limits, out, lse, *_strides(inputs), length, heads, *_factors(options)),
        **_settings(inputs, options, tiles),
        QUERIES=tiles.tile,
        KEYS=tiles.block,
    )
    return out, lse


def _tiles(query: Tensor, value: Tensor) -> tuple[_Tiles, ...]:
    table = _FP32 if query.itemsize == 4 else _HOPPER if is_hopper(query.device) else _OTHERS
    widths = sum(max(16, 1 << (tensor.shape[3] - 1).bit_length()) for tensor in (query, value))
    return next((tiles for most, tiles in table.items() if widths <= most), ())


def _dense(heads: Tensor) -> Tensor:
    return heads if heads.stride(3) == 1 else heads.contiguous()


def _strides(inputs: tuple[Tensor, ...]) -> list[int]:
    return [stride for tensor in inputs for stride in tensor.stride()[:3]]


def _factors(options: Options) -> tuple[float, float]:
    """The factor that turns a score into a base-2 exponent, and the factor applied before the soft cap's tanh."""
    return (options.softcap or options.scale) * math.log2(math.e), options.scale / (options.softcap or 1.0)


def _settings(inputs: tuple[Tensor, ...], options: Options, tiles: _Tiles) -> dict[str, Any]:
    query, key, value = inputs
    return {
        "GROUP": query.shape[1] // key.shape[1],
        "WIDTH": query.shape[3],
        "VALUE_WIDTH": value.shape[3],
        "CAPPED": bool(options.softcap),
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        "maxnreg": tiles.registers,
    }
