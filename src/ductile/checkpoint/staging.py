"""The copy of a rank's state that a background save writes from. Training waits for it, so it takes one pass."""

import concurrent.futures
import threading
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ductile.errors import StateError
from ductile.internals import write_count
from ductile.transport.device import host_buffer, synchronize

_BLOCK_BYTES = 1 << 21  # A block of this size is still in the cache when it is summed.


class Staging:
    """Host buffers that are kept from save to save, because fresh memory costs several times the copy."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}
        self.user: concurrent.futures.Future[Any] | None = None  # the save that reads them

    @torch.no_grad()
    def copy(self, tensors: Mapping[str, Tensor], watched: Collection[str]) -> tuple[dict[str, Tensor], bool]:
        """Copy flat tensors once the last save is done. Also returns `surely_finite` of the `watched` ones."""
        if self.user is not None:
            concurrent.futures.wait([self.user])
        copies = {key: self._buffer_for(key, tensor) for key, tensor in tensors.items()}
        sums = []
        for key, tensor in tensors.items():
            copy, step = copies[key], _BLOCK_BYTES // tensor.element_size()
            cut = tensor.is_cpu and tensor.numel() > step
            for source, target in zip(tensor.split(step), copy.split(step), strict=True) if cut else [(tensor, copy)]:
                target.copy_(source, non_blocking=True)
                if key in watched:
                    sums.append(source.sum())
        for device in {tensor.device for tensor in tensors.values()}:
            synchronize(device)
        return copies, _all_finite(sums)

    def _buffer_for(self, key: str, tensor: Tensor) -> Tensor:
        buffer = self._buffers.get(key)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            buffer = self._buffers[key] = host_buffer(tensor)
        return buffer


@torch.no_grad()
def surely_finite(tensors: Iterable[Tensor]) -> bool:
    """True only if every element is finite.

    A sum keeps any infinity or NaN, and is the cheapest pass over a tensor. It can also overflow, so False only means
    that a closer look is needed.
    """
    return _all_finite([tensor.sum() for tensor in tensors])


def _all_finite(scalars: list[Tensor]) -> bool:
    by_device = ([scalar for scalar in scalars if scalar.device == device] for device in {s.device for s in scalars})
    return all(bool(torch.stack(same).isfinite().all()) for same in by_device)


class Loan:
    """Offloaded weights and optimizer state, which a background save writes from where they are, without a copy.

    An optimizer step and a load wait for `returned`. Any other write to them fails the save.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = {key: (tensor, write_count(tensor)) for key, tensor in tensors.items()}
        self.returned = threading.Event()

    def give_back(self) -> None:
        """Called once the tensors have been read."""
        changed = [key for key, (tensor, count) in self._tensors.items() if write_count(tensor) != count]
        self.returned.set()
        if changed:
            raise StateError(f"{changed[0]} was changed while it was saved in the background; nothing was saved")
