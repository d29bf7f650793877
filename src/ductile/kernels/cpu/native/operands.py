"""A matrix with its adapter, or a stack of them, as the kernels take it."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ductile.kernels.cpu.native.matmul import ADD_ROUNDED, STORE
from ductile.kernels.nf4 import PackedNf4

Gradients = Sequence[
    Tensor | None
]  # of the values as they lie, of A and of B: all bf16 to be written, or all fp32 sums


class _Described(ctypes.Structure):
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
    a: Tensor | None = None  # contiguous, as is B
    b: Tensor | None = None
    scale: float = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        weight = self.weight
        return (weight.outputs, weight.inputs) if isinstance(weight, PackedNf4) else tuple(weight.shape[-2:])

    @property
    def rank(self) -> int:
        return 0 if self.a is None else self.a.shape[-2]

    def described(self, gradients: Gradients = (None, None, None)) -> ctypes.Array[Any]:
        """For one call. Gathered weights may lie elsewhere by the next."""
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
        return (_Described * 1)(_Described(*values, a, b, self.rank, self.scale, *wanted, mode))
