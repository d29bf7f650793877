"""Gathers and exchanges through shared memory, for CPU ranks on one Linux host.

Each rank fills a buffer in a file in memory, which the others have mapped, and they read it in place. Only a note goes
through gloo: where the buffer is, and how many exchanges the sender has finished reading. So every wait is still
gloo's, and raises if a rank dies. The files have no name, and so go with their processes.

A buffer is written again only after every rank's note has said that it has finished with it.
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

_MAX_RANKS = 32  # each mapping holds a file descriptor


@dataclass(eq=False)
class Buffer:
    offset: int
    bytes: Tensor
    exchange: float = math.inf  # the last to use it, counted from 1. Infinite while it is being filled


class SharedMemory:
    def __init__(self, files: list[BinaryIO], rank: int) -> None:
        self._files, self._rank = files, rank
        self._buffers: list[Buffer] = []
        self._mapped: dict[tuple[int, int], Tensor] = {}
        self._started = self._read_by_all = 0
        self._unread: weakref.WeakValueDictionary[int, Pending] = weakref.WeakValueDictionary()
        for file in files:
            weakref.finalize(self, file.close)

    def reserve(self, size: int) -> Buffer:
        """Of at least that many bytes. Fill it, and call `start`."""
        free = [b for b in self._buffers if len(b.bytes) >= size and b.exchange <= self._read_by_all]
        if not free:  # In powers of two, so that there are few. A page takes memory only once it is written.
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
        """Collective. Its result is for `arrived`. To drop it is to say that this rank will not read the buffers."""
        read = min(self._unread.keys(), default=self._started + 1) - 1
        self._started = buffer.exchange = self._started + 1
        note = torch.tensor([buffer.offset, len(buffer.bytes), self._started, read], device="cpu")
        pending = self._unread[self._started] = group.all_gather(note)
        return pending

    def arrived(self, notes: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """Every rank's buffer. They are valid until this rank's next `start`."""
        offsets, sizes, exchanges, read = zip(*notes.tolist(), strict=True)
        assert len(set(exchanges)) == 1
        del self._unread[exchanges[0]]
        self._read_by_all = max(self._read_by_all, min(read))
        return [self._bytes(rank, *where).view(dtype) for rank, where in enumerate(zip(offsets, sizes, strict=True))]

    def _bytes(self, rank: int, offset: int, size: int) -> Tensor:
        if (rank, offset) not in self._mapped:
            mapping = mmap.mmap(self._files[rank].fileno(), size, offset=offset)
            with torch.inference_mode(False):  # It outlives any mode.
                self._mapped[rank, offset] = torch.frombuffer(mapping, dtype=torch.uint8)
        return self._mapped[rank, offset]


_of_group: weakref.WeakKeyDictionary[Group, SharedMemory | None] = weakref.WeakKeyDictionary()


def shared_memory(group: Group) -> SharedMemory | None:
    """Collective, the first time. None on every rank, unless each can open the file of each other."""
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
    # A limit on the size of files holds for those in memory too.
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY:
        with suppress(OSError, AttributeError):  # Python may have been built without the call
            return open(os.memfd_create(name), "r+b", buffering=0)
    return None


def _open(address: list[str] | None) -> BinaryIO | None:
    """On another host, or in another container, the path is missing or leads to a file of another name."""
    with suppress(OSError):
        if address and os.readlink(address[0]).startswith(f"/memfd:{address[1]}"):
            return open(address[0], "r+b", buffering=0)
    return None
