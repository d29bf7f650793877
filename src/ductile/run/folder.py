"""A run's output folder, and the lock that lets one job at a time write to it.

Only rank 0 uses it, except when the ranks that survive a failure write a rescue checkpoint.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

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
)
from ductile.files.lines import read_lines, replace_lines
from ductile.files.lock import Claims, Lock
from ductile.recipe.keys import Recipe
from ductile.redaction import redact
from ductile.run.journal import EVENTS
from ductile.run.metrics import METRICS, Metrics
from ductile.run.writers import Writers

LOCK = ".lock"
JOBS = ".jobs"
FINISHED = ".finished"
RECIPE = "recipe.resolved.yaml"

Availability = Literal["claimed", "in use", "being saved"]


class RunFolder:
    """One job's access to a run folder.

    A local folder is protected by a file lock. An object store has no locks, and a host that loses its network may
    lose its lock. So each job also makes a numbered claim with its id, and stops if it finds a later claim.
    """

    def __init__(self, output: str, job: str = "") -> None:
        self.path = locate(output)
        self.history, self.metrics, self.writers = History(self.path), Metrics(self.path), Writers(self.path)
        self.job, self._claims = job, Claims(self.path / JOBS)
        self._lock = Lock(self.path / LOCK) if isinstance(self.path, Path) else None
        self._newest: Location | None = None  # the newest checkpoint, and the latest claim, before this job
        self._claim = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.metrics.close()
        if self._lock:
            self._lock.release()

    def claim(self, say: Callable[[str], None] = lambda line: None) -> None:
        """Raise if the folder cannot be used, and lock it if it already holds a run. Changes no part of the run.

        It first waits for any rescue checkpoint that is being written, and says so.
        """
        while (state := self.try_to_claim()) == "being saved":
            say(self.waiting_line(state))
            self.writers.wait()
        if state == "in use":
            raise self.in_use()

    def try_to_claim(self, *, patient: bool = False) -> Availability:
        """Like `claim`, but return at once if another job holds the lock or is writing a rescue checkpoint.

        With `patient`, first wait for an object store to come back from a short outage.
        """
        if patient:
            exists(self.path / JOBS)
        require_writable(self.path)
        if exists(self.path / MANIFEST):
            raise InputError(
                f"the output {self.path} is a checkpoint. Set checkpoint.resume_from to it, and choose a new output"
            )
        for name in (METRICS, EVENTS):
            if exists(self.path / name) and not exists(self.path / RECIPE) and not self.history.newest():
                raise InputError(f"{self.path} holds a {name} that is not of a Ductile run. Choose another output")
        in_use = self._lock and exists(self.path / LOCK) and not self._lock.acquire(wait=False)
        if self.writers.any_alive():
            return "being saved"
        if in_use:
            return "in use"
        self._claim, self._newest = self._claims.latest(), self.history.newest()
        return "claimed"

    def waiting_line(self, state: Availability) -> str:
        if state == "being saved":
            return f"Waiting for the previous job's last step to be written to {self.path}."
        return f"Waiting for the job that is using {self.path} to end."

    def begin(self, recipe: Recipe, step: int, damaged: Iterable[str]) -> Location | None:
        """Take the folder over for a job that starts after `step` finished steps.

        Damaged checkpoints are renamed, not deleted. If the folder has logs but no checkpoint, the logs move to a
        subfolder, whose path is returned.
        """
        # Another job may have started, saved and ended while this one was loading its model.
        if self._lock and not self._lock.acquire(wait=False):
            raise self.in_use()
        if self.history.newest() != self._newest or not self._claims.succeed(self._claim, self.job.encode()):
            raise self.in_use()
        for path in self.history.ever_whole():
            if str(path) in damaged:
                self.history.set_aside(path, "damaged")
        self.history.tidy()
        self.writers.clear()
        if exists(self.path / FINISHED):
            remove_file(self.path / FINISHED)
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
        if (latest := self._claims.latest()) and read_file(self._claims.path(latest)) != self.job.encode():
            raise DuctileError(f"another job has taken the run folder {self.path} over, so this one stops")

    def in_use(self) -> InputError:
        return InputError(f"another job is using the run folder {self.path}")
