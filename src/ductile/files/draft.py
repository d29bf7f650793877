"""Writing a local or remote folder atomically.

A local folder is built under a hidden name and then renamed. An object store cannot rename, so there the folder is
built in place, and one last file marks it as complete. Until then a marker file lists what Ductile may delete.
"""

import fnmatch
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ductile.errors import DuctileError, InputError
from ductile.files import durable, store
from ductile.files.location import Location, Remote
from ductile.files.sink import PARTIAL, abort_upload, open_uploads

MARKER = ".ductile-unfinished"


@dataclass(frozen=True)
class Contents:
    """What Ductile writes into a folder."""

    last: str  # the file that marks the folder as complete
    others: Sequence[str]  # shell patterns of relative paths

    def ours(self, names: Iterable[str]) -> set[str]:
        patterns = (self.last, MARKER, f"*{PARTIAL}", *self.others)
        return {name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)}


def mark(folder: Location, contents: Contents) -> None:
    durable.replace_file(folder / MARKER, json.dumps({"last": contents.last, "others": [*contents.others]}).encode())


def unmark(folder: Location) -> None:
    durable.remove_file(folder / MARKER)


def unfinished(folder: Location) -> Contents | None:
    """Return what the marker lists, if the folder has a marker and lacks its last file."""
    with suppress(json.JSONDecodeError, UnicodeError, RecursionError):
        match json.loads(durable.read_file(folder / MARKER) or b"null"):
            case {"last": str(last), "others": list(others)} if all(isinstance(other, str) for other in others):
                return None if durable.exists(folder / last) else Contents(last, others)
    return None


def remove_own(folder: Location, contents: Contents) -> None:
    """Delete Ductile's files in a folder, and keep any others. A kill leaves it complete, or marked as unfinished."""
    names = durable.files_below(folder)
    ours = contents.ours(names)
    if isinstance(folder, Path) and len(ours) == len(names):
        durable.remove_folder(folder)
        return
    if contents.last in ours:
        mark(folder, contents)
        durable.remove_file(folder / contents.last)
    for name in sorted(ours - {MARKER, contents.last}):
        durable.remove_file(folder / name)
    if isinstance(folder, Remote):
        with suppress(DuctileError):  # aborting needs its own permission, and readers never see open uploads
            for name, upload in open_uploads(folder):
                if contents.ours([name]):
                    abort_upload(folder / name, upload)
    unmark(folder)
    durable.remove_emptied(folder, ours)


class Draft:
    """A folder that is being written.

    One process calls `begin`, and then `commit` or `abandon`; the context manager does this. In between, any process
    may write into `folder`. `Contents.last` must be written last.
    """

    def __init__(self, destination: Location, contents: Contents) -> None:
        self._destination, self._contents = destination, contents
        self._committed = False

    @property
    def folder(self) -> Location:
        return durable.partial_path(self._destination) if isinstance(self._destination, Path) else self._destination

    def begin(self) -> None:
        """An existing destination is refused, unless it is empty or is what an earlier attempt left."""
        destination = self._destination
        if left := unfinished(destination):
            remove_own(destination, left)
        if isinstance(destination, Path):
            durable.begin_folder(destination)
        elif store.names(destination, deep=True) or (store.details(destination) or {}).get("type") == "file":
            raise InputError(f"{destination} already exists. Choose another destination, or remove it first")
        else:
            mark(destination, self._contents)

    def is_visible(self) -> bool:
        """Whether this process can see the draft that another process began."""
        return durable.exists(self.folder if isinstance(self.folder, Path) else self.folder / MARKER)

    def commit(self) -> None:
        if isinstance(self._destination, Path):
            durable.commit_folder(self._destination)
        else:
            with suppress(DuctileError):  # the folder is already complete, so a leftover marker is harmless
                unmark(self._destination)
        self._committed = True

    def abandon(self) -> None:
        """Delete what was written. Does nothing after a commit."""
        if isinstance(self._destination, Path):
            durable.abandon_folder(self._destination)
        elif not self._committed:
            with suppress(DuctileError):  # if the store is down, the marker is there for a later attempt
                if left := unfinished(self._destination):
                    remove_own(self._destination, left)

    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        try:
            with durable.writing(self._destination):
                if error is None:
                    self.commit()
                elif isinstance(error, OSError):
                    raise error
        finally:
            self.abandon()
