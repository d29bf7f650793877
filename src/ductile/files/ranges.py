"""Reading byte ranges of one file. A remote file is read in few, large requests."""

import bisect
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

from ductile.errors import DamagedError, DuctileError, StorageError
from ductile.files import store
from ductile.files.location import Location, Remote

READ_AHEAD_BYTES = 1 << 25
"""The default limit on the read-ahead buffer of a remote file."""

_MIN_BUFFER_BYTES = 1 << 16
_REQUEST_BYTES = 1 << 23
_GAP_BYTES = 1 << 17  # reading a gap of this size costs less than another request

ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def unreadable(path: Path, error: OSError) -> DuctileError:
    """Classify a read error. Only absence is damage: other errors may be temporary, so a resume must not fall back."""
    if isinstance(error, ABSENT):
        return _missing(path)
    return StorageError(f"could not read {path}: {error.strerror or error}")


def _missing(location: Location) -> DamagedError:
    return DamagedError(f"{location} is missing")


class LocalRanges:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            status = path.stat()
        except OSError as error:
            raise unreadable(path, error) from None
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise _missing(path)
        self.size = status.st_size
        self._file: FileIO | None = None

    @contextmanager
    def expecting(self, ranges: Iterable[tuple[int, int]]) -> Iterator[None]:
        """Keep the file open during the block, because the kernel's read-ahead is per file descriptor."""
        try:
            with self._path.open("rb", buffering=0) as self._file:
                yield
        except OSError as error:
            raise unreadable(self._path, error) from None
        finally:
            self._file = None

    def read(self, offset: int, out: memoryview) -> bool:
        """False if the file ends too early."""
        if self._file is None:
            with self.expecting(()):
                return self.read(offset, out)
        self._file.seek(offset)
        while out:
            if not (length := self._file.readinto(out)):
                return False
            out = out[length:]
        return True


class RemoteRanges:
    """Reads through one buffer, which grows during sequential reads or covers the ranges given to `expecting`."""

    def __init__(self, location: Remote, read_ahead_bytes: int) -> None:
        details = store.details(location)
        if details is None or details["type"] != "file":
            raise _missing(location)
        if details["size"] is None:
            raise StorageError(f"could not read {location}: the store does not tell its size")
        self.size: int = details["size"]
        self._location, self._limit = location, max(read_ahead_bytes, _MIN_BUFFER_BYTES)
        self._start, self._buffer = 0, memoryview(b"")
        self._runs: list[tuple[int, int]] = []

    @contextmanager
    def expecting(self, ranges: Iterable[tuple[int, int]]) -> Iterator[None]:
        """Announce the ranges that the block will read in ascending order, so that nothing else is fetched."""
        for start, stop in sorted(ranges):
            if self._runs and start <= self._runs[-1][1] + _GAP_BYTES:
                start, earlier = self._runs.pop()
                stop = max(stop, earlier)
            self._runs.append((start, stop))
        try:
            yield
        finally:
            self._buffer, self._runs = memoryview(b""), []

    def read(self, offset: int, out: memoryview) -> bool:
        """False if the file ends too early."""
        if offset + len(out) > self.size:
            return False
        while out:
            if not 0 <= offset - self._start < len(self._buffer):
                self._fetch(offset, min(self._end_of_buffer(offset, len(out)), offset + READ_AHEAD_BYTES, self.size))
            part = self._buffer[offset - self._start :][: len(out)]
            out[: len(part)] = part
            offset, out = offset + len(part), out[len(part) :]
        if len(self._buffer) > self._limit and not self._runs:
            self._start, self._buffer = offset, memoryview(b"")
        return True

    def _end_of_buffer(self, offset: int, wanted: int) -> int:
        if run := bisect.bisect_right(self._runs, (offset, self.size)):
            return max(offset + wanted, self._runs[run - 1][1])
        follows = 0 <= offset - self._start <= 2 * len(self._buffer)
        ahead = min(4 * len(self._buffer), self._limit) if follows else 0
        return offset + max(wanted, ahead, _MIN_BUFFER_BYTES)

    def _fetch(self, start: int, stop: int) -> None:
        def fetch(first: int) -> bytes:
            if (data := store.read_range(self._location, first, min(first + _REQUEST_BYTES, stop))) is None:
                raise _missing(self._location)
            return data

        self._buffer = memoryview(b"")
        if len(starts := range(start, stop, _REQUEST_BYTES)) == 1:
            data = fetch(start)
        else:
            with ThreadPoolExecutor(store.PARALLEL_REQUESTS, "ductile-download") as threads:
                data = b"".join(threads.map(fetch, starts))
        self._start, self._buffer = start, memoryview(data)


def open_ranges(location: Location, read_ahead_bytes: int = READ_AHEAD_BYTES) -> LocalRanges | RemoteRanges:
    """Open a file for range reads. Raises DamagedError if it is missing."""
    return LocalRanges(location) if isinstance(location, Path) else RemoteRanges(location, read_ahead_bytes)


def read_up_to(location: Location, limit: int) -> bytes | None:
    """Return a file's content, or None without reading it if it is longer than `limit`. It must exist."""
    ranges = open_ranges(location)
    if ranges.size > limit:
        return None
    if not ranges.read(0, memoryview(data := bytearray(ranges.size))):
        raise DamagedError(f"{location} is damaged: it is cut short")
    return bytes(data)
