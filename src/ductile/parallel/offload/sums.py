"""A window's sums in host memory. A bucket's sums visit the GPU once a round, to be added to."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ductile.parallel.offload.link import HostLink, Transfer

UNITS_ON_GPU = 2
"""The most units whose sums take GPU memory at once: one that is being added to, and one on its way back."""

B = TypeVar("B", bound=Hashable)


class HostSums(Generic[B]):
    """One flat tensor for each bucket, of the given length."""

    def __init__(self, link: HostLink, lengths: Mapping[B, int], dtype: torch.dtype) -> None:
        self._link, self._lengths, self._dtype = link, lengths, dtype
        self._memory: dict[B, list[tuple[Tensor, weakref.ref[object]]]] = defaultdict(list)
        self._leaving: dict[B, Transfer] = {}
        self.clear()

    def clear(self) -> None:
        self._on_host: dict[B, Tensor] = {}  # A bucket that is missing is all zeros, and is not uploaded.
        self._on_gpu: dict[B, tuple[Tensor, Transfer | None]] = {}

    def prefetch(self, bucket: B) -> None:
        """Start the upload of a bucket's sums, unless it has started or they are zero."""
        if bucket in self._on_host and bucket not in self._on_gpu:
            if download := self._leaving.pop(bucket, None):
                download.wait()
            flat = torch.empty_like(self._on_host[bucket], device=self._link.gpu)
            self._on_gpu[bucket] = flat, self._link.upload([(flat, self._on_host[bucket])])

    def on_gpu(self, bucket: B) -> Tensor:
        """The bucket's sums, to add to. Then call `store`."""
        self.prefetch(bucket)
        if bucket not in self._on_gpu:
            self._on_gpu[bucket] = torch.zeros(self._lengths[bucket], dtype=self._dtype, device=self._link.gpu), None
        flat, transfer = self._on_gpu[bucket]
        if transfer:
            transfer.wait()
        return flat

    def store(self, bucket: B) -> None:
        """Start the download of what `on_gpu` returned.

        The compute stream first waits for earlier downloads that are not much larger. They have had the time of a
        unit's backward, or they take little. So a small bucket does not wait for the large one that has just left.
        """
        if bucket not in self._on_host:
            self._on_host[bucket] = self.unused(bucket)
        flat = self._on_gpu.pop(bucket)[0]
        self._link.retire(up_to=2 * flat.nbytes)
        self._leaving[bucket] = self._link.download([(self._on_host[bucket], flat)])

    def drop(self, bucket: B) -> None:
        """Called in place of `on_gpu` and `store` if there is nothing to add."""
        self._on_gpu.pop(bucket, None)

    def on_host(self, bucket: B) -> Tensor:
        """The bucket's sums. The host must `settle` before it touches them."""
        if bucket not in self._on_host:
            self._link.settle()
            self._on_host[bucket] = self.unused(bucket).zero_()
        return self._on_host[bucket]

    def unused(self, bucket: B) -> Tensor:
        """Uninitialised memory for a bucket. Pinning is slow, so memory is used again once no tensor refers to it."""
        pool = self._memory[bucket]
        place = next((index for index, (_, user) in enumerate(pool) if user() is None), len(pool))
        memory = pool[place][0] if pool[place:] else self._link.zeros(self._lengths[bucket], self._dtype)
        array = memory.numpy()  # It lives as long as any view of the tensor that is made from it.
        pool[place : place + 1] = [(memory, weakref.ref(array))]
        return torch.from_numpy(array)
