"""NF4, the 4-bit format of QLoRA, with the same bytes and values as bitsandbytes.

A tensor is flattened row-major and cut into blocks. Each block has one fp32 scale, its largest magnitude, and a code
for each element: two to a byte, the even element in the high nibble. In a stack of experts the blocks run on from one
expert to the next. Each expert then stores the blocks that it touches, and its offset in the first. Neighbours both
hold the block on their boundary, so the experts can be divided among owners in any way.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.nf4 import PackedNf4, codebook, decode_nf4
from ductile.layout.piece import Shape

BLOCK = 64
_SMALLEST_SCALE = 1e-38
_CELLS = 32  # look-up cells per interval of length 1: enough that no cell holds two midpoints between codes
_CPU_ELEMENTS = 1 << 17  # values are encoded in chunks of this size, so that temporaries stay in the cache


@dataclass(frozen=True)
class Nf4Format:
    block: int = BLOCK
    transposed: bool = False  # whether the matrix was flattened as [inputs, outputs]
    runs: int = 1  # the number of equal parts that were quantised separately, such as a gate and an up projection
    windows: bool = False  # whether experts may start inside a block, and so store an offset
    kind: Literal["nf4"] = "nf4"
    label: ClassVar[str] = "NF4"

    def blocks(self, experts: Shape, numel: int) -> int:
        """The number of blocks that each matrix of `numel` elements stores."""
        reach = max(e * numel % self.block for e in range(experts[0])) if self.windows else 0
        return self.runs * -(-(reach + numel // self.runs) // self.block)

    def parts(self, experts: Shape, outputs: int, inputs: int) -> dict[str, tuple[Shape, torch.dtype]]:
        """Each parameter's shape and dtype. All are bytes, so scales are never cast and share the all-gather."""
        blocks = self.blocks(experts, outputs * inputs)
        shapes: dict[str, Shape] = {"codes": (blocks, self.block // 2), "scales": (blocks, 4)}
        if self.windows:
            shapes["offset"] = (4,)
        return {part: ((*experts, *shape), torch.uint8) for part, shape in shapes.items()}

    def for_matmul(self, words: Mapping[str, Tensor], outputs: int, inputs: int) -> PackedNf4 | None:
        """The matrix or stack for the matmul kernels that dequantise on the fly. None if they cannot read it."""
        line, codes, scales = outputs if self.transposed else inputs, words["codes"], words["scales"]
        even = not self.windows and outputs * inputs % (self.runs * self.block) == 0 and line % 32 == 0
        if (
            even
            and self.block >= 32
            and self.block.bit_count() == 1
            and codes.is_contiguous()
            and scales.is_contiguous()
        ):
            return PackedNf4(codes, scales, codebook(), outputs, inputs, self.block, self.transposed)
        return None

    def decode(self, words: Mapping[str, Tensor], outputs: int, inputs: int, dtype: torch.dtype) -> Tensor:
        """One matrix as [outputs, inputs], or a stack of them."""
        codes, scales, length = words["codes"], words["scales"], outputs * inputs // self.runs
        experts = codes.shape[:-2]
        values = decode_nf4(codes.flatten(0, -2), scales.flatten(0, -2).view(torch.float32), dtype)
        values = values.view(*experts, self.runs, -1)
        if self.windows and experts:
            offsets = words["offset"].view(torch.int32)[:, 0]
            values = values.unfold(2, length, 1)[torch.arange(len(values), device=values.device), :, offsets]
        else:
            offset = int(words["offset"].view(torch.int32)) if self.windows else 0
            values = values[..., offset : offset + length]
        if self.transposed:
            return values.reshape(*experts, inputs, outputs).mT
        return values.reshape(*experts, outputs, inputs)


def block_scales(values: Tensor, block: int) -> Tensor:
    """The scale of each block of flat fp32 values. A block that holds a NaN gets a NaN as its scale."""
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
    """The nearest codes, two to a byte. A table look-up and one comparison replace a binary search of the midpoints."""
    scaled = scaled.flatten()
    lowest, bounds = _cells()
    cells = scaled.add(1 + 1 / _CELLS).mul_(_CELLS).int()
    codes = lowest.index_select(0, cells).add_(torch.gt(scaled, bounds.index_select(0, cells), out=scaled))
    return torch.add(codes[1::2], codes[::2], alpha=16).to(torch.uint8)


@functools.cache
def _cells() -> tuple[Tensor, Tensor]:
    """For each cell, the code just below it, and the value above which the next code is nearer."""
    book = codebook()
    midpoints = (book[:-1] + book[1:]) / 2
    lowest = torch.bucketize((torch.arange(2 * _CELLS + 3, device="cpu") - 1.25) / _CELLS - 1, midpoints)
    return lowest.float(), F.pad(midpoints, (0, 1), value=torch.inf)[lowest]
