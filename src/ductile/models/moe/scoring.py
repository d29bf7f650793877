"""Finding out from a router's outputs how it turns logits into probabilities, which a load-balancing loss needs."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ductile.internals import own_buffers, own_children, own_parameters
from ductile.models.isolation import probing, shallow_copy

Scoring = Callable[[Tensor], Tensor]
"""Maps logits of [tokens, experts] to probabilities that sum to 1 for each token."""

_TOKENS = 8


def logits_in(output: Any, experts: int) -> Tensor | None:
    """The first of a router's outputs that has a floating-point value for each expert."""
    tensors = (t for t in (output if isinstance(output, tuple) else (output,)) if isinstance(t, Tensor))
    return next((t for t in tensors if t.is_floating_point() and t.shape[-1] == experts), None)


def scoring_of(router: Any) -> Scoring | None:
    """The router's own `score_fn`, softmax or sigmoid: whichever explains its weights on a sample. Otherwise None.

    Routers may renormalise or scale the weights of a token's experts, so only the ratios between them are compared.
    """
    own = [functools.partial(_normalised, router.score_fn)] if callable(getattr(router, "score_fn", None)) else []
    candidates: list[Scoring] = [*own, _softmax, functools.partial(_normalised, torch.sigmoid)]
    with suppress(Exception), probing():  # A router may need other arguments, or return no choices.
        logits, chosen, weights = _route_sample(router)
        for scoring in candidates:
            predicted = scoring(logits).gather(1, chosen)
            if torch.allclose(F.normalize(predicted, p=1), F.normalize(weights, p=1), atol=1e-4):
                return scoring
    return None


def _softmax(logits: Tensor) -> Tensor:
    return logits.softmax(dim=1)


def _normalised(score: Callable[[Tensor], Tensor], logits: Tensor) -> Tensor:
    return F.normalize(score(logits), p=1, dim=1, eps=1e-20)


def _route_sample(router: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, chosen experts and weights that a copy of the router, with random weights, gives a few tokens."""
    (experts, width), generator = router.weight.shape, torch.Generator().manual_seed(0)
    twin, fewest = _copy_with_ones(router).eval(), min(2, experts)  # One choice alone has no ratio.
    twin.weight.normal_(std=width**-0.5, generator=generator)
    twin.top_k = max(getattr(router, "top_k", 0), fewest)
    # Some routers take their selection bias as a further argument.
    biases = [torch.zeros(experts) for name in inspect.signature(twin.forward).parameters if name.endswith("bias")]
    output = twin.forward(torch.randn(_TOKENS, width, generator=generator), *biases)
    logits = logits_in(output, experts)
    (chosen,) = (t for t in output if not t.is_floating_point())
    (weights,) = (t for t in output if t is not logits and t.is_floating_point() and t.shape == chosen.shape)
    if logits is None or chosen.shape[1] < fewest:
        raise ValueError("the router's outputs do not show how it scores")
    return logits.float(), chosen.long(), weights.float()


def _copy_with_ones(module: nn.Module) -> Any:
    """The original's tensors may be sharded or on the meta device, so only their shapes are read."""
    twin = shallow_copy(module)
    for table in own_parameters(twin), own_buffers(twin):
        table.update({name: torch.ones(tensor.shape) for name, tensor in table.items() if tensor is not None})
    own_children(twin).update({name: _copy_with_ones(child) for name, child in module.named_children()})
    return twin
