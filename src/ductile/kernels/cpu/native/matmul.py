"""Matmuls by the C kernel where it is faster, and otherwise by torch. In the C sources a matmul is called `product`."""

import functools

import torch
from torch import Tensor

from ductile.internals import cpu_has_amx
from ductile.kernels import matmul as operations
from ductile.kernels.cpu.native.library import available, call, takes
from ductile.kernels.state import IntegerSums

STORE, ADD_ROUNDED, _SYMMETRIC = range(3)  # as in product.h
_MAX_THREADS = 4  # The kernel's simple split of the work does not scale further.
_has_amx = functools.cache(cpu_has_amx)  # With AMX, torch's own matmuls are far faster.


def is_native(*operands: Tensor) -> bool:
    """Whether the C matmul runs on these. Keeps the bits: the dtype, CPU and thread count decide, never the layout."""
    return takes(*operands) and in_use()


def in_use() -> bool:
    return not _has_amx() and torch.get_num_threads() <= _MAX_THREADS and available()


def matmul(
    left: Tensor,
    right: Tensor,
    added: Tensor | None = None,
    *,
    beta: float = 1.0,
    alpha: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """alpha x (left @ right) + beta x added, outside autograd. `out` may be `added`."""
    if is_native(left, right, *(t for t in (added, out) if t is not None)) and (out is None or out.stride(1) == 1):
        out = left.new_empty(left.shape[0], right.shape[1]) if out is None else out
        return _run(left, right, out, STORE, added, alpha, beta)
    return operations.matmul.plain(left, right, added, beta=beta, alpha=alpha, out=out)


def symmetric_matmul(left: Tensor, right: Tensor, added: Tensor | None, *, beta: float, alpha: float) -> Tensor:
    """A `matmul` that computes only half of a symmetric result. The operands must satisfy `is_native`."""
    return _run(left, right, left.new_empty(len(left), len(left)), _SYMMETRIC, added, alpha, beta)


def add_matmul(sums: Tensor | IntegerSums, left: Tensor, right: Tensor) -> None:
    """`sums += left @ right`. Keeps the bits: the term is rounded first, as if it had been sent between ranks."""
    if isinstance(sums, Tensor) and is_native(left, right) and takes(sums, dtype=torch.float32) and sums.stride(1) == 1:
        _run(left, right, sums, ADD_ROUNDED, None, 1.0, 0.0)
    else:
        sums.add_(matmul(left, right))


def strided(matrix: Tensor) -> Tensor:
    """The matrix, copied only if neither of its strides is 1, which the kernels need."""
    return matrix if 1 in matrix.stride() else matrix.contiguous()


def _run(
    left: Tensor, right: Tensor, out: Tensor, mode: int, added: Tensor | None, alpha: float, beta: float
) -> Tensor:
    (rows, depth), (other_depth, columns) = left.shape, right.shape
    if depth != other_depth or out.shape != (rows, columns):
        raise RuntimeError(f"{tuple(left.shape)} times {tuple(right.shape)} cannot give {tuple(out.shape)}")
    left, right = strided(left), strided(right)
    if added is not None:
        added = added.expand(rows, columns)
        added = added if added.stride(1) == 1 else added.contiguous()
    result = out, out.stride(0), mode, added, 0 if added is None else added.stride(0)
    call("product", left, *left.stride(), right, *right.stride(), rows, depth, columns, *result, alpha, beta)
    return out
