"""The on-disk cache of tokenised data. An entry's name is a hash of all its inputs, so no entry is ever stale."""

import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import xxhash

from ductile.data.readers.locate import DataFile
from ductile.data.stored_rows import StoredRows
from ductile.data.summary import Summary
from ductile.errors import InputError, StorageError
from ductile.files.durable import local_path, new_folder, remove_folder, replace_file, write_synced, writing
from ductile.files.lock import locked
from ductile.state.schema import from_json, to_json

T = TypeVar("T")

_SUMMARY = "summary.json"


class Cache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def digest(self, file: DataFile) -> str:
        """Return the hash of a file's content. It is cached while the file is unchanged, so a resume need not read the
        file.
        """
        if not (stamp := file.stamp()):
            return file.digest()
        path = self._folder / "digests" / xxhash.xxh3_128_hexdigest(stamp.encode(errors="surrogateescape"))
        with suppress(OSError, ValueError):
            if len(known := path.read_text()) == 32:
                return known
        digest = file.digest()
        with suppress(StorageError):  # another rank may be writing the same file
            replace_file(path, digest.encode())
        return digest

    def remember(self, kind: type[T], inputs: object, compute: Callable[[], T]) -> T:
        """Return a small dataclass that follows from `inputs`, computing it only the first time."""
        path = self._folder / "facts" / xxhash.xxh3_128_hexdigest(ascii((_code_digest(), inputs)).encode())
        with suppress(OSError, ValueError):
            return from_json(kind, json.loads(path.read_bytes()))
        value = compute()
        with suppress(StorageError):  # another rank may be writing the same file
            replace_file(path, json.dumps(to_json(value)).encode())
        return value

    def entry(self, inputs: object, fill: Callable[[Path], Summary]) -> tuple[StoredRows, Summary]:
        """Return the entry for `inputs`, calling `fill` to write it if it is missing.

        When several processes ask at once, one fills the entry and the others wait.
        """
        path = self._folder / xxhash.xxh3_128_hexdigest(ascii((_code_digest(), inputs)).encode())
        if found := _read(path):
            return found
        with writing(path), locked(path.with_suffix(".lock")):
            if not (found := _read(path)):
                if path.exists():
                    remove_folder(path)
                with new_folder(path) as partial:
                    write_synced(partial / _SUMMARY, json.dumps(to_json(fill(partial))).encode())
                found = _read(path)
        assert found
        return found


def default_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ductile")


@contextmanager
def open_cache(folder: str | None) -> Iterator[Cache]:
    """Open the cache in `folder`, or in the default folder.

    If the default is read-only, as in many containers, a temporary folder is used.
    """
    path = local_path(folder or default_folder())
    with suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    if path.is_dir() and os.access(path, os.W_OK):
        yield Cache(path)
    elif folder:
        raise InputError(f"data.cache must be a folder that can be written, and {folder} is not")
    else:
        with tempfile.TemporaryDirectory(prefix="ductile-") as temporary:  # memory maps stay valid after the removal
            yield Cache(Path(temporary))


def _read(path: Path) -> tuple[StoredRows, Summary] | None:
    with suppress(OSError, ValueError):
        summary = from_json(Summary, json.loads((path / _SUMMARY).read_bytes()))
        return StoredRows(path, summary.rows), summary
    return None


@functools.cache
def _code_digest() -> str:
    """Hash this package's source, because another release may read the same file differently."""
    return xxhash.xxh3_64_hexdigest(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py")))))
