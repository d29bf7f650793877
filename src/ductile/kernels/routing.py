"""Sorting and counting a router's choices on their device, with no host sync."""

from typing import NamedTuple

import torch
from torch import Tensor

from ductile.kernels.choice import Operation


class SortedChoices(NamedTuple):
    """The result of a stable sort by expert. A row is one (token, choice) pair."""

    starts: Tensor  # [experts + 1]: each expert's first row. The last entry starts the rows with an invalid expert
    order: Tensor  # for each row, its index in the flattened choices
    tokens: Tensor  # for each row, its token
    rows: Tensor  # for each choice, its row


@Operation
def sort_choices(chosen: Tensor, experts: int) -> SortedChoices:
    """Sort [tokens, choices] expert indices by expert. All results are int64."""
    flat = chosen.flatten().long()
    keys, order = flat.where((flat >= 0) & (flat < experts), experts).sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(experts + 1, device=keys.device))
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return SortedChoices(starts, order, order // chosen.shape[1], rows)


@Operation
def count_values(values: Tensor, bins: int) -> Tensor:
    """Count each of 0 to `bins` - 1 in a vector, and ignore the value `bins`. `bincount` would sync on a GPU."""
    edges = torch.arange(bins + 1, dtype=values.dtype, device=values.device)
    return torch.searchsorted(values.sort().values, edges).diff()
