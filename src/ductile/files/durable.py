"""Files and folders that appear whole or not at all, and survive a power cut once they have."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ductile.errors import InputError, StorageError

PathLike = str | os.PathLike[str]

_PARTIAL = ".ductile-partial"


def local_path(path: PathLike) -> Path:
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", os.fspath(path)):
        raise InputError(f"{path} is a URL. Only local and mounted folders are supported")
    return Path(os.path.expanduser(path))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write into an error that says where and why."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"could not write {path}: {error.strerror or error}") from error


def write_synced(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def partial_path(path: Path) -> Path:
    """Where `path` is built, and where it is taken apart."""
    return path.with_name(f".{path.name}{_PARTIAL}")


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields a path to write and sync, which then replaces `path`."""
    partial = partial_path(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(path.parent)


def replace_file(path: Path, data: bytes) -> None:
    with new_file(path) as partial:
        write_synced(partial, data)


def begin_folder(path: Path) -> None:
    """Make an empty `partial_path(path)`. An existing `path` is refused, unless it is an empty folder."""
    if path.name in ("", "..") or (os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir()))):
        raise InputError(f"{path} already exists. Choose another destination, or remove it first")
    with writing(path):
        abandon_folder(path)
        partial_path(path).mkdir(parents=True)


def commit_folder(path: Path) -> None:
    """Rename the partial folder, whose files are already synced, to `path`."""
    partial = partial_path(path)
    with writing(path):
        for folder, _, _ in os.walk(partial):
            _sync_folder(Path(folder))
        partial.rename(path)
        _sync_folder(path.parent)


def abandon_folder(path: Path) -> None:
    shutil.rmtree(partial_path(path), ignore_errors=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `path` if the block succeeds."""
    begin_folder(path)
    try:
        with writing(path):
            yield partial_path(path)
        commit_folder(path)
    finally:
        abandon_folder(path)


def remove_folder(path: Path) -> None:
    """Renamed first, so that a kill cannot leave half a folder under the old name."""
    with writing(path):
        abandon_folder(path)
        path.rename(partial_path(path))
        _sync_folder(path.parent)
        abandon_folder(path)


def remove_partial_folders(parent: Path) -> None:
    """Clear what a killed job left half built or half removed."""
    for folder in parent.glob(f".*{_PARTIAL}"):
        shutil.rmtree(folder, ignore_errors=True)


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
