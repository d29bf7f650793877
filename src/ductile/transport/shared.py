"""Collectives through shared memory, for CPU ranks on one Linux host.

Each rank fills a buffer in an in-memory file, and the other ranks map the file and read the buffer in place. Only a
short message goes through gloo: where the buffer is, and how many exchanges the sender has finished reading. Every wait
is therefore still a gloo wait, which raises if a rank dies. The files are anonymous, so they vanish with their
processes.

A buffer is written again only after every rank's message has said that the rank has finished reading it.
"""

import math
import mmap
import os
import resource
import secrets
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

import torch
from torch import Tensor

from ductile.transport.group import Group, Pending

_MAX_RANKS = 32  # Each mapping holds a file descriptor.


@dataclass(eq=False)
class Buffer:
    offset: int
    bytes: Tensor
    exchange: float = math.inf  # the last exchange to use it, counted from 1; infinite while it is being filled


class SharedMemory:
    """One rank's send buffers, and its mappings of the other ranks' buffers."""

    def __init__(self, files: list[BinaryIO], rank: int) -> None:
        self._files, self._rank = files, rank
        self._buffers: list[Buffer] = []
        self._mapped: dict[tuple[int, int], Tensor] = {}
        self._started = self._read_by_all = 0
        self._unread: weakref.WeakValueDictionary[int, Pending] = weakref.WeakValueDictionary()
        for file in files:
            weakref.finalize(self, file.close)

    def reserve(self, size: int) -> Buffer:
        """A free buffer of at least `size` bytes. Fill it, and call `start`."""
        free = [b for b in self._buffers if len(b.bytes) >= size and b.exchange <= self._read_by_all]
        if not free:  # Sizes are powers of two, so that buffers get reused. Untouched pages take no memory.
            end, size = (
                sum(len(b.bytes) for b in self._buffers),
                max(1 << size.bit_length(), mmap.ALLOCATIONGRANULARITY),
            )
            self._files[self._rank].truncate(end + size)
            free = [Buffer(end, self._bytes(self._rank, end, size))]
            self._buffers += free
        buffer = min(free, key=lambda buffer: len(buffer.bytes))
        buffer.exchange = math.inf
        return buffer

    def start(self, buffer: Buffer, group: Group) -> Pending:
        """Collective. Publish a buffer. Pass the result to `arrived`, or drop it to skip reading the buffers."""
        read = min(self._unread.keys(), default=self._started + 1) - 1
        self._started = buffer.exchange = self._started + 1
        message = torch.tensor([buffer.offset, len(buffer.bytes), self._started, read], device="cpu")
        pending = self._unread[self._started] = group.all_gather(message)
        return pending

    def arrived(self, messages: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """Every rank's buffer. They are valid until this rank's next `start`."""
        offsets, sizes, exchanges, read = zip(*messages.tolist(), strict=True)
        assert len(set(exchanges)) == 1
        del self._unread[exchanges[0]]
        self._read_by_all = max(self._read_by_all, min(read))
        return [self._bytes(rank, *where).view(dtype) for rank, where in enumerate(zip(offsets, sizes, strict=True))]

    def _bytes(self, rank: int, offset: int, size: int) -> Tensor:
        if (rank, offset) not in self._mapped:
            mapping = mmap.mmap(self._files[rank].fileno(), size, offset=offset)
            with torch.inference_mode(False):  # The tensor is used again outside inference mode.
                self._mapped[rank, offset] = torch.frombuffer(mapping, dtype=torch.uint8)
        return self._mapped[rank, offset]


_of_group: weakref.WeakKeyDictionary[Group, SharedMemory | None] = weakref.WeakKeyDictionary()


def shared_memory(group: Group) -> SharedMemory | None:
    """The group's shared memory, or None on every rank unless all can open each other's files.

    The first call for a group is collective.
    """
    if not 1 < group.world <= _MAX_RANKS:
        return None
    if group not in _of_group:
        name = f"ductile-{secrets.token_hex(16)}"
        mine = _create(name)
        addresses = group.gather(mine and [f"/proc/{os.getpid()}/fd/{mine.fileno()}", name])
        opened = (mine if rank == group.rank else _open(address) for rank, address in enumerate(addresses))
        files = [file for file in opened if file]
        _of_group[group] = SharedMemory(files, group.rank) if all(group.gather(len(files) == group.world)) else None
        for file in () if _of_group[group] else files:
            file.close()
    return _of_group[group]


def _create(name: str) -> BinaryIO | None:
    # A limit on file sizes applies to in-memory files too.
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY:
        with suppress(OSError, AttributeError):  # Python may have been built without `memfd_create`.
            return open(os.memfd_create(name), "r+b", buffering=0)
    return None


def _open(address: list[str] | None) -> BinaryIO | None:
    """Open another rank's file. On another host or in another container, the path is missing or is another file."""
    with suppress(OSError):
        if address and os.readlink(address[0]).startswith(f"/memfd:{address[1]}"):
            return open(address[0], "r+b", buffering=0)
    return None
