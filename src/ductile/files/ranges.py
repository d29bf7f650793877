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

WINDOW_BYTES = 1 << 25
"""The most that is read ahead."""

_FIRST_WINDOW_BYTES = 1 << 16
_REQUEST_BYTES = 1 << 23
_GAP_BYTES = 1 << 17  # fewer unwanted bytes than this cost less than another request

ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


def unreadable(path: Path, error: OSError) -> DuctileError:
    """Only absence says something about the file. Any other error may pass, and a resume must not skip for it."""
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
        """Keeps the file open, because the system reads ahead for one descriptor at a time."""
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
    """Keeps one window of the file. It grows while reads follow each other, or covers what is expected."""

    def __init__(self, location: Remote, window_bytes: int) -> None:
        details = store.details(location)
        if details is None or details["type"] != "file":
            raise _missing(location)
        if details["size"] is None:
            raise StorageError(f"could not read {location}: the store does not tell its size")
        self.size: int = details["size"]
        self._location, self._limit = location, max(window_bytes, _FIRST_WINDOW_BYTES)
        self._start, self._window = 0, memoryview(b"")
        self._runs: list[tuple[int, int]] = []

    @contextmanager
    def expecting(self, ranges: Iterable[tuple[int, int]]) -> Iterator[None]:
        """The block reads these, in ascending order, so nothing else is worth fetching."""
        for start, stop in sorted(ranges):
            if self._runs and start <= self._runs[-1][1] + _GAP_BYTES:
                start, earlier = self._runs.pop()
                stop = max(stop, earlier)
            self._runs.append((start, stop))
        try:
            yield
        finally:
            self._window, self._runs = memoryview(b""), []

    def read(self, offset: int, out: memoryview) -> bool:
        """False if the file ends too early."""
        if offset + len(out) > self.size:
            return False
        while out:
            if not 0 <= offset - self._start < len(self._window):
                self._fetch(offset, min(self._end_of_window(offset, len(out)), offset + WINDOW_BYTES, self.size))
            part = self._window[offset - self._start :][: len(out)]
            out[: len(part)] = part
            offset, out = offset + len(part), out[len(part) :]
        if len(self._window) > self._limit and not self._runs:
            self._start, self._window = offset, memoryview(b"")
        return True

    def _end_of_window(self, offset: int, wanted: int) -> int:
        if run := bisect.bisect_right(self._runs, (offset, self.size)):
            return max(offset + wanted, self._runs[run - 1][1])
        follows = 0 <= offset - self._start <= 2 * len(self._window)
        ahead = min(4 * len(self._window), self._limit) if follows else 0
        return offset + max(wanted, ahead, _FIRST_WINDOW_BYTES)

    def _fetch(self, start: int, stop: int) -> None:
        def fetch(first: int) -> bytes:
            if (data := store.read_range(self._location, first, min(first + _REQUEST_BYTES, stop))) is None:
                raise _missing(self._location)
            return data

        self._window = memoryview(b"")
        if len(starts := range(start, stop, _REQUEST_BYTES)) == 1:
            data = fetch(start)
        else:
            with ThreadPoolExecutor(store.PARALLEL_REQUESTS, "ductile-download") as threads:
                data = b"".join(threads.map(fetch, starts))
        self._start, self._window = start, memoryview(data)


def open_ranges(location: Location, window_bytes: int = WINDOW_BYTES) -> LocalRanges | RemoteRanges:
    """A missing file is a `DamagedError`."""
    return LocalRanges(location) if isinstance(location, Path) else RemoteRanges(location, window_bytes)


def read_up_to(location: Location, limit: int) -> bytes | None:
    """All of a file that must exist; or, without reading it, None if it is longer than `limit`."""
    ranges = open_ranges(location)
    if ranges.size > limit:
        return None
    if not ranges.read(0, memoryview(data := bytearray(ranges.size))):
        raise DamagedError(f"{location} is damaged: it is cut short")
    return bytes(data)
