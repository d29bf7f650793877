"""Atomic and durable file operations: a result appears whole or not at all, and then survives a power cut."""

import glob
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePosixPath

from ductile.errors import InputError, StorageError
from ductile.files import store
from ductile.files.location import Location as Location
from ductile.files.location import PathLike as PathLike
from ductile.files.location import Remote
from ductile.files.location import is_remote as is_remote
from ductile.files.location import local_path as local_path
from ductile.files.location import locate as locate
from ductile.files.ranges import ABSENT, unreadable
from ductile.files.sink import PARTIAL, open_sink, temporary_name

_ABANDONED_SECONDS = 3600


@contextmanager
def writing(path: Location) -> Iterator[None]:
    """Turn an OSError into a StorageError that names the path and the cause."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"could not write {path}: {error.strerror or error}") from error


@contextmanager
def _if_present(path: Path) -> Iterator[None]:
    """Leave the block silently if the path is absent. Unlike pathlib, report every other failure."""
    try:
        yield
    except ABSENT:
        return
    except OSError as error:
        raise unreadable(path, error) from None


def exists(location: Location) -> bool:
    """Whether a file or a folder exists. A remote folder exists while it holds a file."""
    if isinstance(location, Remote):
        return store.details(location) is not None
    with _if_present(location):
        location.stat()
        return True
    return False


def read_file(location: Location) -> bytes | None:
    """Return a file's content, or None if there is no such file."""
    if isinstance(location, Remote):
        return store.read_whole(location)
    with _if_present(location):
        return location.read_bytes()
    return None


def names_in(folder: Location) -> list[str]:
    """Return the sorted names of a folder's files and subfolders. An absent folder has none."""
    if isinstance(folder, Remote):
        return store.names(folder, deep=False)
    with _if_present(folder):
        return sorted(os.listdir(folder))
    return []


def files_below(folder: Location) -> list[str]:
    """Return the relative paths of all files below a folder. A link counts as a file, and is not followed."""
    if isinstance(folder, Remote):
        return store.names(folder, deep=True)
    found = []
    for name in names_in(folder):
        inner = (folder / name).is_dir() and not (folder / name).is_symlink()
        found += [f"{name}/{below}" for below in files_below(folder / name)] if inner else [name]
    return found


def require_writable(folder: Location) -> None:
    """Raise InputError early if a folder clearly cannot be written. It need not exist yet."""
    if isinstance(folder, Remote):
        store.require_reachable(folder)
        return
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise InputError(f"{folder} cannot be a folder, because {existing} is a file")
    if not os.access(existing, os.W_OK):
        raise InputError(f"{folder} cannot be written: {existing} is read-only")


def write_synced(path: Location, data: bytes) -> None:
    """Write and sync a new file. This is not atomic on a local disk."""
    if isinstance(path, Path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with closing(open_sink(path, len(data))) as sink:
        sink.write(data)
        sink.finish()


@contextmanager
def new_file(path: Location) -> Iterator[Location]:
    """Yield a temporary path to write and sync, which then replaces `path` atomically. Concurrent writers are safe."""
    with writing(path):
        if isinstance(path, Remote):
            yield path  # an upload is atomic
            return
        partial = path.with_name(temporary_name(path.name))
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(partial)
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(path.parent)


def _remove_abandoned(partial: Path) -> None:
    """Delete temporary files that killed writers left. Only their age tells them from those of live writers."""
    stem = partial.name.removesuffix(PARTIAL).rpartition(".")[0]
    for other in partial.parent.glob(f"{glob.escape(stem)}.*{PARTIAL}"):
        with suppress(OSError):
            if other.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                other.unlink()


def replace_file(path: Location, data: bytes) -> None:
    with new_file(path) as partial:
        write_synced(partial, data)


def create_file(path: Location, data: bytes) -> bool:
    """Write a small file only if it does not exist, and return whether it did. A reader may briefly find it empty."""
    if isinstance(path, Remote):
        return store.create(path, data)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            write_synced(path, data)
        except FileExistsError:
            return False
        _sync_folder(path.parent)
    return True


def remove_file(location: Location) -> None:
    """Delete a file if it exists."""
    if isinstance(location, Remote):
        store.remove(location)
        return
    with writing(location), suppress(FileNotFoundError, NotADirectoryError):
        location.unlink()
        _sync_folder(location.parent)


def remove_emptied(folder: Location, files: Iterable[str]) -> None:
    """Remove the parent folders of these relative paths, and `folder` itself, if they are empty."""
    inner = {parent.as_posix() for file in files for parent in PurePosixPath(file).parents[:-1]}
    for emptied in (*(folder / name for name in sorted(inner, reverse=True)), folder):
        if isinstance(emptied, Remote):
            store.remove_if_empty(emptied)
        else:
            with suppress(OSError):  # it is not empty
                emptied.rmdir()


def move_folder(folder: Location, name: str, first: str) -> None:
    """Rename a folder to the unused sibling `name`. A store moves one file at a time, starting with `first`."""
    if isinstance(folder, Remote):
        for file in (files := sorted(files_below(folder), key=lambda file: file != first)):
            store.move(folder / file, folder.parent / name / file)
        remove_emptied(folder, files)
        return
    with writing(folder):
        folder.rename(folder.with_name(name))
        _sync_folder(folder.parent)


def partial_path(path: Path) -> Path:
    """Return the hidden name under which the folder `path` is built or deleted."""
    return path.with_name(f".{path.name}{PARTIAL}")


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
    """Delete a folder. It is renamed first, so that a kill cannot leave half of it under the old name."""
    with writing(path):
        abandon_folder(path)
        path.rename(partial_path(path))
        _sync_folder(path.parent)
        abandon_folder(path)


def remove_partial_folders(parent: Path) -> None:
    """Clear what a killed job left half built or half removed."""
    for folder in parent.glob(f".*{PARTIAL}"):
        shutil.rmtree(folder, ignore_errors=True)


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
