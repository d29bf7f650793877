"""Gradient clipping."""

import math
from collections.abc import Mapping

from torch import Tensor

from ductile.errors import NonFiniteError, some
from ductile.kernels.state import clamp
from ductile.optim.norm import tensor_norms
from ductile.state.options import Clip
from ductile.transport.group import Group

_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_


def start_clipping(gradients: Mapping[str, Tensor], clip: Clip, group: Group) -> tuple[float, list[float]]:
    """Collective. Refuse non-finite gradients before anything changes, then clip them by value, in place.

    Returns the global norm from before clipping, and the factor by which the limits on norms scale each gradient. The
    update applies those factors as it reads the gradients, which saves a pass over memory.
    """
    pieces = list(gradients.values())
    norms = tensor_norms(pieces, group)
    if bad := [name for name, norm in zip(gradients, norms, strict=True) if norm == math.inf]:
        raise NonFiniteError(f"the gradient of {some(bad, 3)} holds an infinity or a NaN; nothing was updated")
    before = math.hypot(*norms)
    if clip.value is not None:
        clamp(pieces, clip.value)
        if clip.tensor_norm or clip.norm:
            norms = tensor_norms(pieces, group)
    factors = [_factor(norm, clip.tensor_norm) for norm in norms]
    overall = _factor(math.hypot(*(norm * factor for norm, factor in zip(norms, factors, strict=True))), clip.norm)
    return before, [factor * overall for factor in factors]


def _factor(norm: float, limit: float | None) -> float:
    return 1.0 if limit is None else min(1.0, limit / (norm + _EPS))
