"""The trial of sorting a router's choices."""

import torch

from ductile.kernels.routing import sort_choices
from ductile.kernels.trials.trial import Trial, require_same_bits


def trials() -> list[Trial]:
    return [Trial(sort_choices.name, _sort)]


def _sort(device: torch.device) -> None:
    """The input spans several blocks, and has an expert that nobody chose and some invalid expert indices."""
    chosen = torch.randint(-1, 6, (803, 8), generator=torch.Generator().manual_seed(0), device="cpu")
    chosen[chosen == 1] = 2
    ours = sort_choices.on(device.type)(chosen.to(device), 5)
    require_same_bits(ours, sort_choices.plain(chosen, 5), "differs from its plain form")
