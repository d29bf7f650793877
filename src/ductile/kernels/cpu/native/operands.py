"""The C kernels' description of a weight matrix and its adapter, or of a stack of them."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ductile.kernels.cpu.native.matmul import ADD_ROUNDED, STORE
from ductile.kernels.nf4 import PackedNf4

Gradients = Sequence[Tensor | None]
"""Gradient buffers for the base weight, LoRA A and LoRA B. bf16 ones are overwritten, and fp32 ones are added to."""


class _OperandStruct(ctypes.Structure):
    _fields_ = (  # as in projections.c
        *((name, ctypes.c_void_p) for name in ("values", "scales", "codebook")),
        *((name, ctypes.c_int64) for name in ("block_bits", "outputs", "inputs", "transposed", "stride")),
        *((name, ctypes.c_void_p) for name in ("a", "b")),
        ("rank", ctypes.c_int64),
        ("scale", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in ("d_values", "d_a", "d_b")),
        ("mode", ctypes.c_int64),
    )


@dataclass(frozen=True)
class Operand:
    weight: Tensor | PackedNf4  # [outputs, inputs] in bf16, with one stride of 1. A stack has no gaps.
    a: Tensor | None = None  # A and B are contiguous.
    b: Tensor | None = None
    scale: float = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        weight = self.weight
        return (weight.outputs, weight.inputs) if isinstance(weight, PackedNf4) else tuple(weight.shape[-2:])

    @property
    def rank(self) -> int:
        return 0 if self.a is None else self.a.shape[-2]

    def as_struct(self, gradients: Gradients = (None, None, None)) -> ctypes.Array[Any]:
        """The C struct for one call. It must not be cached, since all-gathered weights may move between calls."""
        weight, (outputs, inputs) = self.weight, self.shape
        if isinstance(weight, PackedNf4):
            addresses = weight.codes.data_ptr(), weight.scales.data_ptr(), weight.codebook.data_ptr()
            layout = weight.transposed, outputs if weight.transposed else inputs
            values = *addresses, weight.block.bit_length() - 1, outputs, inputs, *layout
        else:
            transposed = weight.stride(-1) != 1
            values = weight.data_ptr(), 0, 0, 0, outputs, inputs, transposed, weight.stride(-1 if transposed else -2)
        a, b, *wanted = (None if tensor is None else tensor.data_ptr() for tensor in (self.a, self.b, *gradients))
        mode = ADD_ROUNDED if any(g is not None and g.dtype == torch.float32 for g in gradients) else STORE
        return (_OperandStruct * 1)(_OperandStruct(*values, a, b, self.rank, self.scale, *wanted, mode))
