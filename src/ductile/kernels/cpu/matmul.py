"""A CPU's matmuls."""

from typing import Any

import torch
from torch import Tensor

from ductile.kernels import matmul as operations
from ductile.kernels.cpu.native import matmul as native

_BAND = 192

matmul = native.matmul


def symmetric_matmul(left: Tensor, right: Tensor, added: Tensor | None, *, beta: float, alpha: float) -> Tensor:
    """Without our kernel, a band of rows at a time from the diagonal on. The rest is mirrored."""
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
    """Torch's matmuls get the wide matrix in row-major order. Ours read either order as fast."""
    if len(matrix) <= matrix.shape[1] or native.is_native(matrix):
        return NotImplemented
    return operations.normalised_wide.plain(matrix.T, floor)
