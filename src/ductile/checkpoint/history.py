"""The checkpoints of a run folder."""

import itertools
import re
from pathlib import Path

from ductile.checkpoint.manifest import MANIFEST
from ductile.errors import InputError
from ductile.files.durable import PathLike, local_path, remove_folder, remove_partial_folders, writing

_NAME = re.compile(r"step-([0-9]+)-microbatch-([0-9]+)")


class History:
    """Names, finds and prunes the checkpoints in `run/checkpoints`. Call the methods that delete on one rank only."""

    def __init__(self, run: PathLike) -> None:
        self.folder = local_path(run) / "checkpoints"

    def path(self, step: int, microbatches: int = 0) -> Path:
        """Where to save after `step` whole steps and that many microbatches of the next."""
        return self.folder / f"step-{step:08d}-microbatch-{microbatches:04d}"

    def all(self) -> list[Path]:
        """Oldest first. A folder without its manifest is no checkpoint."""
        return [path for path in self._named() if (path / MANIFEST).is_file()]

    def newest(self) -> Path | None:
        return next(reversed(self.all()), None)

    def prune(self, keep: int) -> None:
        """Delete all but the newest `keep`. Call it after a save has returned, never before."""
        if keep < 1:
            raise InputError(f"at least one checkpoint must be kept, not {keep}")
        for path in self.all()[:-keep]:
            remove_folder(path)

    def tidy(self) -> None:
        """Delete what a killed job left unfinished, and free the names of folders that have lost their manifest."""
        remove_partial_folders(self.folder)
        for path in set(self._named()) - set(self.all()):
            names = (path.with_name(f"{path.name}.incomplete-{n}") for n in itertools.count(1))
            with writing(path):
                path.rename(next(name for name in names if not name.exists()))

    def _named(self) -> list[Path]:
        matches = ((_NAME.fullmatch(path.name), path) for path in self.folder.glob("step-*"))
        return [path for _, path in sorted(((int(m[1]), int(m[2])), path) for m, path in matches if m)]


def find_checkpoint(source: PathLike) -> Path:
    """`source` itself if it is a checkpoint, or the newest checkpoint of a run folder."""
    path = local_path(source)
    if not path.is_dir():
        raise InputError(f"{path} is not a folder" if path.exists() else f"{path} does not exist")
    if (path / MANIFEST).exists():
        return path
    if newest := History(path).newest():
        return newest
    raise InputError(f"{path} is not a checkpoint (it has no {MANIFEST}), nor a run folder that holds one")
