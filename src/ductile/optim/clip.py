"""Gradient clipping."""

import math

from ductile.errors import NonFiniteError, some
from ductile.kernels.state import clamp
from ductile.optim.step_gradients import StepGradients
from ductile.state.options import Clip

_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_


def start_clipping(gradients: StepGradients, clip: Clip) -> tuple[float, dict[str, float]]:
    """Collective. Refuse non-finite gradients before anything changes, then clip them by value, in place.

    Returns the global norm from before clipping, and the factor by which the limits on norms scale each gradient. The
    update applies those factors as it reads the gradients, which saves a pass over memory.
    """
    names, norms = [*gradients.pieces], gradients.norms()
    if bad := [name for name, norm in zip(names, norms, strict=True) if norm == math.inf]:
        raise NonFiniteError(f"the gradient of {some(bad, 3)} holds an infinity or a NaN; nothing was updated")
    before = math.hypot(*norms)
    if (limit := clip.value) is not None:
        gradients.edit(lambda _, parts: clamp(parts, limit))
        if clip.tensor_norm or clip.norm:
            norms = gradients.norms()
    factors = [_factor(norm, clip.tensor_norm) for norm in norms]
    overall = _factor(math.hypot(*(norm * factor for norm, factor in zip(norms, factors, strict=True))), clip.norm)
    return before, {name: factor * overall for name, factor in zip(names, factors, strict=True)}


def _factor(norm: float, limit: float | None) -> float:
    return 1.0 if limit is None else min(1.0, limit / (norm + _EPS))
