"""Listing the cache's entries, and deleting those that no job is using."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ductile.data.cache.usage import IN_USE_SECONDS, MARKER, last_used, marker_of, storage_time
from ductile.data.stored_rows import FILES
from ductile.files.durable import names_in, writing
from ductile.files.sink import PARTIAL, temporary_name

SUMMARY, SOURCE = "summary.json", "source.txt"
DIGESTS, FACTS = "digests", "facts"  # folders of small files, which are made again when they are missing

_KEY = "[0-9a-f]{32}"
_PARTIAL = rf"\.{_KEY}(\.[0-9a-f]+)?{re.escape(PARTIAL)}"
_CONTENTS = {SUMMARY, SOURCE, *FILES}


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    bytes: int
    idle_seconds: float
    source: str  # the data that it was made from, if that is known
    tokens: int | None  # None if it is unfinished or damaged

    @property
    def in_use(self) -> bool:
        return self.idle_seconds < IN_USE_SECONDS


def list_entries(cache: Path) -> list[CacheEntry]:
    """Return the entries, the most recently used first. Anything that Ductile did not write is left out."""
    now, entries = storage_time(cache), []
    for path in _named(cache, f"{_KEY}|{_PARTIAL}"):
        with suppress(OSError):  # A job has just renamed it.
            files = [file for file in path.iterdir() if not file.name.startswith(".nfs")]
            if not path.is_symlink() and {file.name for file in files} <= _CONTENTS:
                size = sum(file.stat().st_size for file in files)
                entries.append(CacheEntry(path, size, max(now - last_used(path), 0), _source(path), _tokens(path)))
    return sorted(entries, key=lambda entry: entry.idle_seconds)


def prune(cache: Path, older_than: float = 0.0, down_to: float = 0.0) -> list[CacheEntry]:
    """Delete entries that have been idle for `older_than` seconds, the oldest first, until `down_to` bytes are left.

    Returns the deleted entries. Those in use always stay, and the other unfinished ones always go.
    """
    entries, removed = list_entries(cache), []
    total = sum(entry.bytes for entry in entries)
    for entry in sorted(entries, key=lambda entry: (entry.tokens is not None, -entry.idle_seconds)):
        unwanted = entry.tokens is None or (entry.idle_seconds >= older_than and total > down_to)
        if unwanted and _remove_if_idle(entry.path):
            removed.append(entry)
            total -= entry.bytes
    _remove_small_files(cache, storage_time(cache) - max(older_than, IN_USE_SECONDS), emptied=not total)
    return removed


def _remove_small_files(cache: Path, before: float, *, emptied: bool) -> None:
    for path in _named(cache, rf"({_KEY}|{_PARTIAL})({re.escape(MARKER)}|\.lock|\.lock\.leases)"):
        entry = cache / re.sub(r"\.(used|lock|lock\.leases)$", "", path.name)
        if not entry.exists() and last_used(entry) < before:
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                path.unlink()
    # A file's digest saves reading it at a resume, and its age says nothing of its use. So it goes with the last entry.
    for path in (*_named(cache / DIGESTS, _KEY), *_named(cache / FACTS, _KEY)) if emptied else ():
        if last_used(path) < before:
            with suppress(OSError):
                path.unlink()


def remove_abandoned(entry: Path) -> None:
    """Delete what killed jobs have left of their attempts to build an entry."""
    for partial in _named(entry.parent, rf"(?=\.{entry.name}){_PARTIAL}"):
        if last_used(partial) < storage_time(entry.parent) - IN_USE_SECONDS:
            discard(partial)


def discard(partial: Path) -> None:
    shutil.rmtree(partial, ignore_errors=True)
    with suppress(OSError):
        marker_of(partial).unlink()


def _remove_if_idle(path: Path) -> bool:
    """A job marks an entry before it opens it. So if one has opened it, the second check sees that."""

    def idle() -> bool:
        return last_used(path) < storage_time(path.parent) - IN_USE_SECONDS

    if not (idle() and os.access(path, os.W_OK)):  # It may be another user's.
        return False
    hidden = path.with_name(temporary_name(path.name.lstrip(".")[:32]))
    with writing(path), suppress(FileNotFoundError):  # Another prune may have come first.
        marker_of(hidden).touch()  # which keeps other prunes away from it
        path.rename(hidden)
        if not idle():
            with suppress(OSError):  # The job may have built it again by now.
                hidden.rename(path)
            return False
        shutil.rmtree(hidden)
        for marker in (marker_of(hidden), marker_of(path)):
            marker.unlink(missing_ok=True)
        return True
    return False


def _named(folder: Path, pattern: str) -> Iterator[Path]:
    return (folder / name for name in names_in(folder) if re.fullmatch(pattern, name))


def _source(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode((path / SOURCE).read_bytes())
    return ""


def _tokens(path: Path) -> int | None:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        lengths = json.loads((path / SUMMARY).read_bytes())["lengths"]
        return None if path.name.endswith(PARTIAL) else sum(int(length) * count for length, count in lengths.items())
    return None
