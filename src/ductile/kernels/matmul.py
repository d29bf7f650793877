"""Matmuls outside autograd."""

import torch
from torch import Tensor

from ductile.kernels.choice import Operation


@Operation
def matmul(
    left: Tensor,
    right: Tensor,
    added: Tensor | None = None,
    *,
    beta: float = 1.0,
    alpha: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """alpha x (left @ right) + beta x added. `out` may be `added`."""
    if added is None and alpha == 1:
        return torch.mm(left, right, out=out)
    added, beta = (left.new_empty(()), 0) if added is None else (added, beta)
    return torch.addmm(added, left, right, beta=beta, alpha=alpha, out=out)


@Operation
def symmetric_matmul(left: Tensor, right: Tensor, added: Tensor | None, *, beta: float, alpha: float) -> Tensor:
    """A `matmul` whose result is symmetric, so that a kernel may compute only half of it."""
    return matmul.plain(left, right, added, beta=beta, alpha=alpha)


@Operation
def batched_matmul(
    left: Tensor, right: Tensor, added: Tensor | None, *, beta: float, alpha: float = 1.0, symmetric: bool = False
) -> Tensor:
    """`matmul` or `symmetric_matmul` on each matrix of a batch. No matrix's bits depend on the others.

    Keeps the bits: cuBLAS chooses its kernel by the batch size and by the operands' alignment, so each matrix gets its
    own matmul, on fresh copies.
    """
    out = left.new_empty(*left.shape[:2], right.shape[2])
    for index, result in enumerate(out):
        term = None if added is None else added[index].clone()
        result.copy_(matmul.plain(left[index].clone(), right[index].clone(), term, beta=beta, alpha=alpha))
    return out


@Operation
def normalised_wide(matrix: Tensor, floor: float) -> Tensor:
    """Return a copy, transposed if it is tall, and divided by the larger of its Frobenius norm and `floor`.

    Keeps the bits: a fresh copy is aligned the same way on every layout.
    """
    x = matrix.clone(memory_format=torch.contiguous_format)
    x.div_(torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)).clamp_(min=floor))
    return x.T if len(x) > x.shape[1] else x


@Operation
def normalise_batch(matrices: Tensor, floor: float) -> None:
    """Divide each matrix in place by the larger of its Frobenius norm and `floor`, independently of the others."""
    for matrix in matrices:
        matrix.copy_(normalised_wide.plain(matrix.reshape(1, -1), floor).view_as(matrix))
