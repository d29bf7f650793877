"""NF4 dequantization. Every kernel matches the plain form bit for bit."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from ductile.kernels.choice import Operation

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


@dataclass(frozen=True)
class PackedNf4:
    """An NF4 matrix, or a stack of them, in the form that the fused dequantize-and-matmul kernel reads.

    The tensors are contiguous and start on a block boundary. The block size is a power of two, and both it and the
    length of a stored row are multiples of 32.
    """

    codes: Tensor
    scales: Tensor
    codebook: Tensor
    outputs: int
    inputs: int
    block: int
    transposed: bool


@Operation
def decode_nf4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Dequantize [blocks, block / 2] bytes with [blocks, 1] fp32 scales. It scales in fp32, and rounds once."""
    out = codes.new_empty(len(codes), codes.shape[1] * 2, dtype=dtype)
    step = max(1, (1 << 17 if codes.is_cpu else 1 << 26) // out.shape[1])  # so that temporaries stay small
    table = _four_values(codes.device)
    for indices, scale, part in zip(*(t.split(step) for t in (codes.view(torch.uint16), scales, out)), strict=True):
        part.copy_(table.index_select(0, indices.flatten().int()).view(torch.float32).view(part.shape).mul_(scale))
    return out


@functools.cache
def codebook(device: torch.device | str = "cpu") -> Tensor:
    return torch.tensor(CODEBOOK, dtype=torch.float32, device=device)


@functools.cache
def _four_values(device: torch.device) -> Tensor:
    """A lookup table from two bytes of codes to their four fp32 values, viewed as one 16-byte element."""
    pairs = torch.arange(1 << 16, device=device)[:, None] >> torch.tensor([4, 0, 12, 8], device=device)
    return codebook(device)[pairs & 15].view(torch.complex128).flatten()
