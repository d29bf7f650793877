"""Each unit's input, waiting in pinned host memory between the unit's forward and its backward.

An input is copied out while its unit runs, and leaves the device when the next unit starts. In backward it is copied
back while the unit after it runs. The copies are on side streams, and the host never waits for one.
"""

import torch
from torch import Tensor

from ductile.internals import write_count
from ductile.parallel.offload.link import HostLink, Transfer
from ductile.parallel.recompute.recomputation import input_changed


class StoredInput:
    """One input of one round. `before` is the input that backward will need next."""

    def __init__(self, tensor: Tensor, name: str, link: HostLink, before: "StoredInput | None") -> None:
        self._name, self._link, self._before = name, link, before
        self._tensor: Tensor | None = tensor
        self._layout = tensor.shape, tensor.stride(), tensor.requires_grad
        self._version, self._changed = write_count(tensor), False
        self._on_host: Tensor | None = None
        self._transfer: Transfer | None = None

    def start_download(self, memory: Tensor, on_host: Tensor) -> None:
        self._on_host, self._transfer = on_host, self._link.download([(on_host, memory)])

    def leave_device(self) -> None:
        if self._tensor is not None and self._on_host is not None:
            self.finish_transfer()
            self._changed, self._tensor = write_count(self._tensor) != self._version, None

    def take(self) -> Tensor:
        """The input, on the device again. The one before it starts to arrive."""
        self._start_upload()
        if self._before:
            self._before._start_upload()
        self.finish_transfer()
        tensor, self._tensor, self._on_host = self._tensor, None, None
        assert tensor is not None
        if self._changed or write_count(tensor) != self._version:
            raise input_changed(self._name)
        return tensor

    def finish_transfer(self) -> None:
        if self._transfer:
            self._transfer.wait()

    def _start_upload(self) -> None:
        if self._tensor is None and self._on_host is not None:
            memory = torch.empty_like(self._on_host, device=self._link.gpu)
            self._transfer = self._link.upload([(memory, self._on_host)])
            shape, strides, requires_grad = self._layout
            # Keeps the bits: kernels are chosen by strides and alignment, so these are the input's own.
            self._tensor = memory.as_strided(shape, strides).detach().requires_grad_(requires_grad)
            self._version = write_count(self._tensor)


class HostInputs:
    """The inputs of one model's open round, and the host buffers that all its rounds use."""

    def __init__(self, gpu: torch.device) -> None:
        self._link = HostLink(gpu)
        self._stored: list[StoredInput] = []
        self._buffers: dict[int, Tensor] = {}  # by the input's place in its round

    def store(self, tensor: Tensor, name: str, *, move: bool) -> StoredInput:
        """Hold the input of the unit that is about to run. It stays on the device unless `move` is set."""
        before = self._stored[-1] if self._stored else None
        if before:
            before.leave_device()
        stored = StoredInput(tensor, name, self._link, before)
        if move and tensor.device.type == self._link.gpu.type and (memory := _memory_of(tensor)) is not None:
            stored.start_download(memory, self._buffer(len(self._stored), memory))
        self._stored.append(stored)
        return stored

    def end_round(self) -> None:
        for stored in self._stored:  # The next round must not overwrite a buffer that is still being uploaded.
            stored.finish_transfer()
        self._stored = []

    def _buffer(self, place: int, like: Tensor) -> Tensor:
        """Pinning is slow, so each buffer is kept, at the size of the largest input that it has held."""
        if len(self._buffers.get(place, ())) < like.nbytes:
            self._buffers.pop(place, None)
            self._buffers[place] = self._link.zeros(like.nbytes, torch.uint8)
        return self._buffers[place][: like.nbytes].view(like.dtype)


def _memory_of(tensor: Tensor) -> Tensor | None:
    """The tensor's storage as a flat tensor. None for a part of a larger tensor, whose memory would not be freed."""
    if tensor.layout != torch.strided or tensor.storage_offset() or type(tensor) is not Tensor:
        return None
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.detach().as_strided((count,), (1,)) if 0 < count <= tensor.numel() else None
