"""Detecting that a forward pass has changed a buffer, in a few kernel launches however many buffers there are."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ductile.transport.device import download


class BufferSnapshot:
    """A copy of the bytes of some buffers."""

    def __init__(self, buffers: Mapping[str, Tensor]) -> None:
        self._sizes = {name: buffer.nbytes for name, buffer in buffers.items()}
        self._bytes = self._joined(buffers) if buffers else None

    def first_changed(self, buffers: Callable[[], Mapping[str, Tensor]]) -> str | None:
        """The name of the first buffer that differs now. `buffers` is called only if the snapshot is not empty."""
        if self._bytes is None:
            return None
        now = buffers()
        for name, size in self._sizes.items():
            if name not in now or now[name].nbytes != size:
                return name
        changed = self._joined(now) != self._bytes
        if not download(changed.any()):
            return None
        parts = download(changed).split([*self._sizes.values()])
        return next(name for name, part in zip(self._sizes, parts, strict=True) if part.any())

    def _joined(self, buffers: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([buffers[name].detach().contiguous().view(-1).view(torch.uint8) for name in self._sizes])
