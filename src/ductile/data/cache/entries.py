"""Building and opening cache entries. An entry's name is a hash of all its inputs, so no entry is ever stale."""

import errno
import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import xxhash

from ductile.data.cache.pruning import DIGESTS, FACTS, SOURCE, SUMMARY, discard, remove_abandoned
from ductile.data.cache.usage import in_use, keep_in_use
from ductile.data.readers.locate import DataFile
from ductile.data.stored_rows import StoredRows
from ductile.data.summary import Summary
from ductile.errors import InputError, StorageError
from ductile.files.durable import local_path, replace_file, write_synced, writing
from ductile.files.lock import locked
from ductile.files.sink import temporary_name
from ductile.hub.sharing import shared_folder
from ductile.redaction import redact
from ductile.state.schema import from_json, to_json

T = TypeVar("T")

_TRIES = 3


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def digest(self, file: DataFile) -> str:
        """Return the hash of a file's content. It is cached while the file is unchanged, so a resume need not read the
        file.
        """
        if not (stamp := file.stamp()):
            return file.digest()
        path = self.folder / DIGESTS / xxhash.xxh3_128_hexdigest(stamp.encode(errors="surrogateescape"))
        with suppress(OSError, ValueError):
            if len(known := path.read_text()) == 32:
                return known
        digest = file.digest()
        with suppress(StorageError):  # another rank may be writing the same file
            replace_file(path, digest.encode())
        return digest

    def remember(self, kind: type[T], inputs: object, compute: Callable[[], T]) -> T:
        """Return a small dataclass that follows from `inputs`, computing it only the first time."""
        path = self.folder / FACTS / xxhash.xxh3_128_hexdigest(ascii((_code_digest(), inputs)).encode())
        with suppress(OSError, ValueError):
            return from_json(kind, json.loads(path.read_bytes()))
        value = compute()
        with suppress(StorageError):  # another rank may be writing the same file
            replace_file(path, json.dumps(to_json(value)).encode())
        return value

    def entry(self, inputs: object, fill: Callable[[Path], Summary], source: str) -> tuple[StoredRows, Summary]:
        """Return the entry for `inputs`, calling `fill` to write it if it is missing. `source` describes it to users.

        When several processes ask at once, one fills the entry and the others wait. If the lock does not reach them
        all, several fill a folder each, and the first to finish gives the entry.
        """
        path = self.folder / xxhash.xxh3_128_hexdigest(ascii((_code_digest(), inputs)).encode())
        with in_use(path):
            if not (found := _read(path)):
                with writing(path), ExitStack() as held:
                    with suppress(StorageError):  # The lock file may be another user's.
                        held.enter_context(locked(path.with_suffix(".lock")))
                    found = _read(path) or _build(path, fill, source)
            keep_in_use(path, found[0])
        return found


def _build(path: Path, fill: Callable[[Path], Summary], source: str) -> tuple[StoredRows, Summary]:
    remove_abandoned(path)
    partial = path.with_name(temporary_name(path.name))
    try:
        with in_use(partial):
            partial.mkdir()
            write_synced(partial / SOURCE, os.fsencode(redact(source)))
            write_synced(partial / SUMMARY, json.dumps(to_json(fill(partial))).encode())
            return _publish(partial, path)
    finally:
        discard(partial)


def _publish(partial: Path, path: Path) -> tuple[StoredRows, Summary]:
    """Rename a finished folder to `path`, and open the entry. A rename never replaces a folder that has files."""
    for _ in range(_TRIES):
        try:
            partial.rename(path)
        except OSError as error:
            # NFS may repeat a rename whose reply was lost, and then reports that the source is missing.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                raise
        if found := _read(path):
            return found
        if partial.exists():
            # The entry is damaged. It is left for a later prune, since another host may have it open.
            with suppress(FileNotFoundError):
                path.rename(aside := path.with_name(temporary_name(path.name)))
                os.utime(aside)
    raise StorageError(f"the cached tokens in {path} cannot be read back. Remove that folder, or set data.cache")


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
    elif shared := shared_folder():
        yield Cache(shared)
    else:
        with tempfile.TemporaryDirectory(prefix="ductile-") as temporary:  # memory maps stay valid after the removal
            yield Cache(Path(temporary))


def _read(path: Path) -> tuple[StoredRows, Summary] | None:
    with suppress(OSError, ValueError):
        # NFS remembers for up to a minute that a name was missing. A listing is checked with the server each time.
        if path.name in os.listdir(path.parent):
            summary = from_json(Summary, json.loads((path / SUMMARY).read_bytes()))
            return StoredRows(path, summary.rows), summary
    return None


@functools.cache
def _code_digest() -> str:
    """Hash the data package's source, because another release may read the same file differently."""
    return xxhash.xxh3_64_hexdigest(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py")))))
