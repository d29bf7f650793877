"""Where a file is: on a local or mounted disk, or behind a URL."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ductile.errors import InputError

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]+(?:::[A-Za-z][A-Za-z0-9+._-]+)*)://(.*)", re.DOTALL)
_SECRET = re.compile(r"[^/@]*:(?![0-9]+/).*@|.*\?", re.DOTALL)  # a password, or a query, which is where signatures go


@dataclass(frozen=True, order=True)
class Remote:
    """A file or folder in an fsspec store. Make one with `locate`."""

    scheme: str
    path: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def __truediv__(self, name: str) -> "Remote":
        return Remote(self.scheme, f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Remote":
        return Remote(self.scheme, self.path.rpartition("/")[0] or self.path)


Location = Path | Remote
PathLike = str | os.PathLike[str] | Remote


def locate(path: PathLike) -> Location:
    """Parse a path or a URL, without touching the disk or the network."""
    if isinstance(path, Remote):
        return path
    if not (match := _URL.fullmatch(os.fspath(path))):
        return Path(os.path.expanduser(path))
    scheme, rest = match[1].lower(), match[2]
    if scheme in ("file", "local"):
        return Path(os.path.expanduser(rest))
    # A run's URL is printed and stored in its checkpoints, so it must not hold a secret.
    if _SECRET.match(rest):
        raise InputError(
            f"the {scheme}:// URL holds a password or a query. Give credentials in the environment, as the store's "
            "package expects (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for S3), or in fsspec's configuration"
        )
    if "::" in scheme:
        raise InputError(f"{scheme}:// is a chain of stores, which is not supported. Give the URL of the last one")
    parts = [part for part in rest.split("/") if part not in ("", ".")]
    if not parts or ".." in parts:
        raise InputError(f"{path} must name a bucket or host, and then a path without `..`")
    _require_package(scheme)
    return Remote(scheme, "/" * rest.startswith("/") + "/".join(parts))


def is_remote(location: PathLike) -> bool:
    return isinstance(locate(location), Remote)


def local_path(path: PathLike) -> Path:
    if isinstance(location := locate(path), Remote):
        raise InputError(f"{location} is a URL. Only local and mounted folders are supported")
    return location


def _require_package(scheme: str) -> None:
    import fsspec

    try:
        fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise InputError(f"{scheme}:// is no kind of URL that fsspec knows, such as s3:// or gs://") from None
    except ImportError as error:
        advice = "Install the s3 extra: pip install 'ductile[s3]'" if scheme in ("s3", "s3a") else error
        raise InputError(f"{scheme}:// needs a package that is not installed. {advice}") from None
