"""Orthogonalising one whole matrix."""

import torch
from torch import Tensor

from ductile.state.options import Coefficients, Muon

_MIN_NORM = 1e-7
# Squaring the matrix squares its condition number, so the Gram form goes back to the matrix after this many steps.
_GRAM_STEPS = (2, 3)


def orthogonalise(matrix: Tensor, options: Muon) -> Tensor:
    """Newton-Schulz iterations in the matrix's dtype."""
    tall = matrix.shape[0] > matrix.shape[1]
    # Keeps the bits: a fresh copy is aligned the same way on every layout, and each matrix gets products of its own.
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
    gram = x @ x.T
    a, b, c = schedule[0]
    z = torch.addmm(gram, gram, gram, beta=b, alpha=c)
    lead, rest = a, z  # the steps so far are lead + rest, kept apart so that the identity costs no precision
    for next_a, b, c in schedule[1:]:
        half = torch.addmm(gram, gram, z, beta=a)
        gram = torch.addmm(half, z, half, beta=a)
        a, z = next_a, torch.addmm(gram, gram, gram, beta=b, alpha=c)
        lead, rest = lead * a, torch.addmm(rest, z, rest, beta=a).add_(z, alpha=lead)
    return torch.addmm(x, rest, x, beta=lead)
