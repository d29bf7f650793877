"""A run folder, and which job may write to it. Only rank 0 does, unless survivors have a step to rescue."""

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
    """A local folder is locked. An object store has no locks, and a host that was cut off may have lost its own; so a
    job also leaves its name in the folder, and one that finds another's there writes no more."""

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
        """Refuse a folder that cannot be used, and lock it if it is a run's already. Writes nothing."""
        if not self.try_to_claim():
            raise self.in_use()

    def try_to_claim(self, *, patient: bool = False) -> bool:
        """As `claim`, but False if another job has it. `patient` sits out a short outage of the store."""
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
        """Start writing, after `step` finished steps. Damaged checkpoints are moved out of the way, and kept.

        So are the records of steps that have no checkpoint here. Returns where those went, if there were any.
        """
        # A whole job may have come and gone while this one was loading.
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
        """Into a folder that `ductile report` can draw."""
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
            with suppress(StorageError):  # This copy is only for watching. The one before a checkpoint must succeed.
                self.sync()

    def sync(self) -> None:
        self.require_current()
        self.metrics.sync()

    def require_current(self) -> None:
        if read_file(self.path / JOB) not in (self._job, None):
            raise DuctileError(f"another job has taken the run folder {self.path} over, so this one stops")

    def in_use(self) -> InputError:
        return InputError(f"another job is using the run folder {self.path}")

    def _take_lock(self) -> bool:
        """The system drops it when this process dies, so there is never a stale one to remove."""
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
