"""Counting a router's choices on a CPU, where `bincount` needs no host sync."""

from torch import Tensor


def count_values(values: Tensor, bins: int) -> Tensor:
    return values.bincount(minlength=bins)[:bins]
