"""Counting a router's choices where reading them costs nothing."""

from torch import Tensor


def count_values(values: Tensor, bins: int) -> Tensor:
    return values.bincount(minlength=bins)[:bins]
