"""The formats in which a weight is a small number times the scale of its block: FP8, MXFP4 and INT4.

Rows are stored one after another. Two 4-bit codes share a byte, the even column in the low nibble. A block is a
rectangle of rows and columns, and the last blocks of a matrix may be short. A scale for each row, for each group of
columns or for the whole matrix is a block of that shape.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ductile.files.dtypes import PRECISIONS
from ductile.layout.piece import Shape

Element = Literal["e4m3", "e5m2", "e2m1", "int4"]
ScaleType = Literal["fp32", "bf16", "fp16", "e8m0"]

FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_LABELS = {"e4m3": "FP8", "e5m2": "FP8", "e2m1": "MXFP4", "int4": "INT4"}
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a code's three low bits; the fourth is the sign
_INT4_BIAS, _E8M0_BIAS = 8, 127
_CPU_ELEMENTS = 1 << 17  # values are decoded in chunks of this size, so that temporaries stay in the cache


@dataclass(frozen=True)
class ScaledFormat:
    element: Element
    scales: ScaleType
    block: tuple[int, int]  # rows and columns
    zeros: bool = False  # whether each block also has a zero point: an INT4 code, kept in a byte of its own
    runs: int = 1  # the number of equal ranges of rows that have blocks of their own, such as a gate and an up
    transposed: bool = False  # whether the rows are the inputs
    kind: Literal["scaled"] = "scaled"

    @property
    def label(self) -> str:
        return _LABELS[self.element]

    @property
    def codes_per_byte(self) -> int:
        return 1 if self.element in FP8 else 2

    @property
    def scale_bytes(self) -> int:
        return 1 if self.scales == "e8m0" else PRECISIONS[self.scales].itemsize

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The number of blocks down and across a matrix."""
        return self.runs * -(-(rows // self.runs) // self.block[0]), -(-columns // self.block[1])

    def parts(self, experts: Shape, outputs: int, inputs: int) -> dict[str, tuple[Shape, torch.dtype]]:
        """Each parameter's shape and dtype. All are bytes, so nothing is ever cast and they share the all-gather."""
        rows, columns = (inputs, outputs) if self.transposed else (outputs, inputs)
        down, across = self.grid(rows, columns)
        # A row of INT4 is padded to whole int32 words.
        width = 4 * -(-columns // 8) if self.element == "int4" else -(-columns // self.codes_per_byte)
        shapes = {"codes": (rows, width), "scales": (down, across * self.scale_bytes)}
        if self.zeros:
            shapes["zeros"] = (down, across)
        return {part: ((*experts, *shape), torch.uint8) for part, shape in shapes.items()}

    def scale_values(self, scales: Tensor) -> Tensor:
        """The bytes of scales as fp32."""
        if self.scales == "e8m0":
            return _powers_of_two(scales.device).index_select(0, scales.flatten().int()).view(scales.shape)
        return scales.view(PRECISIONS[self.scales]).float()

    def decode(self, words: Mapping[str, Tensor], outputs: int, inputs: int, dtype: torch.dtype) -> Tensor:
        """One matrix as [outputs, inputs], or a stack of them. It is scaled in fp32, and rounded once."""
        rows, columns = (inputs, outputs) if self.transposed else (outputs, inputs)
        codes = words["codes"].flatten(0, -2)
        scales = self._for_each_row(self.scale_values(words["scales"]), rows)
        zeros = self._for_each_row(words["zeros"].float() - _INT4_BIAS, rows) if self.zeros else None
        out = codes.new_empty(len(codes), columns, dtype=dtype)
        step = max(1, (_CPU_ELEMENTS if codes.is_cpu else 1 << 26) // columns)
        for chunk in (slice(first, first + step) for first in range(0, len(codes), step)):
            values = self._unscaled(codes[chunk])[:, :columns]
            if zeros is not None:
                self._by_block(Tensor.sub_, values, zeros[chunk])
            self._by_block(Tensor.mul_, values, scales[chunk])
            out[chunk] = values
        out = out.view(*words["codes"].shape[:-1], columns)
        return out.mT if self.transposed else out

    def _unscaled(self, codes: Tensor) -> Tensor:
        if self.element == "e4m3" and codes.is_cpu:
            # torch's cast is several times slower. A finite code's bits, moved into an fp16, are its value over 256.
            halves = codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
            return halves.view(torch.float16).float().mul_(256)
        if self.element in FP8:
            return codes.view(FP8[self.element]).float()
        pairs = _value_pairs(self.element, codes.device).index_select(0, codes.flatten().int())
        return pairs.view(torch.float32).view(len(codes), -1)

    def _for_each_row(self, by_block: Tensor, rows: int) -> Tensor:
        """[..., blocks down, blocks across] as [all rows, blocks across]."""
        height, run, across = self.block[0], rows // self.runs, by_block.shape[-1]
        down = by_block.shape[-2] // self.runs
        repeated = by_block.reshape(-1, down, 1, across).expand(-1, -1, height, -1).flatten(1, 2)
        return repeated[:, :run].reshape(-1, across)

    def _by_block(self, apply: Callable[[Tensor, Tensor], Tensor], values: Tensor, operands: Tensor) -> None:
        """Apply an in-place operation to each row's blocks, with one operand for each block."""
        whole, rest = divmod(values.shape[1], width := self.block[1])
        if whole:
            apply(values[:, : whole * width].unflatten(1, (whole, width)), operands[:, :whole, None])
        if rest:
            apply(values[:, whole * width :], operands[:, whole:])


# The tables are cached, because a copy to a GPU is a host sync.
@functools.cache
def _value_pairs(element: Element, device: torch.device) -> Tensor:
    """A lookup table from a byte to the fp32 values of its two codes, viewed as one 8-byte element."""
    signed = [*_E2M1_MAGNITUDES, *(-magnitude for magnitude in _E2M1_MAGNITUDES)]
    values = signed if element == "e2m1" else [float(code - _INT4_BIAS) for code in range(16)]
    pairs = [(low, high) for high in values for low in values]
    return torch.tensor(pairs, dtype=torch.float32, device=device).view(torch.int64).flatten()


@functools.cache
def _powers_of_two(device: torch.device) -> Tensor:
    """The value of each E8M0 byte."""
    powers = [2.0 ** (byte - _E8M0_BIAS) for byte in range(255)]
    return torch.tensor([*powers, math.nan], dtype=torch.float32, device=device)
