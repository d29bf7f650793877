"""The CPU back end of `kernels.matmul`."""

from typing import Any

import torch
from torch import Tensor

from ductile.kernels import matmul as operations
from ductile.kernels.cpu.native import matmul as native

_BAND = 192

matmul = native.matmul


def symmetric_matmul(left: Tensor, right: Tensor, added: Tensor | None, *, beta: float, alpha: float) -> Tensor:
    """Without the C kernel, compute the upper triangle in blocks of rows, and mirror it."""
    if native.is_native(left, right):
        return native.symmetric_matmul(left, right, added, beta=beta, alpha=alpha)
    size = len(left)
    added, beta = (left.new_empty(()).expand(size, size), 0) if added is None else (added, beta)
    if size < 2 * _BAND:
        return torch.addmm(added, left, right, beta=beta, alpha=alpha)
    out = left.new_empty(size, size)
    for start in range(0, size, _BAND):
        band, stop = slice(start, start + _BAND), start + _BAND
        part = torch.addmm(added[band, start:], left[band], right[:, start:], beta=beta, alpha=alpha)
        out[band, start:] = part
        if stop < size:
            out[stop:, band] = part[:, _BAND:].T
    return out


def normalised_wide(matrix: Tensor, floor: float) -> Any:
    """Make the wide matrix row-major for torch's matmuls. The C matmul is as fast with either order."""
    if len(matrix) <= matrix.shape[1] or native.is_native(matrix):
        return NotImplemented
    return operations.normalised_wide.plain(matrix.T, floor)
