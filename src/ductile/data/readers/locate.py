"""Finding the files that a source names, on disk or at a URL, and hashing their content."""

import functools
import glob
import os
import posixpath
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import fsspec
import xxhash

from ductile.data.source import Format, one_line
from ductile.errors import DuctileError, InputError
from ductile.hub.address import split_url
from ductile.hub.requests import explain, has_reply, with_retries
from ductile.hub.sharing import once_a_host

FORMATS: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    ".parquet": "parquet",
}
TOKEN_SUFFIXES = (".npy", ".bin")
_METADATA_FILE = re.compile(r"(readme|licen[cs]e)\b(?!.*\.(jsonl|ndjson|csv|tsv|parquet))|dataset_infos?\b", re.I)
_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "blob_id")  # the fields in which object stores give a content's version
_SETTLED_SECONDS = 2  # file timestamps are too coarse to tell apart two writes closer than this


class DataFile:
    """A local or remote data file. A remote file is downloaded on first use, and the copy is deleted by `close`."""

    def __init__(self, name: str, remote: tuple[Any, str] | None = None, below: str = "") -> None:
        self.name = name
        self.below = below  # its path relative to the source's folder or pattern; empty if it was named directly
        self._remote, self._copies = remote, ExitStack()
        self._path = None if remote else os.path.expanduser(name)

    @property
    def format(self) -> Format | None:
        """The format that the file's extension implies."""
        return FORMATS.get(self.suffix)

    @property
    def is_remote(self) -> bool:
        return self._remote is not None

    @property
    def suffix(self) -> str:
        path = self.name.partition("?")[0] if self._remote else self.name
        return posixpath.splitext(path.lower().removesuffix(".gz"))[1]

    def size(self) -> int:
        with reading(self.name):
            return os.path.getsize(self._local())

    def open(self) -> IO[bytes]:
        with reading(self.name):
            return open(self._local(), "rb")

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        with self.open() as file, reading(self.name):
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    def stamp(self) -> str | None:
        """Return metadata that changes whenever the content does, or None if the metadata cannot be relied on."""
        with reading(self.name):
            if self._remote:
                info = with_retries(functools.partial(self._remote[0].info, self._remote[1]))
                version = next((info[field] for field in _VERSION_FIELDS if info.get(field)), None)
                return version and repr((self.name, info["size"], version))
            stat = os.stat(self._local())
        if time.time() - stat.st_ctime < _SETTLED_SECONDS:
            return None
        return repr((os.path.abspath(self._local()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))

    def close(self) -> None:
        self._copies.close()
        self._path = None if self._remote else self._path

    def _local(self) -> str:
        if self._path is None:
            assert self._remote
            path = os.path.join(self._copies.enter_context(tempfile.TemporaryDirectory(prefix="ductile-")), "data")
            with_retries(functools.partial(self._remote[0].get_file, self._remote[1], path))
            self._path = path
        return self._path


Found = tuple[list[DataFile], list[str]]
"""The data files, sorted by name, and the names of the folder's other files."""


def find_files(path: str, tokens: bool = False) -> Found:
    """A folder gives its token files if `tokens` is set, or if it has no other data."""
    with reading(path):
        files, in_folder = _at_url(path) if re.match(r"[A-Za-z][A-Za-z0-9+.:-]+://", path) else _on_disk(path)
    # Keeps the bits: the order of a folder's listing differs between file systems.
    files.sort(key=lambda file: file.name)
    indexes = {file.name.removesuffix(".bin") + ".idx" for file in files if file.name.endswith(".bin")}
    files = [file for file in files if file.name not in indexes]
    any_name = in_folder or path.endswith("*")
    wanted = [file for file in files if not (any_name and _METADATA_FILE.match(posixpath.basename(file.name)))]
    if in_folder:
        texts = [] if tokens else [file for file in wanted if file.format]
        wanted = texts or [file for file in wanted if file.suffix in TOKEN_SUFFIXES]
    elif tokens:
        wanted = [file for file in wanted if not (file.below and file.format)]
    if not wanted:
        endings = " or ".join(TOKEN_SUFFIXES) if tokens else f"{', '.join((*FORMATS, *TOKEN_SUFFIXES))}, or .gz"
        raise InputError(f"the folder {path} holds no data file. Their names end in {endings}")
    kept = set(wanted)
    return wanted, [file.name for file in files if file not in kept]


def _on_disk(path: str) -> tuple[list[DataFile], bool]:
    whole = os.path.expanduser(path)
    if not os.path.exists(whole) or whole.endswith(".idx"):  # Megatron names its two files by their common prefix.
        prefix = whole.removesuffix(".idx")
        if os.path.isfile(f"{prefix}.idx") and os.path.isfile(f"{prefix}.bin"):
            return [DataFile(path.removesuffix(".idx") + ".bin")], False
    if os.path.isfile(whole):
        return [DataFile(path)], False
    root = whole
    if in_folder := os.path.isdir(whole):
        whole = os.path.join(glob.escape(whole), "**")
    elif os.path.exists(whole):
        raise InputError(
            f"the data file {path} is a pipe or a device. Give a file, which can be read again at a resume"
        )
    elif not glob.has_magic(whole):
        raise FileNotFoundError
    names = [name for name in glob.glob(whole, recursive=True) if os.path.isfile(name)]
    root = root if in_folder else _before_wildcards(whole)
    return _matched(path, [DataFile(name, below=os.path.relpath(name, root or ".")) for name in names], in_folder)


def _at_url(url: str) -> tuple[list[DataFile], bool]:
    system, path = fsspec.core.url_to_fs(url)
    in_folder = not glob.has_magic(path)

    def listing() -> list[str] | None:
        """Return None if the URL names one file."""
        # Over HTTP, `?` begins a query, and any page looks like a folder.
        if url.startswith(("http://", "https://")) or system.isfile(path):
            system.info(path)
            return None
        if in_folder:
            return None if system.info(path)["type"] == "file" else list(system.find(path))
        return [found for found, info in system.glob(path, detail=True).items() if info["type"] == "file"]

    if (paths := once_a_host(("listing", url), reading(url)(lambda: with_retries(listing)))) is None:
        return [DataFile(url, (system, path))], False
    # As on disk, hidden files are skipped unless the pattern names them.
    paths = [found for found in paths if found.count("/.") <= path.count("/.")]
    root = len(path if in_folder else _before_wildcards(path))
    files = [DataFile(system.unstrip_protocol(found), (system, found), found[root:].lstrip("/")) for found in paths]
    return _matched(url, files, in_folder)


def _before_wildcards(pattern: str) -> str:
    return posixpath.dirname(re.split(r"[*?[]", pattern)[0])


def _matched(pattern: str, files: Sequence[DataFile], in_folder: bool) -> tuple[list[DataFile], bool]:
    if not files and not in_folder:
        raise InputError(f"the data file {pattern} does not exist, and as a pattern it matches none")
    return list(files), in_folder


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn any error into an InputError, since each fsspec back end raises its own classes."""
    try:
        yield
    except DuctileError:
        raise
    except Exception as error:
        if (on_hub := split_url(name)) and has_reply(error):
            raise InputError(f"{name} cannot be read: {explain(error, on_hub[0], 'repository')}") from None
        # Over HTTP, fsspec reports every failure as a missing file.
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
        if cause is None or getattr(cause, "status", None) == 404:
            raise InputError(f"the data file {name} does not exist") from None
        reason = getattr(cause, "strerror", None) or one_line(cause)
        raise InputError(f"the data file {name} cannot be read: {reason}") from None
