"""The only place where Triton kernels are launched, and the checks and tiling that they share."""

from typing import Any

import torch
from torch import Tensor

HALF = (torch.bfloat16, torch.float16)
FLOATS = (*HALF, torch.float32)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch a kernel whose first argument is a tensor. Meta tensors skip the launch, for counting memory."""
    if all(grid) and not arguments[0].is_meta:
        kernel[grid](*arguments, **options)


def takes(*tensors: Tensor, dtypes: tuple[torch.dtype, ...] = FLOATS) -> bool:
    """Whether these are dense tensors of one of these dtypes, on one device, outside autocast and torch.compile."""
    first = tensors[0]
    if first.dtype not in dtypes or torch.compiler.is_compiling():
        return False
    if not first.is_meta and torch.is_autocast_enabled(first.device.type):
        return False
    return all(t.dtype == first.dtype and t.device == first.device and t.layout == torch.strided for t in tensors)


def tiled(rows: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The grid and the tile of an elementwise kernel. Tiles are narrow, so that few lanes idle at a width like 768."""
    columns = min(256, 1 << (width - 1).bit_length())
    height = 4096 // columns
    return (-(-rows // height), -(-width // columns)), (height, columns)
