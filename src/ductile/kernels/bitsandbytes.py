"""bitsandbytes' NF4 decoder, which on a CPU is three times as fast as plain tensor operations."""

import functools
import importlib
import logging
import sys
from collections.abc import Callable

import torch
from torch import Tensor

Decode = Callable[[Tensor, Tensor, torch.dtype], Tensor]


@functools.cache
def checked_decoder(plain: Decode, device: torch.device, dtype: torch.dtype, block: int) -> Decode:
    """Keeps the bits: its kernel is used only if it is there, and gives the very values of `plain` on a sample."""
    if dtype not in (torch.float32, torch.float16, torch.bfloat16) or block not in (32, 64, 128, 256, 512, 1024):
        return plain
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(256, (67, block // 2), dtype=torch.uint8, generator=generator, device="cpu").to(device)
    scales = torch.rand(67, 1, dtype=torch.float32, generator=generator, device="cpu").to(device)
    try:
        _import_quietly()
        same = torch.equal(_decode(codes, scales, dtype), plain(codes, scales, dtype))
    except Exception:  # It is not installed, or has nothing for this device.
        same = False
    return _decode if same else plain


def _decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    shape = len(codes), codes.shape[1] * 2
    return torch.ops.bitsandbytes.dequantize_4bit(codes.view(-1, 1), scales.view(-1), shape[1], "nf4", shape, dtype)


def _import_quietly() -> None:
    """If it can import `kernels`, it tries to download another kernel and run it; and if not, it warns."""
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
