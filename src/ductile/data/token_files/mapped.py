"""Reading ranges of a large file through a memory map."""

import functools
import mmap
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

_OPEN_MAPS = 128  # Each holds a file descriptor, and a corpus may have thousands of files.

Stamp = tuple[int, int, int]
"""A file's size, its inode and the time of its last change."""


class MappedFile:
    """A file that is mapped when it is read. Its methods raise OSError."""

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self._stamp = _stamp_of(self.path)

    @property
    def size(self) -> int:
        return self._stamp[0]

    def was_touched(self) -> bool:
        """Whether the file was written or replaced since the last call.

        Raises if its size has changed, because reading a map past the end of its file would kill the process.
        """
        if (stamp := _stamp_of(self.path))[0] != self.size:
            raise OSError(f"its size has changed from {self.size:,} to {stamp[0]:,} bytes")
        touched, self._stamp = stamp != self._stamp, stamp
        return touched

    def bytes(self, offset: int, length: int) -> bytes:
        """Return fewer bytes at the end of the file."""
        if offset >= self.size:
            return b""
        mapped = _map(self.path, self._stamp)
        if length > mmap.PAGESIZE:  # One request to the storage, and not one for each page.
            mapped.madvise(mmap.MADV_WILLNEED, offset - offset % mmap.PAGESIZE, length + offset % mmap.PAGESIZE)
        return mapped[offset : offset + length]

    def array(self, offset: int, dtype: np.dtype[Any], start: int, stop: int) -> NDArray[Any]:
        """Return the elements `start:stop` of an array that begins at the byte `offset`."""
        return np.frombuffer(self.bytes(offset + start * dtype.itemsize, (stop - start) * dtype.itemsize), dtype)


@functools.lru_cache(_OPEN_MAPS)
def _map(path: str, stamp: Stamp) -> mmap.mmap:
    with open(path, "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.madvise(mmap.MADV_RANDOM)  # Rows are shuffled, so reading ahead would only waste bandwidth.
    return mapped


def _stamp_of(path: str) -> Stamp:
    stat = os.stat(path)
    return stat.st_size, stat.st_ino, stat.st_mtime_ns
