"""bitsandbytes' NF4 decoder, which on a CPU is three times as fast as plain tensor operations."""

import functools
import importlib
import logging
import sys

import torch
from torch import Tensor

from ductile.kernels.nf4 import decode_nf4


@functools.cache
def decodes_exactly(dtype: torch.dtype, block: int) -> bool:
    """Keeps the bits: its kernel is used only if it is installed and matches the plain form exactly on a sample."""
    if dtype not in (torch.float32, torch.float16, torch.bfloat16) or block not in (32, 64, 128, 256, 512, 1024):
        return False
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(256, (67, block // 2), dtype=torch.uint8, generator=generator, device="cpu")
    scales = torch.rand(67, 1, dtype=torch.float32, generator=generator, device="cpu")
    try:
        import_quietly()
        return torch.equal(decode(codes, scales, dtype), decode_nf4.plain(codes, scales, dtype))
    except Exception:  # It is not installed, or has nothing for this CPU.
        return False


def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    shape = len(codes), codes.shape[1] * 2
    return torch.ops.bitsandbytes.dequantize_4bit(codes.view(-1, 1), scales.view(-1), shape[1], "nf4", shape, dtype)


def import_quietly() -> None:
    """Import bitsandbytes with the `kernels` package hidden, or it would download code. Silence its warning too."""
    if "bitsandbytes" in sys.modules:
        return
    logger, kernels = logging.getLogger("bitsandbytes"), sys.modules.get("kernels")
    level, sys.modules["kernels"] = logger.level, None  # type: ignore[assignment]
    logger.setLevel(logging.CRITICAL)
    try:
        importlib.import_module("bitsandbytes")
    finally:
        logger.setLevel(level)
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
