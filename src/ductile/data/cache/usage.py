"""Marking cache folders as in use, with a heartbeat that any host can see.

On NFS, deleting a file that another host has memory-mapped kills that host's process. So each folder `NAME` has a file
`NAME.used` beside it, which its users touch once a minute.
"""

import os
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MARKER = ".used"
BEAT_SECONDS = 60.0
IN_USE_SECONDS = 900  # how long after its last heartbeat a folder still counts as in use

_held: weakref.WeakKeyDictionary[object, Path] = weakref.WeakKeyDictionary()
_lock = threading.Lock()
_heart = threading.Thread()


class _User:
    pass


def keep_in_use(folder: Path, user: object) -> None:
    """Mark a folder as in use for as long as the object `user` lives. The folder need not exist yet."""
    global _heart
    _touch(marker_of(folder))
    with _lock:
        _held[user] = marker_of(folder)
        if not _heart.is_alive():
            _heart = threading.Thread(target=_beat_forever, name="ductile-cache", daemon=True)
            _heart.start()


@contextmanager
def in_use(folder: Path) -> Iterator[None]:
    keep_in_use(folder, user := _User())
    try:
        yield
    finally:
        with _lock:
            del _held[user]


def marker_of(folder: Path) -> Path:
    return folder.with_name(folder.name + MARKER)


def last_used(path: Path) -> float:
    """Return when a folder or file was last written or marked, by the clock of `storage_time`."""
    times = [0.0]
    for one in (path, marker_of(path)):
        with suppress(OSError):
            times.append(one.stat().st_mtime)
            os.close(os.open(one, os.O_RDONLY))  # Opening it makes NFS ask the server, and not answer from its cache.
            times.append(one.stat().st_mtime)
    return max(times)


def storage_time(folder: Path) -> float:
    """Return the time by the clock that stamps this folder's files, which a file server may have set differently."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as probe:
        return os.fstat(probe.fileno()).st_mtime
    return time.time()


def beat() -> None:
    with _lock:
        markers = set(_held.values())
    for marker in markers:
        _touch(marker)


def _beat_forever() -> None:
    while not threading.Event().wait(BEAT_SECONDS):
        beat()


def _touch(marker: Path) -> None:
    with suppress(OSError):
        try:
            marker.touch()
        except PermissionError:  # It is another user's.
            marker.unlink()
            marker.touch()
