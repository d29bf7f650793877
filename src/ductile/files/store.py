"""Requests to an fsspec store. Each is idempotent, and is retried a bounded number of times.

A missing file gives None or an empty list. A store that does not respond raises StorageError.
"""

import functools
import os
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ductile.errors import InputError, StorageError
from ductile.files.location import Remote

T = TypeVar("T")

PAUSES: Sequence[float] = (0.1, 0.3, 1, 2, 4, 8)
"""Seconds between the attempts at one request."""

PARALLEL_REQUESTS = 4

_AZURE = ("az", "abfs", "abfss")
_PERMANENT = (PermissionError, NotImplementedError, ImportError, TypeError, ValueError)
_BOTOCORE_PERMANENT = ("NoCredentialsError", "PartialCredentialsError", "ParamValidationError", "ProfileNotFound")


def is_s3(location: Remote) -> bool:
    return location.scheme in ("s3", "s3a")


def request(
    verb: str, location: Remote, action: Callable[[Any, str], T], pauses: Sequence[float] | None = None
) -> T | None:
    """Return `action(filesystem, path)`, with retries, or None if the store says that there is no such file."""
    pauses = PAUSES if pauses is None else pauses
    attempts = 0
    while True:
        try:
            settings = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
            filesystem = _filesystem(Remote(location.scheme, location.path.partition("/")[0]), os.getpid(), settings)
            return action(filesystem, filesystem._strip_protocol(str(location)))
        except FileNotFoundError as error:
            failure: BaseException = error.__cause__ or error
            if is_s3(location) and "(NoSuchBucket)" in str(failure):
                kind = InputError if verb == "read" else StorageError
                raise kind(f"could not {verb} {location}: its bucket does not exist") from None
            # fsspec's HTTP store reports every failure as a missing file.
            if not location.scheme.startswith("http") or failure is error or getattr(failure, "status", 0) == 404:
                return None
        except Exception as error:  # each back end raises its own classes
            failure = error
        attempts += 1
        if attempts > len(pauses) or isinstance(failure, _PERMANENT) or type(failure).__name__ in _BOTOCORE_PERMANENT:
            reason = " ".join(str(getattr(failure, "strerror", None) or failure).split()) or type(failure).__name__
            tried = f" (tried {attempts} times)" if attempts > 1 else ""
            raise StorageError(f"could not {verb} {location}: {reason}{tried}") from failure
        # Jitter keeps ranks from retrying in step. SystemRandom leaves the training's random state alone.
        time.sleep(pauses[attempts - 1] * random.SystemRandom().uniform(0.75, 1.25))


def change(location: Remote, action: Callable[[Any, str], T]) -> T:
    """Make a request that writes. Here a missing file is an error too."""
    if (answer := request("write", location, lambda filesystem, path: (action(filesystem, path),))) is None:
        raise StorageError(f"could not write {location}: the store no longer has something that it needs")
    return answer[0]


@functools.lru_cache(maxsize=16)
def _filesystem(root: Remote, process: int, settings: object) -> Any:
    """Return a cached client. It is tied to one process and reads the environment once, so both are in the key."""
    import fsspec

    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if is_s3(root):  # botocore and s3fs would each multiply the attempts that `request` makes
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, "read_timeout": 60, **configured}
        options["max_concurrency"] = 1  # or s3fs asks for a file's size first, and reads it in several requests
    filesystem, _ = fsspec.core.url_to_fs(str(root), **options)
    if is_s3(root):
        filesystem.retries = 1
    return filesystem


def details(location: Remote) -> dict[str, Any] | None:
    return request("read", location, lambda filesystem, path: filesystem.info(path))


def read_range(location: Remote, start: int, stop: int) -> bytes | None:
    """Return the bytes of a range inside the file, or None if the file is missing."""

    def read(filesystem: Any, path: str) -> bytes:
        if len(data := filesystem.cat_file(path, start=start, end=stop)) != stop - start:
            raise OSError(f"the store sent {len(data)} bytes for a range of {stop - start}")
        return data

    return request("read", location, read) if start < stop else b""


def read_whole(location: Remote) -> bytes | None:
    """Read a file in one request, so that a concurrent replacement cannot mix two versions."""
    return request("read", location, lambda filesystem, path: filesystem.cat_file(path))


def names(folder: Remote, *, deep: bool) -> list[str]:
    """Return the names of a folder's files and subfolders, or with `deep` the relative paths of all files below it."""

    def listed(filesystem: Any, path: str) -> list[str]:
        found = filesystem.find(path) if deep else filesystem.ls(path, detail=False)
        prefix = path.rstrip("/") + "/"
        # A web console makes a folder as an empty object whose name ends in a slash.
        inside = (name for name in found if name.startswith(prefix) and not (deep and name.endswith("/")))
        return sorted({name.removeprefix(prefix).rstrip("/") for name in inside} - {""})

    return request("read", folder, listed) or []


def create(location: Remote, data: bytes) -> bool:
    """Write a small file only if it does not exist. Returns whether it now holds `data`, which must be unique.

    The store checks that itself if it can. Otherwise two processes that write at the same moment may both succeed.
    """

    def write(filesystem: Any, path: str) -> None:
        try:
            if is_s3(location):  # Older releases of s3fs would silently ignore `mode`.
                bucket, _, key = path.partition("/")
                filesystem.call_s3("put_object", filesystem.req_kw, Bucket=bucket, Key=key, Body=data, IfNoneMatch="*")
            else:
                if not is_object_store(location):
                    filesystem.makedirs(filesystem._parent(path), exist_ok=True)
                filesystem.pipe_file(path, data, mode="create")
        except Exception as error:
            cause = str(error.__cause__)
            if isinstance(error, NotImplementedError | TypeError) or "(NotImplemented)" in cause or "(501)" in cause:
                filesystem.pipe_file(path, data)
            elif not isinstance(error, FileExistsError) and "(PreconditionFailed)" not in cause:
                raise

    if details(location) is None:
        change(location, write)
    return read_whole(location) == data  # A refusal may be of a retry, after a write whose response was lost.


def remove(location: Remote) -> None:
    request("remove", location, lambda filesystem, path: filesystem.rm_file(path))


def remove_if_empty(folder: Remote) -> None:
    if not is_object_store(folder) and not names(folder, deep=False):
        request("remove", folder, lambda filesystem, path: filesystem.rmdir(path))


def move(source: Remote, target: Remote) -> None:
    """Move a file within one store. It exists under at least one of the two names at all times."""

    def copy(filesystem: Any, path: str) -> None:
        if not is_object_store(target):
            filesystem.makedirs(filesystem._parent(path), exist_ok=True)
        if target.scheme not in _AZURE:
            filesystem.cp_file(filesystem._strip_protocol(str(source)), path)
            return
        with tempfile.TemporaryDirectory(prefix="ductile-") as folder:  # adlfs's `cp_file` only starts a copy.
            filesystem.get_file(filesystem._strip_protocol(str(source)), spooled := os.path.join(folder, "file"))
            filesystem.put_file(spooled, path)

    change(target, copy)
    remove(source)


def is_object_store(location: Remote) -> bool:
    """Whether the store has no real folders, and shows a file only once all of it has arrived."""
    return is_s3(location) or location.scheme in ("gs", "gcs", *_AZURE, "oss", "oci")


def require_reachable(location: Remote) -> None:
    def look(filesystem: Any, path: str) -> bool:
        if is_s3(location):  # unlike a HEAD, a listing says why it was refused
            bucket, _, key = path.partition("/")
            filesystem.call_s3("list_objects_v2", Bucket=bucket, Prefix=key and f"{key}/", MaxKeys=1)
        return filesystem.info(path)["type"] != "file"

    if location.scheme.startswith("http"):
        raise InputError(f"{location} cannot be written: {location.scheme}:// is read-only")
    try:
        folder = request("use", location, look, PAUSES[:2])
    except StorageError as error:
        raise InputError(str(error)) from None
    if folder is False:
        raise InputError(f"{location} cannot be a folder, because it is a file")
