"""A run's output folder, and the lock that lets one job at a time write to it.

Only rank 0 uses it, except when the ranks that survive a failure write a rescue checkpoint.
"""

import fcntl
import itertools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import yaml

from ductile.checkpoint.history import History
from ductile.checkpoint.manifest import MANIFEST
from ductile.errors import DuctileError, InputError, StorageError
from ductile.files.durable import (
    Location,
    exists,
    locate,
    read_file,
    remove_file,
    replace_file,
    require_writable,
    writing,
)
from ductile.files.lines import read_lines, replace_lines
from ductile.recipe.keys import Recipe
from ductile.redaction import redact
from ductile.run.journal import EVENTS
from ductile.run.metrics import METRICS, Metrics

LOCK = ".lock"
JOB = ".job"
RECIPE = "recipe.resolved.yaml"


class RunFolder:
    """One job's access to a run folder.

    A local folder is protected by a file lock. An object store has no locks, and a host that loses its network may
    lose its lock. So each job also writes its id into the folder, and stops if it later finds another job's id there.
    """

    def __init__(self, output: str, job: str = "") -> None:
        self.path = locate(output)
        self.history, self.metrics = History(self.path), Metrics(self.path)
        self._job = job.encode()
        self._lock: IO[bytes] | None = None
        self._newest: Location | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.metrics.close()
        if self._lock:
            self._lock.close()

    def claim(self) -> None:
        """Raise if the folder cannot be used, and lock it if it already holds a run. Writes nothing."""
        if not self.try_to_claim():
            raise self.in_use()

    def try_to_claim(self, *, patient: bool = False) -> bool:
        """Like `claim`, but return False if another job holds the lock.

        With `patient`, first wait for an object store to come back from a short outage.
        """
        if patient:
            exists(self.path / JOB)
        require_writable(self.path)
        if exists(self.path / MANIFEST):
            raise InputError(
                f"the output {self.path} is a checkpoint. Set checkpoint.resume_from to it, and choose a new output"
            )
        self._newest = self.history.newest()
        for name in (METRICS, EVENTS):
            if exists(self.path / name) and not exists(self.path / RECIPE) and not self._newest:
                raise InputError(f"{self.path} holds a {name} that is not of a Ductile run. Choose another output")
        return self._take_lock() if exists(self.path / LOCK) else True

    def begin(self, recipe: Recipe, step: int, damaged: Iterable[str]) -> Location | None:
        """Take the folder over for a job that starts after `step` finished steps.

        Damaged checkpoints are renamed, not deleted. If the folder has logs but no checkpoint, the logs move to a
        subfolder, whose path is returned.
        """
        # Another job may have started, saved and ended while this one was loading its model.
        if not self._lock and (not self._take_lock() or self.history.newest() != self._newest):
            raise self.in_use()
        replace_file(self.path / JOB, self._job)
        for path in self.history.ever_whole():
            if str(path) in damaged:
                self.history.set_aside(path, "damaged")
        self.history.tidy()
        earlier = None if self.history.newest() else self._set_records_aside()
        replace_file(self.path / RECIPE, yaml.safe_dump(recipe.shown(), sort_keys=False).encode())
        self.metrics.resume(step)
        return earlier

    def _set_records_aside(self) -> Location | None:
        """Move the logs into a new `earlier-N` subfolder, which `ductile report` can read, and return its path."""
        if not any(read_lines(self.path / METRICS)):
            return None
        earlier = next(path for n in itertools.count(1) if not exists(path := self.path / f"earlier-{n}"))
        recipe = (read_file(self.path / RECIPE) or b"").decode(errors="replace")
        replace_file(earlier / RECIPE, redact(recipe).encode())
        for name in (EVENTS, METRICS):
            replace_lines(earlier / name, read_lines(self.path / name))
        remove_file(self.path / METRICS)
        return earlier

    def log(self, metrics: Mapping[str, Any]) -> None:
        self.metrics.log(metrics)
        if self.metrics.upload_due():
            with suppress(StorageError):  # This upload is for monitoring. Only the one before a save must succeed.
                self.sync()

    def sync(self) -> None:
        self.require_current()
        self.metrics.sync()

    def require_current(self) -> None:
        """Raise if a later job has taken the folder over."""
        if read_file(self.path / JOB) not in (self._job, None):
            raise DuctileError(f"another job has taken the run folder {self.path} over, so this one stops")

    def in_use(self) -> InputError:
        return InputError(f"another job is using the run folder {self.path}")

    def _take_lock(self) -> bool:
        """Return False if another job holds the lock. The OS releases it when a process dies, so it is never stale."""
        if not isinstance(self.path, Path):
            return True
        with writing(path := self.path / LOCK):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = path.open("ab")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.close()
                return False
        self._lock = lock
        return True
