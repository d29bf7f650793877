"""NF4 dequantization by the C kernel, or else by bitsandbytes."""

import torch
from torch import Tensor

from ductile.kernels.cpu import bitsandbytes
from ductile.kernels.cpu.native.library import available, call
from ductile.kernels.nf4 import codebook


def decode_nf4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    block = codes.shape[1] * 2
    if dtype == torch.bfloat16 and block % 32 == 0 and available():
        assert scales.numel() == len(codes)
        out = codes.new_empty(len(codes), block, dtype=dtype)
        call("decode_nf4", codes.contiguous(), scales.contiguous(), codebook(), out, *out.shape)
        return out
    return bitsandbytes.decode(codes, scales, dtype) if bitsandbytes.decodes_exactly(dtype, block) else NotImplemented
