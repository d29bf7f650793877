"""Clipping gradients, in place."""

import math
from collections.abc import Mapping

from torch import Tensor

from ductile.errors import NonFiniteError, some
from ductile.optim.norm import tensor_norms
from ductile.state.options import Clip
from ductile.transport.group import Group

_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_


def clip_gradients(gradients: Mapping[str, Tensor], clip: Clip, group: Group) -> float:
    """Collective. Returns the global norm before clipping. Refuses non-finite gradients before it changes any."""
    pieces = list(gradients.values())
    norms = tensor_norms(pieces, group)
    if bad := [name for name, norm in zip(gradients, norms, strict=True) if norm == math.inf]:
        raise NonFiniteError(f"the gradient of {some(bad, 3)} holds an infinity or a NaN; nothing was updated")
    before = math.hypot(*norms)
    if clip.value is not None:
        for piece in pieces:
            piece.clamp_(-clip.value, clip.value)
        if clip.tensor_norm or clip.norm:
            norms = tensor_norms(pieces, group)
    factors = [_factor(norm, clip.tensor_norm) for norm in norms]
    overall = _factor(math.hypot(*(norm * factor for norm, factor in zip(norms, factors, strict=True))), clip.norm)
    for piece, factor in zip(pieces, factors, strict=True):
        if factor * overall < 1:
            piece.mul_(factor * overall)
    return before


def _factor(norm: float, limit: float | None) -> float:
    return 1.0 if limit is None else min(1.0, limit / (norm + _EPS))
