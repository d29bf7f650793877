"""Iterating over flat tensors in chunks, so that temporaries stay small, and on a CPU stay in the cache."""

from collections.abc import Iterator

from torch import Tensor


def chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    length = 1 << 17 if tensors[0].device.type == "cpu" else 1 << 25
    for start in range(0, len(tensors[0]), length):
        yield tuple(tensor[start : start + length] for tensor in tensors)
