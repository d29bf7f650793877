"""NF4, the 4-bit format of QLoRA, with the words and values of bitsandbytes.

A tensor is flattened row-major and cut into blocks. Each block has one fp32 scale, its largest magnitude, and a code
for each element: two to a byte, the even element in the high nibble. In a stack of experts the blocks run on from one
expert to the next. Each expert then keeps a window: the blocks that it touches, and its offset in the first. Neighbours
both hold a boundary block, so the words can be divided among any owners like any other stack.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.bitsandbytes import Decode, checked_decoder
from ductile.kernels.cpu.library import available, call
from ductile.kernels.cpu.matrices import Words
from ductile.layout.piece import Shape

BLOCK = 64
CODEBOOK = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
_SMALLEST_SCALE = 1e-38
_CELLS = 32  # to a unit; narrow enough that no cell holds two bounds between codes
_CPU_ELEMENTS = 1 << 17  # at a time, so that temporaries stay in the cache


@dataclass(frozen=True)
class Nf4Format:
    block: int = BLOCK
    transposed: bool = False  # what was flattened is [inputs, outputs]
    runs: int = 1  # equal parts of a matrix whose blocks start afresh, such as a gate and an up from two tensors
    windows: bool = False  # experts start inside blocks
    kind: Literal["nf4"] = "nf4"

    def blocks(self, experts: Shape, numel: int) -> int:
        """How many a matrix keeps."""
        reach = max(e * numel % self.block for e in range(experts[0])) if self.windows else 0
        return self.runs * -(-(reach + numel // self.runs) // self.block)

    def parts(self, experts: Shape, outputs: int, inputs: int) -> dict[str, tuple[Shape, torch.dtype]]:
        """Scales are kept as their bytes, so that nothing casts them and one collective gathers all."""
        blocks = self.blocks(experts, outputs * inputs)
        shapes: dict[str, Shape] = {"codes": (blocks, self.block // 2), "scales": (blocks, 4)}
        if self.windows:
            shapes["offset"] = (4,)
        return {part: ((*experts, *shape), torch.uint8) for part, shape in shapes.items()}

    def for_products(self, words: Mapping[str, Tensor], outputs: int, inputs: int) -> Words | None:
        """One matrix or a stack, if our products can decode it as they go."""
        line, codes, scales = outputs if self.transposed else inputs, words["codes"], words["scales"]
        even = not self.windows and outputs * inputs % (self.runs * self.block) == 0 and line % 32 == 0
        if (
            even
            and self.block >= 32
            and self.block.bit_count() == 1
            and codes.is_contiguous()
            and scales.is_contiguous()
        ):
            return Words(codes, scales, _codebook(), outputs, inputs, self.block, self.transposed)
        return None

    def decode(self, words: Mapping[str, Tensor], outputs: int, inputs: int, dtype: torch.dtype) -> Tensor:
        """One matrix, as [outputs, inputs]."""
        if words["codes"].is_cpu and dtype == torch.bfloat16 and self.block % 32 == 0 and available():
            decode: Decode = decode_by_kernel
        else:
            decode = checked_decoder(decode_blocks, words["codes"].device, dtype, self.block)
        values = decode(words["codes"], words["scales"].view(torch.float32), dtype).view(self.runs, -1)
        offset = int(words["offset"].view(torch.int32)) if self.windows else 0
        values = values[:, offset : offset + outputs * inputs // self.runs]
        return values.reshape(inputs, outputs).T if self.transposed else values.reshape(outputs, inputs)


def decode_blocks(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """From [blocks, block / 2] and [blocks, 1]. The product is taken in fp32, and rounded once."""
    out = codes.new_empty(len(codes), codes.shape[1] * 2, dtype=dtype)
    step = max(1, (_CPU_ELEMENTS if codes.is_cpu else 1 << 26) // out.shape[1])
    table = _four_values(codes.device)
    for indices, scale, part in zip(*(t.split(step) for t in (codes.view(torch.uint16), scales, out)), strict=True):
        part.copy_(table.index_select(0, indices.flatten().int()).view(torch.float32).view(part.shape).mul_(scale))
    return out


def decode_by_kernel(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The very values of `decode_blocks`, in bf16."""
    assert dtype == torch.bfloat16 and scales.numel() == len(codes)
    out = codes.new_empty(len(codes), codes.shape[1] * 2, dtype=dtype)
    call("decode_nf4", codes.contiguous(), scales.contiguous(), _codebook(), out, *out.shape)
    return out


def block_scales(values: Tensor, block: int) -> Tensor:
    """Of flat fp32 values that start on a block. A NaN among them shows in its block's scale."""
    whole, rest = values.split([len(values) - len(values) % block, len(values) % block])
    rows = whole.view(-1, block)
    scales = torch.maximum(rows.amax(dim=1), rows.amin(dim=1).neg_()).abs_()
    return torch.cat([scales, rest.abs().amax(0, keepdim=True).clamp(min=_SMALLEST_SCALE)]) if len(rest) else scales


def encode_blocks(values: Tensor, scales: Tensor, block: int) -> Tensor:
    """[blocks, block / 2]: the nearest codes of finite values. A short last block is filled with zeros."""
    whole, rest = values.split([len(values) - len(values) % block, len(values) % block])
    rows, step = whole.view(-1, block), max(1, _CPU_ELEMENTS // block)
    # bitsandbytes multiplies whole blocks by the reciprocal and divides a short one, and the two round differently.
    factors = scales[: len(rows), None].clamp(min=_SMALLEST_SCALE).reciprocal_()
    codes = [_nearest(part * factor) for part, factor in zip(rows.split(step), factors.split(step), strict=True)]
    if len(rest):
        codes.append(_nearest(F.pad(rest / scales[-1], (0, block - len(rest)))))
    return torch.cat(codes).view(-1, block // 2)


def _nearest(scaled: Tensor) -> Tensor:
    """What a binary search among the midpoints gives, from one table look-up and one comparison."""
    scaled = scaled.flatten()
    lowest, bounds = _cells()
    cells = scaled.add(1 + 1 / _CELLS).mul_(_CELLS).int()
    codes = lowest.index_select(0, cells).add_(torch.gt(scaled, bounds.index_select(0, cells), out=scaled))
    return torch.add(codes[1::2], codes[::2], alpha=16).to(torch.uint8)


@functools.cache
def _codebook() -> Tensor:
    return torch.tensor(CODEBOOK, dtype=torch.float32, device="cpu")


@functools.cache
def _cells() -> tuple[Tensor, Tensor]:
    """For each cell, the code just below it, and the value above which the next code is nearer."""
    book = _codebook()
    midpoints = (book[:-1] + book[1:]) / 2
    lowest = torch.bucketize((torch.arange(2 * _CELLS + 3, device="cpu") - 1.25) / _CELLS - 1, midpoints)
    return lowest.float(), F.pad(midpoints, (0, 1), value=torch.inf)[lowest]


@functools.cache
def _four_values(device: torch.device) -> Tensor:
    """For each two bytes, their four fp32 values as one 16-byte element."""
    pairs = torch.arange(1 << 16, device=device)[:, None] >> torch.tensor([4, 0, 12, 8], device=device)
    return torch.tensor(CODEBOOK, dtype=torch.float32, device=device)[pairs & 15].view(torch.complex128).flatten()
