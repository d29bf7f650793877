"""Orthogonalising whole matrices with Newton-Schulz iterations."""

import itertools

import torch
from torch import Tensor

from ductile.kernels.matmul import batched_matmul, matmul, normalise_batch, normalised_wide, symmetric_matmul
from ductile.state.options import Coefficients, Muon

_MIN_NORM = 1e-7
# Squaring the matrix squares its condition number, so the Gram form goes back to the matrix after this many steps.
_GRAM_STEPS = (2, 3)
_LARGE_SIDE = 2048  # If both sides are this long, one matrix's matmuls fill a GPU.


def orthogonalise_all(matrices: Tensor, options: Muon) -> None:
    """Orthogonalise each matrix in the last two dims, in place. A GPU takes small matrices as one batch.

    Keeps the bits: whether to batch depends on a matrix's shape, and not on how many matrices there are.
    """
    if matrices.is_cpu or min(matrices.shape[-2:]) >= _LARGE_SIDE:
        for index in itertools.product(*map(range, matrices.shape[:-2])):
            matrices[index].copy_(orthogonalise(matrices[index], options))
        return
    if matrices.stride(-1) > matrices.stride(-2):  # The matmuls read either order, so no copy need transpose.
        matrices = matrices.mT
    *counts, rows, columns = matrices.shape
    x = matrices.new_empty(torch.Size(counts).numel(), rows, columns)
    x.view_as(matrices).copy_(matrices)
    normalise_batch(x, _MIN_NORM)
    x = _iterate(x.mT, options).mT if rows > columns else _iterate(x, options)
    matrices.copy_(x.unflatten(0, counts))


def orthogonalise(matrix: Tensor, options: Muon) -> Tensor:
    """Newton-Schulz iterations in the matrix's dtype."""
    x = _iterate(normalised_wide(matrix, _MIN_NORM), options)
    return x.T if len(matrix) > matrix.shape[1] else x


def _iterate(x: Tensor, options: Muon) -> Tensor:
    """Run the iterations on a wide matrix of norm 1, or on a batch of them."""
    schedule = [options.coefficients[min(step, len(options.coefficients) - 1)] for step in range(options.steps)]
    if options.gram and x.shape[-1] > 1.5 * x.shape[-2]:
        first, later = _GRAM_STEPS
        x = _gram_steps(x, schedule[:first])
        for start in range(first, len(schedule), later):
            x = _gram_steps(x, schedule[start : start + later])
    else:
        for coefficients in schedule:
            x = _gram_steps(x, [coefficients])
    return x


def _gram_steps(x: Tensor, schedule: list[Coefficients]) -> Tensor:
    """Each step is X = (a + Z)X with Z = bA + cAA and A = XX'. The steps share one matmul with the wide X."""
    gram = _symmetric(x, x.mT)
    a, b, c = schedule[0]
    z = _symmetric(gram, gram, gram, b, c)
    lead, rest = a, z  # The steps so far multiply X by (lead x I + rest). Keeping the identity apart saves precision.
    for next_a, b, c in schedule[1:]:
        half = _symmetric(gram, z, gram, a)
        gram = _symmetric(z, half, half, a)
        a, z = next_a, _symmetric(gram, gram, gram, b, c)
        lead, rest = lead * a, _add(_symmetric(z, rest, rest, a), z, lead)
    multiply = matmul if x.ndim == 2 else batched_matmul
    return multiply(rest, x, x, beta=lead) if x.is_contiguous() else multiply(x.mT, rest.mT, x.mT, beta=lead).mT


def _symmetric(left: Tensor, right: Tensor, added: Tensor | None = None, beta: float = 0, alpha: float = 1) -> Tensor:
    """beta x added + alpha x (left @ right), for a symmetric result such as any polynomial in one Gram matrix."""
    if left.ndim == 2:
        return symmetric_matmul(left, right, added, beta=beta, alpha=alpha)
    return batched_matmul(left, right, added, beta=beta, alpha=alpha, symmetric=True)


def _add(total: Tensor, term: Tensor, factor: float) -> Tensor:
    if total.ndim == 2:
        return total.add_(term, alpha=factor)
    # Keeps the bits: `alpha=` may round differently in a kernel's tail, whose elements depend on the batch size.
    return total.add_(term.to(torch.promote_types(term.dtype, torch.float32)) * factor)
