"""A bucket's pieces in host memory, and their copy on the GPU, which is in the compute dtype."""

import torch
from torch import Tensor

from ductile.internals import write_count
from ductile.parallel.offload.link import HostLink, Transfer


class HostWeights:
    """Fills `flat`, on the GPU, from `stored`, in host memory.

    If `stored` is wider, as fp32 masters are, it travels only once a window, and its rounded values serve the rest. A
    `resident` `flat` just keeps them. Any other has memory only from `fetch` to `release`, so they go back to the host.
    """

    def __init__(self, link: HostLink, flat: Tensor, dtype: torch.dtype, *, resident: bool) -> None:
        self._link, self._flat, self._resident = link, flat, resident
        self.stored = link.zeros(len(flat), dtype)
        narrower = flat.itemsize < dtype.itemsize
        self._rounded = flat if resident else link.zeros(len(flat), flat.dtype) if narrower else None
        self._rounded_at: int | None = None  # the write count of `stored`, while `_rounded` has its values
        self._fetched = False
        self._arriving: tuple[Transfer, Tensor, int | None] | None = None
        self._leaving: Transfer | None = None

    def fetch(self, *, steady: bool) -> None:
        """Start the upload, unless it has started. `steady` says that no piece changes before `forget` is called."""
        if self._fetched:
            return
        flat, writes = self._flat, write_count(self.stored)
        source = self._rounded if self._rounded is not None and self._rounded_at == writes else self.stored
        if not self._resident:
            flat.untyped_storage().resize_(flat.nbytes)
        self._fetched = True
        if source is self.stored:
            self.forget()
        if source is not flat:
            target = flat if source.dtype == flat.dtype else torch.empty_like(flat, dtype=source.dtype)
            reusable = steady and source is self.stored and self._rounded is not None
            self._arriving = self._link.upload([(target, source)]), target, writes if reusable else None

    def wait(self) -> None:
        """Make the compute stream wait until `flat` has its values."""
        if self._arriving is None:
            return
        (transfer, target, writes), self._arriving = self._arriving, None
        transfer.wait()
        if target is not self._flat:
            self._flat.copy_(target)
        if writes is not None:
            self._rounded_at = writes
            if self._rounded is not None and not self._resident:
                self._leaving = self._link.download([(self._rounded, self._flat)])

    def release(self) -> None:
        for transfer in (self._arriving and self._arriving[0], self._leaving):
            if transfer:
                transfer.wait()
        self._fetched, self._arriving, self._leaving = False, None, None
        if not self._resident:
            self._flat.untyped_storage().resize_(0)

    def forget(self) -> None:
        """Called before the pieces change."""
        self._rounded_at = None
