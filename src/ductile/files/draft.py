"""A folder, local or remote, that counts only once it is whole.

A local one is built under a hidden name and renamed. A store cannot rename, so there it is built in place, and made
whole by the upload of one last file. Until then a marker says which of its files are Ductile's to delete.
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

    last: str  # the file that makes it whole
    others: Sequence[str]  # shell patterns of relative paths

    def ours(self, names: Iterable[str]) -> set[str]:
        patterns = (self.last, MARKER, f"*{PARTIAL}", *self.others)
        return {name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)}


def mark(folder: Location, contents: Contents) -> None:
    durable.replace_file(folder / MARKER, json.dumps({"last": contents.last, "others": [*contents.others]}).encode())


def unmark(folder: Location) -> None:
    durable.remove_file(folder / MARKER)


def unfinished(folder: Location) -> Contents | None:
    """What the marker lists, if the folder has one and lacks its last file."""
    with suppress(json.JSONDecodeError, UnicodeError, RecursionError):
        match json.loads(durable.read_file(folder / MARKER) or b"null"):
            case {"last": str(last), "others": list(others)} if all(isinstance(other, str) for other in others):
                return None if durable.exists(folder / last) else Contents(last, others)
    return None


def remove_own(folder: Location, contents: Contents) -> None:
    """Delete a folder, but for what others put in it. A kill leaves it whole, or marked as unfinished."""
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
        with suppress(DuctileError):  # these take a permission of their own, and no reader sees them
            for name, upload in open_uploads(folder):
                if contents.ours([name]):
                    abort_upload(folder / name, upload)
    unmark(folder)
    durable.remove_emptied(folder, ours)


class Draft:
    """One process begins it, and commits or abandons it. Any may write into `folder`, the last file last.

    As a context manager it does all three.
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
        """Whether this process sees what the one that began it made."""
        return durable.exists(self.folder if isinstance(self.folder, Path) else self.folder / MARKER)

    def commit(self) -> None:
        if isinstance(self._destination, Path):
            durable.commit_folder(self._destination)
        else:
            with suppress(DuctileError):  # it is whole already, and a marker that stays does no harm
                unmark(self._destination)
        self._committed = True

    def abandon(self) -> None:
        """Does nothing after a commit."""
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
