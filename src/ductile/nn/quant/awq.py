"""AWQ's 4-bit GEMM layout.

`qweight` is int32 [inputs, outputs / 8]. `qzeros` is the same for each group of inputs, and `scales` is
[groups, outputs]. A weight is (q - zero) x scale.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from ductile.errors import InputError
from ductile.files.dtypes import PRECISIONS
from ductile.layout.piece import Shape

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of an int32 that holds each of its 8 columns, 0 being the lowest
_CPU_ELEMENTS = 1 << 16


@dataclass(frozen=True, eq=False)
class AWQ:
    """The tensors of a matrix that is already in AWQ's GEMM layout. For experts, each has them as its first dim."""

    qweight: Tensor
    qzeros: Tensor
    scales: Tensor


@dataclass(frozen=True)
class AwqFormat:
    group: int
    scales: Literal["fp32", "bf16", "fp16"] = "fp16"
    kind: Literal["awq"] = "awq"
    label: ClassVar[str] = "AWQ"

    def shapes(self, name: str, outputs: int, inputs: int) -> dict[str, tuple[Shape, torch.dtype]]:
        """The shape and dtype of each tensor of one matrix, as AWQ stores them."""
        if self.group < 1 or inputs % self.group:
            raise InputError(f"{name}: the AWQ group of {self.group} does not divide its {inputs} inputs")
        if outputs % 8:
            raise InputError(f"{name}: AWQ packs 8 outputs to a word, and it has {outputs}")
        return {
            "qweight": ((inputs, outputs // 8), torch.int32),
            "qzeros": ((inputs // self.group, outputs // 8), torch.int32),
            "scales": ((inputs // self.group, outputs), PRECISIONS[self.scales]),
        }

    def parts(self, experts: Shape, outputs: int, inputs: int) -> dict[str, tuple[Shape, torch.dtype]]:
        """Each parameter's shape and dtype. All are int32, so scales are never cast and share the all-gather."""
        return {
            part: ((*experts, rows, columns * dtype.itemsize // 4), torch.int32)
            for part, ((rows, columns), dtype) in self.shapes("a matrix", outputs, inputs).items()
        }

    def decode(self, words: Mapping[str, Tensor], outputs: int, inputs: int, dtype: torch.dtype) -> Tensor:
        """One matrix as [outputs, inputs], or a stack of them. It is scaled in fp32, and rounded once."""
        packed = words["qweight"].view(-1, self.group, outputs // 8)
        shifts = _shifts(packed.device)

        def unpack(tensor: Tensor) -> Tensor:
            return (tensor[..., None] >> shifts).bitwise_and_(15).flatten(-2).float()

        zeros = unpack(words["qzeros"]).view(-1, 1, outputs)
        scales = words["scales"].view(PRECISIONS[self.scales]).float().view(-1, 1, outputs)
        out = packed.new_empty(len(packed), self.group, outputs, dtype=dtype)
        step = max(1, (_CPU_ELEMENTS if packed.is_cpu else 1 << 26) // (self.group * outputs))
        for q, zero, scale, part in zip(*(t.split(step) for t in (packed, zeros, scales, out)), strict=True):
            part.copy_(unpack(q).sub_(zero).mul_(scale))
        return out.view(*words["qweight"].shape[:-1], outputs).mT


@functools.cache
def _shifts(device: torch.device) -> Tensor:
    """Cached, because a copy to a GPU is a host sync."""
    return torch.tensor(_NIBBLES, dtype=torch.int32, device=device) * 4
