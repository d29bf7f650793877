"""Each unit's input, waiting in pinned host memory between the unit's forward and its backward.

An input is copied out while its unit runs, and leaves the device when the next unit starts. In backward it is copied
back while the unit after it runs. The copies are on a stream of their own, and the host never waits for one.
"""

from typing import Any

import torch
from torch import Tensor

from ductile.internals import write_count
from ductile.parallel.recompute.recomputation import input_changed
from ductile.transport.device import host_buffer


class _Lane:
    def __init__(self, device: torch.device) -> None:
        self._module, self._device = torch.get_device_module(device), device
        self._stream = self._module.Stream(device)

    def copy(self, target: Tensor, source: Tensor) -> Any:
        self._stream.wait_stream(self._module.current_stream(self._device))
        with self._module.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait(self, event: Any) -> None:
        self._module.current_stream(self._device).wait_event(event)


class StoredInput:
    """One input of one round. `before` is the input that backward will need next."""

    def __init__(self, tensor: Tensor, name: str, lane: _Lane, before: "StoredInput | None") -> None:
        self._name, self._lane, self._before = name, lane, before
        self._tensor: Tensor | None = tensor
        self._layout = tensor.shape, tensor.stride(), tensor.requires_grad
        self._version, self._changed = write_count(tensor), False
        self._device = tensor.device
        self._on_host: Tensor | None = None
        self._copying: Any = None

    def start_copy(self, memory: Tensor, on_host: Tensor) -> None:
        self._on_host, self._copying = on_host, self._lane.copy(on_host, memory)

    def leave_device(self) -> None:
        if self._tensor is not None and self._on_host is not None:
            self.finish_copy()  # Only then may the allocator hand its memory to another tensor.
            self._changed, self._tensor = write_count(self._tensor) != self._version, None

    def take(self) -> Tensor:
        """The input on the device again. The one before it starts to arrive."""
        self._start_fetch()
        if self._before:
            self._before._start_fetch()
        self.finish_copy()
        tensor, self._tensor, self._on_host = self._tensor, None, None
        assert tensor is not None
        if self._changed or write_count(tensor) != self._version:
            raise input_changed(self._name)
        return tensor

    def finish_copy(self) -> None:
        """Make the current stream wait for the copy that is under way."""
        if self._copying is not None:
            self._lane.wait(self._copying)
            self._copying = None

    def _start_fetch(self) -> None:
        if self._tensor is None and self._on_host is not None:
            memory = torch.empty_like(self._on_host, device=self._device)
            self._copying = self._lane.copy(memory, self._on_host)
            shape, strides, requires_grad = self._layout
            # Keeps the bits: kernels are chosen by strides and alignment, so these are the input's own.
            self._tensor = memory.as_strided(shape, strides).detach().requires_grad_(requires_grad)
            self._version = write_count(self._tensor)


class HostInputs:
    """The inputs of one model's open round, and the host buffers that all its rounds use."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lane = device, _Lane(device)
        self._stored: list[StoredInput] = []
        self._buffers: dict[int, Tensor] = {}  # by the input's place in its round

    def store(self, tensor: Tensor, name: str, *, move: bool) -> StoredInput:
        """Hold the input of the unit that is about to run. It stays on the device unless `move` is set."""
        before = self._stored[-1] if self._stored else None
        if before:
            before.leave_device()
        stored = StoredInput(tensor, name, self._lane, before)
        if move and tensor.device.type == self._device.type and (memory := _memory_of(tensor)) is not None:
            stored.start_copy(memory, self._buffer(len(self._stored), memory))
        self._stored.append(stored)
        return stored

    def end_round(self) -> None:
        for stored in self._stored:  # A copy that nothing has waited for must not write into freed memory.
            stored.finish_copy()
        self._stored = []

    def _buffer(self, place: int, memory: Tensor) -> Tensor:
        """Pinning is slow, so each buffer is kept, at the size of the largest input that it has held."""
        flat = memory.view(torch.uint8)
        if len(self._buffers.get(place, ())) < len(flat):
            self._buffers.pop(place, None)
            self._buffers[place] = host_buffer(flat)
        return self._buffers[place][: len(flat)].view(memory.dtype)


def _memory_of(tensor: Tensor) -> Tensor | None:
    """The tensor's storage as a flat tensor. None for a part of a larger tensor, whose memory would not be freed."""
    if tensor.layout != torch.strided or tensor.storage_offset() or type(tensor) is not Tensor:
        return None
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.detach().as_strided((count,), (1,)) if 0 < count <= tensor.numel() else None
