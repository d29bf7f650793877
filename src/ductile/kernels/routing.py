"""Sorting and counting a router's choices, on their own device and with no host sync."""

from typing import NamedTuple

import torch
from torch import Tensor

from ductile.kernels.choice import Operation


class SortedChoices(NamedTuple):
    """A row is one token's one choice. Rows are sorted by expert, and an expert's rows stay in their first order."""

    starts: Tensor  # [experts + 1]: each expert's first row. Choices of no expert come last, from the last start on
    order: Tensor  # for each row, its place among the flattened choices
    tokens: Tensor  # for each row, its token
    rows: Tensor  # for each choice, its row


@Operation
def sort_choices(chosen: Tensor, experts: int) -> SortedChoices:
    """`chosen` is [tokens, choices]. All results are int64."""
    flat = chosen.flatten().long()
    keys, order = flat.where((flat >= 0) & (flat < experts), experts).sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(experts + 1, device=keys.device))
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return SortedChoices(starts, order, order // chosen.shape[1], rows)


@Operation
def count_values(values: Tensor, bins: int) -> Tensor:
    """How often each of 0 to `bins` - 1 is in a vector of integers from 0 to `bins`. A GPU's `bincount` would sync."""
    edges = torch.arange(bins + 1, dtype=values.dtype, device=values.device)
    return torch.searchsorted(values.sort().values, edges).diff()
