"""The checkpoints of a run folder."""

import itertools
import re
from collections.abc import Collection, Iterable
from pathlib import Path

import xxhash

from ductile.checkpoint.manifest import MANIFEST, contents_of, read_manifest, shard_name
from ductile.errors import DamagedError, InputError
from ductile.files import draft
from ductile.files.durable import exists, move_folder, names_in, remove_partial_folders
from ductile.files.location import Location, PathLike, locate

_NAME = re.compile(r"step-([0-9]+)-microbatch-([0-9]+)((?:-[0-9a-f]{8})?-rescued)?")


class History:
    """Names, finds and prunes the checkpoints in `run/checkpoints`. Call the methods that delete on one rank only."""

    def __init__(self, run: PathLike) -> None:
        self.folder = locate(run) / "checkpoints"

    def path(self, step: int, microbatches: int = 0) -> Location:
        """Where to save after `step` whole steps and that many microbatches of the next."""
        return self.folder / f"step-{step:08d}-microbatch-{microbatches:04d}"

    def rescue_path(self, step: int, job: str) -> Location:
        """Where that job's surviving ranks write. No other job writes there, nor does a save of the same step."""
        return self.folder / f"{self.path(step).name}-{xxhash.xxh32_hexdigest(job.encode())}-rescued"

    def all(self) -> list[Location]:
        """The checkpoints, oldest first. A folder without its manifest is not a checkpoint."""
        return [path for path in self._named() if exists(path / MANIFEST)]

    def newest(self) -> Location | None:
        return next((path for path in reversed(self._named()) if exists(path / MANIFEST)), None)

    def ever_whole(self) -> list[Location]:
        """Like `all`, but including folders that were complete once and have lost their manifest."""
        return [
            path
            for path in self._named()
            if exists(path / MANIFEST) or (exists(path / shard_name(0)) and not draft.unfinished(path))
        ]

    def prune(self, keep: int, saved: Location | None = None, *, spare: Collection[str] = ()) -> None:
        """Delete all but the newest `keep`, and those named in `spare`. Call it after a save has returned.

        Checkpoints beyond the one that was just `saved` are another job's, and do not count. Files that a checkpoint's
        manifest does not account for stay where they are.
        """
        if keep < 1:
            raise InputError(f"at least one checkpoint must be kept, not {keep}")
        paths = self.all()
        for path in paths[: paths.index(saved) + 1 if saved in paths else None][:-keep]:
            if path.name in spare or _is_link(path):
                continue
            try:
                attachments = read_manifest(path).attachments
            except DamagedError:  # Without a manifest, nothing says which files are ours.
                self.set_aside(path, "damaged")
            except InputError:  # A later release wrote it.
                continue
            else:
                draft.remove_own(path, contents_of(attachments))

    def tidy(self) -> None:
        """Delete what a killed job left unfinished, and free the names of folders that have lost their manifest."""
        if isinstance(self.folder, Path):
            remove_partial_folders(self.folder)
        for path in self._named():
            if exists(path / MANIFEST):
                continue
            if not _is_link(path) and (left := draft.unfinished(path)):
                draft.remove_own(path, left)
            if exists(path) or _is_link(path):
                self.set_aside(path, "incomplete")

    def set_aside(self, path: PathLike, label: str) -> Location:
        """Move a checkpoint's folder to `NAME.<label>-<n>`, where nothing resumes from it or deletes it."""
        folder = locate(path)
        taken = set(names_in(folder.parent))
        name = next(name for n in itertools.count(1) if (name := f"{folder.name}.{label}-{n}") not in taken)
        if not isinstance(folder, Path):
            mark_finished(folder)  # Otherwise `tidy` would delete what a kill leaves half moved.
        move_folder(folder, name, first=MANIFEST)
        return folder.parent / name

    def _named(self) -> list[Location]:
        matches = filter(None, map(_NAME.fullmatch, names_in(self.folder)))
        return [self.folder / match[0] for match in sorted(matches, key=lambda m: (int(m[1]), int(m[2]), not m[3]))]


def mark_unfinished(folder: PathLike, attachments: Iterable[str] | None = None) -> None:
    """Say that a checkpoint is being written here, so that `History.tidy` deletes it if it gets no manifest.

    That covers its shard files and the named attachments, by default all. Any number of processes may do it at once.
    """
    draft.mark(locate(folder), contents_of(attachments))


def mark_finished(folder: PathLike) -> None:
    draft.unmark(locate(folder))


def find_checkpoint(source: PathLike) -> Location:
    """`source` itself if it is a checkpoint, or the newest checkpoint of a run folder."""
    path = locate(source)
    if exists(path / MANIFEST):
        return path
    if newest := History(path).newest():
        return newest
    if not exists(path):
        raise InputError(f"{path} does not exist")
    if isinstance(path, Path) and not path.is_dir():
        raise InputError(f"{path} is not a folder")
    raise InputError(f"{path} is not a checkpoint (it has no {MANIFEST}), nor a run folder that holds one")


def _is_link(path: Location) -> bool:
    """Ductile creates no symbolic links, so whatever one points to belongs to someone else."""
    return isinstance(path, Path) and path.is_symlink()
