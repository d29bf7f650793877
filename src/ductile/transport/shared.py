"""An all-to-all through shared memory, for CPU ranks on one Linux host.

Each rank writes its rows into a file in memory, which the others have mapped, and they read them in place. Only a note
goes through gloo: where the rows are, and how many exchanges the sender has finished reading. So every wait is still
gloo's, and raises if a rank dies. The files have no name, and so go with their processes.

A buffer is written again only after every rank's note has said that it has finished with it.
"""

import mmap
import os
import resource
import secrets
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

import torch
from torch import Tensor

from ductile.transport.group import Group, Pending

_MAX_RANKS = 32  # each mapping holds a file descriptor


@dataclass
class _Buffer:
    offset: int
    size: int
    exchange: int = 0  # the last to use it, counted from 1


class SharedRows:
    def __init__(self, files: list[BinaryIO], rank: int) -> None:
        self._files, self._rank = files, rank
        self._buffers: list[_Buffer] = []
        self._mapped: dict[tuple[int, int], Tensor] = {}
        self._started = self._read_here = self._read_by_all = 0
        self._open = _Buffer(0, 0)
        for file in files:
            weakref.finalize(self, file.close)

    def outgoing(self, length: int, dtype: torch.dtype) -> Tensor:
        """One row for each other rank, in their order. Fill it, and call `start`."""
        needed = (len(self._files) - 1) * length * dtype.itemsize
        free = [b for b in self._buffers if b.size >= needed and b.exchange <= self._read_by_all]
        if not free:  # In powers of two, so that there are few. A page takes memory only once it is written.
            end = sum(buffer.size for buffer in self._buffers)
            free = [_Buffer(end, max(1 << needed.bit_length(), mmap.ALLOCATIONGRANULARITY))]
            self._files[self._rank].truncate(end + free[0].size)
            self._buffers += free
        self._open = min(free, key=lambda buffer: buffer.size)
        return self._rows(self._rank, self._open.offset, self._open.size, length, dtype)

    def start(self, group: Group) -> Pending:
        """Collective. Its result is for `arrived`."""
        self._started = self._open.exchange = self._started + 1
        note = [self._open.offset, self._open.size, self._started, self._read_here]
        return group.all_gather(torch.tensor(note, device="cpu"))

    @contextmanager
    def arrived(self, notes: Tensor, length: int, dtype: torch.dtype) -> Iterator[list[Tensor]]:
        """Each other rank's row for this one, valid inside the block. Read exchanges in the order that they started."""
        offsets, sizes, exchanges, read = zip(*notes.tolist(), strict=True)
        assert len(set(exchanges)) == 1 and exchanges[0] > self._read_here
        self._read_by_all = min(read)
        yield [
            self._rows(peer, offsets[peer], sizes[peer], length, dtype)[self._rank - (peer < self._rank)]
            for peer in range(len(self._files))
            if peer != self._rank
        ]
        self._read_here = exchanges[0]

    def _rows(self, rank: int, offset: int, size: int, length: int, dtype: torch.dtype) -> Tensor:
        if (rank, offset) not in self._mapped:
            mapping = mmap.mmap(self._files[rank].fileno(), size, offset=offset)
            self._mapped[rank, offset] = torch.frombuffer(mapping, dtype=torch.uint8)
        return self._mapped[rank, offset].view(dtype)[: (len(self._files) - 1) * length].view(-1, length)


_of_group: weakref.WeakKeyDictionary[Group, SharedRows | None] = weakref.WeakKeyDictionary()


def shared_rows(group: Group) -> SharedRows | None:
    """Collective, the first time. None on every rank, unless each can open the file of each other."""
    if not 1 < group.world <= _MAX_RANKS:
        return None
    if group not in _of_group:
        name = f"ductile-{secrets.token_hex(16)}"
        mine = _create(name)
        addresses = group.gather(mine and [f"/proc/{os.getpid()}/fd/{mine.fileno()}", name])
        opened = (mine if rank == group.rank else _open(address) for rank, address in enumerate(addresses))
        files = [file for file in opened if file]
        _of_group[group] = SharedRows(files, group.rank) if all(group.gather(len(files) == group.world)) else None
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
