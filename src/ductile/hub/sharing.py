"""One rank of a host does a piece of work, such as a download, and the host's other ranks take its result.

The ranks meet in a temporary folder, and not in a collective, because a download may take longer than any timeout.
"""

import json
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

import xxhash

from ductile import errors
from ductile.files.lock import locked

T = TypeVar("T")

_FOLDER: ContextVar[Path | None] = ContextVar("shared_folder", default=None)


@contextmanager
def sharing(job: str) -> Iterator[None]:
    """Inside the block, `once_a_host` shares its results among this host's processes that give the same `job`.

    `job` must be random. The first process to leave removes the results, so the block should end with a barrier.
    """
    folder = Path(tempfile.gettempdir(), f"ductile-{_name_of((job, socket.gethostname(), os.getuid()))}")
    with suppress(OSError):  # Each rank then does the work itself.
        folder.mkdir(mode=0o700, exist_ok=True)
    token = _FOLDER.set(folder if folder.is_dir() else None)
    try:
        yield
    finally:
        _FOLDER.reset(token)
        shutil.rmtree(folder, ignore_errors=True)


def shared_folder() -> Path | None:
    """The temporary folder of this host's ranks, inside `sharing`."""
    return _FOLDER.get()


def once_a_host(key: object, work: Callable[[], T]) -> T:
    """Return what `work` returns, which must be JSON data. The first rank to ask for `key` calls it, and others wait.

    If it raises a `DuctileError`, they all do. Outside `sharing`, this just calls `work`.
    """
    if (folder := _FOLDER.get()) is None:
        return work()
    path = folder / _name_of(key)
    with locked(path.with_suffix(".lock")):
        try:
            outcome = json.loads(path.read_bytes())
        except (OSError, ValueError):
            try:
                outcome = {"result": work()}
            except errors.DuctileError as error:
                outcome = {"error": type(error).__name__, "message": str(error)}
            with suppress(OSError):
                path.write_text(json.dumps(outcome))
    if "error" in outcome:
        raise getattr(errors, outcome["error"], errors.DuctileError)(outcome["message"])
    return outcome["result"]


def _name_of(key: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(key).encode())
