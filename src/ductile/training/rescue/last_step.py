"""Writing a rank's part of the last finished step into the run folder, from the rank or from its standby writer."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ductile.checkpoint.manifest import shard_name
from ductile.checkpoint.rescue import RescuedShard
from ductile.errors import DuctileError
from ductile.files.durable import exists
from ductile.run.folder import RunFolder

_WRITERS = 2  # Each file has this many writers. A hundred would swamp the storage, and a single one might die too.
_POLL_SECONDS = 1.0


@dataclass(frozen=True, eq=False)
class LastStep:
    step: int
    rank: int  # in the job
    shard: RescuedShard
    metrics: list[dict[str, Any]]  # the lines since the last whole checkpoint

    def write(self, folder: RunFolder, deadline: float, require_unchanged: Callable[[], None] = lambda: None) -> bool:
        """Return whether this call completed the checkpoint. The caller must have a heartbeat in `folder.writers`.

        The checkpoint's folder is named after this job, so nothing here can replace a later job's files.
        """
        path = folder.history.rescue_path(self.step, folder.job)

        def before_rename() -> None:
            require_unchanged()
            folder.require_current()

        def before_commit() -> None:
            folder.require_current()
            folder.metrics.rescue(self.metrics, self.step)

        try:
            while not self._is_saved(folder):
                folder.require_current()
                if exists(path / shard_name(self.shard.rank)):
                    return self.shard.commit(path, before_commit)
                if not self._has_enough_writers(folder):
                    self.shard.write(path, before_rename)
                    return self.shard.commit(path, before_commit)
                if time.monotonic() > deadline:
                    break
        except DuctileError:
            if not self._is_saved(folder):  # Otherwise another writer has finished first, and removed this one's file.
                raise
        return False

    def _is_saved(self, folder: RunFolder) -> bool:
        newest = folder.history.newest()
        return newest is not None and newest.name >= folder.history.path(self.step).name

    def _has_enough_writers(self, folder: RunFolder) -> bool:
        """Whether ranks of earlier replicas are writing the same file. If they die, this rank takes over."""
        earlier = range(self.shard.rank, self.rank, self.shard.manifest.ranks)
        if len(earlier) < _WRITERS:
            return False
        time.sleep(_POLL_SECONDS)  # also so that their first heartbeats can appear
        return len([*itertools.islice(folder.writers.alive_among(folder.job, earlier), _WRITERS)]) == _WRITERS
