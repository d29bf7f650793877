"""Mutual exclusion between processes that share storage."""

import errno
import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ductile.errors import DuctileError
from ductile.files.durable import create_file, names_in, read_file, remove_file, replace_file, writing
from ductile.files.heartbeat import Heartbeat, Observer
from ductile.files.location import Location

# What Lustre mounted with `noflock`, NFS without a lock daemon, and Cray DVS answer. 524 is Linux's internal ENOTSUPP.
_NO_FLOCK = errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, 524
_RELEASED = b"released"
_POLL_SECONDS = 0.1


class Claims:
    """A folder of numbered files, in which the highest number is the one that counts.

    A number can be created only once. So of all the processes that have seen the same latest claim, one succeeds it.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def path(self, number: int) -> Location:
        return self._folder / str(number)

    def latest(self) -> int:
        """Return the highest number, or 0 if there is no claim."""
        return max(self._numbers(), default=0)

    def succeed(self, number: int, content: bytes) -> bool:
        """Make the claim that follows `number`. Returns False if another process has made a later one."""
        if not create_file(self.path(number + 1), content):
            return False
        *earlier, latest = sorted({number + 1, *self._numbers()})
        for old in earlier:
            with suppress(DuctileError):  # An old claim does no harm.
                remove_file(self.path(old))
        return latest == number + 1  # A number that was removed can be created again.

    def _numbers(self) -> list[int]:
        return [int(name) for name in names_in(self._folder) if name.isascii() and name.isdecimal()]


class Lock:
    """An exclusive lock on a local or mounted path, which a process that dies does not keep.

    It is an `flock`. On a file system that has none, it is a lease: a claim that its holder rewrites as a heartbeat.
    Some mounts lock only within one host, and a lease expires if its holder is paused. So what is written under the
    lock must still be committed atomically.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._leases = path, Claims(path.with_name(f"{path.name}.leases"))
        self._file: IO[bytes] | None = None
        self._lease: Heartbeat | None = None

    @property
    def held(self) -> bool:
        return bool(self._file or self._lease)

    def acquire(self, *, wait: bool) -> bool:
        """Return whether this object now holds the lock.

        Even without `wait`, it takes a while to tell whether another host's lease is still being renewed.
        """
        if self.held:
            return True
        with writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            file = self._path.open("ab")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                file.close()
                if isinstance(error, BlockingIOError):
                    return False
                if error.errno not in _NO_FLOCK:
                    raise
                return self._take_lease(wait)
        self._file = file
        return True

    def release(self) -> None:
        file, lease, self._file, self._lease = self._file, self._lease, None, None
        if file:
            file.close()
        if lease:
            lease.stop()
            with suppress(DuctileError):  # Then the lease expires.
                replace_file(lease.location, _RELEASED)

    def _take_lease(self, wait: bool) -> bool:
        observer = Observer()
        while True:
            path = self._leases.path(number := self._leases.latest())
            held = read_file(path) != _RELEASED and observer.look(path)
            if held is False and self._leases.succeed(number, b""):
                self._lease = Heartbeat(self._leases.path(number + 1))
                return True
            if held and not wait:
                return False
            time.sleep(_POLL_SECONDS)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the `Lock` at `path`, and hold it during the block."""
    (lock := Lock(path)).acquire(wait=True)
    try:
        yield
    finally:
        lock.release()
