"""The files of one commit of a repository, in the Hub's cache."""

import fnmatch
import json
import logging
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

from ductile.errors import InputError, StorageError
from ductile.files.durable import files_below, replace_file
from ductile.hub.address import Address, is_commit
from ductile.hub.commits import repo_info, resolve
from ductile.hub.requests import ask, has_reply
from ductile.hub.sharing import once_a_host

_PARALLEL_DOWNLOADS = 8


class Snapshot:
    """Making one lists the commit's files, and downloads none. Files that a run has used need no request again.

    Attributes:
        address: With its revision resolved to a commit.
        names: All the files of the commit, or unless `listed`, those that are cached.
        listed: False if the Hub could not be asked for the list, as for a model that transformers has cached, offline.
    """

    def __init__(self, address: Address, what: str = "model") -> None:
        self.address, self._what = resolve(address, what), what
        self.folder = self.address.cache_folder / "snapshots" / str(self.address.revision)
        self.names, self.listed = once_a_host(("list", self.folder), self._list)

    def matching(self, patterns: Sequence[str]) -> list[str]:
        """Return the names that match a pattern. As in a shell, `*` does not match a slash."""
        return [
            name
            for name in self.names
            if any(name.count("/") == pattern.count("/") and fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
        ]

    def download(self, names: Iterable[str], *, progress: bool = False) -> Path:
        """Download those of the files that are not cached yet, and return the snapshot's folder."""
        names = sorted(names)
        once_a_host(("download", self.folder, names), lambda: self._download(names, progress))
        return self.folder

    def download_if_reachable(self, names: Sequence[str], otherwise: str) -> list[str]:
        """Return the names of the files that are then cached. Without the Hub, log the warning `otherwise`."""

        def attempt() -> list[str]:
            try:
                self._download(names, progress=False)
            except InputError as error:
                if has_reply(error):
                    raise
            cached = [name for name in names if (self.folder / name).is_file()]
            if not self.listed or len(cached) < len(names):
                logging.getLogger("ductile").warning("%s", otherwise)
            return cached

        return once_a_host(("optional", self.folder, names), attempt)

    def _list(self) -> tuple[list[str], bool]:
        with suppress(OSError, ValueError):
            return json.loads(self._listing.read_bytes()), True
        try:
            return sorted(file.rfilename for file in repo_info(self.address, self._what).siblings or ()), True
        except InputError:
            if cached := files_below(self.folder):
                return cached, False
            raise

    @property
    def _listing(self) -> Path:
        """Where the names of the commit's files are kept, in the Hub's folder for other libraries."""
        from huggingface_hub import constants

        assets = Path(constants.HF_ASSETS_CACHE).expanduser()
        return assets / "ductile" / self.address.cache_folder.name / str(self.address.revision) / "files.json"

    def _download(self, names: Sequence[str], progress: bool) -> None:
        import huggingface_hub

        address, root = self.address, self.address.cache_folder.parent

        def download(name: str) -> None:
            options = {"revision": address.revision, "repo_type": address.kind, "cache_dir": root}
            ask(address, self._what, lambda: huggingface_hub.hf_hub_download(address.name, name, **options))  # type: ignore[call-overload]

        shown = progress and sys.stderr.isatty()
        with nullcontext() if shown else huggingface_hub.utils.disable_progress_bars():
            pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
            try:
                list(pool.map(download, [name for name in names if not (self.folder / name).is_file()]))
            finally:
                pool.shutdown(cancel_futures=True)
        if self.listed and not self._listing.exists():
            with suppress(StorageError):  # The cache may be read-only.
                replace_file(self._listing, json.dumps(self.names).encode())


def last_cached(address: Address, before: float) -> str | None:
    """Return the commit whose weights came into the cache last before a time, in seconds since the epoch."""
    arrivals = [
        (path.lstat().st_mtime, path.parent.name) for path in address.cache_folder.glob("snapshots/*/*.safetensors")
    ]
    return max((one for one in arrivals if one[0] <= before and is_commit(one[1])), default=(0, None))[1]
