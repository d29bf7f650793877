"""Asynchronous copies between host memory and a GPU, on one side stream for each direction.

These rules order the copies, without making the host wait:

1. A copy starts after all that the compute stream has queued so far. So its GPU tensor has been written, if it is the
   source, and is no longer in use by an earlier owner of its memory, if it is the target.
2. GPU tensors are allocated on the compute stream, and a `Transfer` holds them until that stream has waited for it.
   The allocator thus reuses their memory at a fixed point of the program, which `record_stream` would not give.
3. Host memory is uploaded only after the compute stream has waited for any download into it. With rule 1, that orders
   the two side streams.
4. The host itself reads or writes such memory only after `settle`.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ductile.transport.device import copy_stream, current_stream, host_zeros, on_stream, synchronize

Copies = Sequence[tuple[Tensor, Tensor]]
"""(target, source) pairs, each contiguous and of one dtype, so that torch needs no temporary to copy them."""


class Transfer:
    """Copies in flight on a side stream."""

    def __init__(self, stream: Any, copies: Copies, gpu: torch.device) -> None:
        compute = current_stream(gpu)
        stream.wait_stream(compute)
        with on_stream(gpu, stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
        held = [tensor for pair in copies for tensor in pair if not tensor.is_cpu]
        self.nbytes = sum(source.nbytes for _, source in copies)
        # As a finalizer, this also runs if the transfer is dropped, as after an exception.
        self._finish = weakref.finalize(self, lambda event, _: compute.wait_event(event), stream.record_event(), held)
        self._finish.atexit = False

    @property
    def pending(self) -> bool:
        return self._finish.alive

    def wait(self) -> None:
        """Make the compute stream wait for the copies, and let go of their GPU tensors. The host does not wait."""
        self._finish()


class HostLink:
    """The copies of one sharded model."""

    def __init__(self, gpu: torch.device) -> None:
        self.gpu = gpu
        self._up, self._down = copy_stream(gpu), copy_stream(gpu)
        self._downloads: list[Transfer] = []
        self._settled = True

    def zeros(self, length: int, dtype: torch.dtype) -> Tensor:
        """New pinned host memory."""
        return host_zeros(length, dtype, self.gpu, (self._up, self._down))

    def upload(self, copies: Copies) -> Transfer:
        self._settled = False
        return Transfer(self._up, copies, self.gpu)

    def download(self, copies: Copies) -> Transfer:
        """The sources take GPU memory until the result's `wait`, or until `retire`."""
        self._settled = False
        self._downloads = [*(t for t in self._downloads if t.pending), Transfer(self._down, copies, self.gpu)]
        return self._downloads[-1]

    def retire(self, up_to: float = math.inf) -> None:
        """Make the compute stream wait for the downloads, or only for those of at most `up_to` bytes."""
        for transfer in self._downloads:
            if transfer.nbytes <= up_to:
                transfer.wait()

    def settle(self) -> None:
        """Make the host wait for all copies. This is a host sync, unless none has started since the last call."""
        if not self._settled:
            self.retire()
            current_stream(self.gpu).wait_stream(self._up)
            synchronize(self.gpu)
            self._settled = True
