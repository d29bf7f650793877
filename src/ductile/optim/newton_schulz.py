"""Orthogonalising one whole matrix."""

import torch
from torch import Tensor

from ductile.kernels.cpu.products import is_ours, product, symmetric_product
from ductile.state.options import Coefficients, Muon

_MIN_NORM = 1e-7
# Squaring the matrix squares its condition number, so the Gram form goes back to the matrix after this many steps.
_GRAM_STEPS = (2, 3)
_BAND = 192


def orthogonalise(matrix: Tensor, options: Muon) -> Tensor:
    """Newton-Schulz iterations in the matrix's dtype."""
    tall = matrix.shape[0] > matrix.shape[1]
    # Keeps the bits: a fresh copy is aligned the same way on every layout, and each matrix gets products of its own.
    # Our own kernel reads either order as fast, so for it nothing is transposed.
    if tall and is_ours(matrix):
        x = matrix.clone(memory_format=torch.contiguous_format).T
    else:
        x = (matrix.T if tall else matrix).clone(memory_format=torch.contiguous_format)
    wide = torch.promote_types(x.dtype, torch.float32)
    x = x.div_(torch.linalg.vector_norm(x, dtype=wide).clamp_(min=_MIN_NORM))
    schedule = [options.coefficients[min(step, len(options.coefficients) - 1)] for step in range(options.steps)]
    if options.gram and x.shape[1] > 1.5 * x.shape[0]:
        first, later = _GRAM_STEPS
        x = _gram_steps(x, schedule[:first])
        for start in range(first, len(schedule), later):
            x = _gram_steps(x, schedule[start : start + later])
    else:
        for coefficients in schedule:
            x = _gram_steps(x, [coefficients])
    return x.T if tall else x


def _gram_steps(x: Tensor, schedule: list[Coefficients]) -> Tensor:
    """Each step is X = (a + Z)X with Z = bA + cAA and A = XX'. Several share one product with the wide X."""
    gram = _symmetric(x, x.T)
    a, b, c = schedule[0]
    z = _symmetric(gram, gram, gram, b, c)
    lead, rest = a, z  # the steps so far are lead + rest, kept apart so that the identity costs no precision
    for next_a, b, c in schedule[1:]:
        half = _symmetric(gram, z, gram, a)
        gram = _symmetric(z, half, half, a)
        a, z = next_a, _symmetric(gram, gram, gram, b, c)
        lead, rest = lead * a, _symmetric(z, rest, rest, a).add_(z, alpha=lead)
    return product(rest, x, x, beta=lead) if x.is_contiguous() else product(x.T, rest.T, x.T, beta=lead).T


def _symmetric(left: Tensor, right: Tensor, added: Tensor | None = None, beta: float = 0, alpha: float = 1) -> Tensor:
    """beta x added + alpha x left right, where that is symmetric, as all polynomials in one Gram matrix are.

    A CPU computes it a band of rows at a time, from the diagonal on, and mirrors the rest.
    """
    if is_ours(left, right):
        return symmetric_product(left, right, added, beta=beta, alpha=alpha)
    size = len(left)
    added = left.new_empty(()).expand(size, size) if added is None else added
    if not left.is_cpu or size < 2 * _BAND:
        return torch.addmm(added, left, right, beta=beta, alpha=alpha)
    out = left.new_empty(size, size)
    for start in range(0, size, _BAND):
        band, stop = slice(start, start + _BAND), start + _BAND
        part = torch.addmm(added[band, start:], left[band], right[:, start:], beta=beta, alpha=alpha)
        out[band, start:] = part
        if stop < size:
            out[stop:, band] = part[:, _BAND:].T
    return out
