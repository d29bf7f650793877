"""NF4 dequantization in one kernel launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ductile.kernels.gpu.launch import FLOATS, launch
from ductile.kernels.nf4 import codebook

_TILE_BYTES = 4096


def decode_nf4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    blocks, half = codes.shape
    if dtype not in FLOATS or half > _TILE_BYTES:
        return NotImplemented
    out, columns = codes.new_empty(blocks, 2 * half, dtype=dtype), triton.next_power_of_2(half)
    rows, words = _TILE_BYTES // columns, (codes.contiguous(), scales.contiguous(), codebook(codes.device))
    launch(_decode_nf4, (triton.cdiv(blocks, rows),), *words, out, blocks, half, rows, columns, num_warps=8)
    return out


@triton.jit(do_not_specialize=["blocks"])
def _decode_nf4(codes, scales, book, out, blocks, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    block = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    byte, element = tl.arange(0, COLUMNS)[None, :], tl.arange(0, 2 * COLUMNS)[None, :]
    pairs = tl.load(codes + block * HALF + byte, (block < blocks) & (byte < HALF), 0).to(tl.int32)
    values = tl.load(book + tl.interleave(pairs >> 4, pairs & 15)) * tl.load(scales + block, block < blocks, 0.0)
    inside = (block < blocks) & (element < 2 * HALF)
    tl.store(out + block * (2 * HALF) + element, values.to(out.dtype.element_ty), inside)
