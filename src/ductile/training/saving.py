"""A job's checkpoints: writing each, by default while training goes on, and pruning once it is whole."""

import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import Any

from ductile.checkpoint.manifest import MANIFEST
from ductile.checkpoint.save import save, save_in_background
from ductile.errors import DuctileError, StorageError
from ductile.files.durable import Location, exists
from ductile.optim.optimizer import Optimizer
from ductile.parallel.window import Window
from ductile.run.folder import RunFolder
from ductile.state.background import background
from ductile.training.callbacks.reporter import Reporter
from ductile.training.job import Job
from ductile.training.watchdog import Guard


class Saver:
    def __init__(
        self, job: Job, optimizer: Optimizer, window: Window, folder: RunFolder, reporter: Reporter, guard: Guard
    ) -> None:
        self._job, self._folder, self._reporter, self._guard = job, folder, reporter, guard
        self._state, self._group = (window.model, optimizer, window), window.model.group
        self._newest, self._at = job.checkpoint, time.monotonic()
        self._writing: tuple[int, Future[str | None]] | None = None
        self.durable_step = job.position.step
        """The steps that a whole checkpoint covers."""
        self.failed = False
        """A background save has failed, so another is owed, and if that fails too the job ends."""

    def due(self) -> bool:
        """By this rank's clock."""
        minutes = self._job.recipe.checkpoint.every_minutes
        return minutes is not None and time.monotonic() - self._at >= minutes * 60

    def busy(self) -> bool:
        return self._writing is not None and not self._writing[1].done()

    def save(self, step: int, extra: Mapping[str, Any], *, last: bool) -> None:
        """Collective. The last save has nothing to overlap with, so it needs no copy."""
        self.finish()
        path = self._folder.history.path(step, self._state[2].totals.microbatches)
        if path != self._newest:
            with self._guard.timing():
                self._write(path, step, extra, self._job.recipe.checkpoint.background and not (last or self.failed))
        self._at = time.monotonic()

    def _write(self, path: Location, step: int, extra: Mapping[str, Any], in_background: bool) -> None:
        with self._group.together():
            if self._group.rank == 0:
                self._folder.sync()
                if exists(path / MANIFEST):  # It was committed although its save seemed to fail, or by an earlier job.
                    self._folder.history.set_aside(path, "superseded")
        options: dict[str, Any] = {"extra": extra, "attachments": self._job.description.files}
        options |= {"adapters_only": self._job.recipe.lora is not None, "before_commit": self._folder.require_current}
        if in_background:
            written = save_in_background(path, *self._state, **options)
            self._newest, self._writing = path, (step, background(lambda: self._prune(written.result())))
        else:
            self._newest = save(path, *self._state, **options)
            self._announce(step, self._prune(path))

    def finish(self) -> None:
        """Collective. Wait for the save that is being written."""
        if self._writing is None:
            return
        self.drain()
        (step, future), self._writing = self._writing, None
        try:
            with self._group.together():
                trouble = future.result()
        except StorageError as error:
            self._newest, self.failed = None, True
            self._reporter.warn(f"{error}. Training waits while the save is tried once more")
        else:
            self._announce(step, trouble)

    def drain(self) -> None:
        """Also on the way out after another error, to let a good save be completed."""
        if self._writing is not None:
            with self._guard.timing():
                wait([self._writing[1]])

    def _announce(self, step: int, trouble: str | None) -> None:
        self.durable_step, self.failed = step, False
        self._reporter.say(f"Saved {self._newest}")
        if trouble:
            self._reporter.warn(f"older checkpoints were not pruned: {trouble}")

    def _prune(self, saved: Location) -> str | None:
        """What went wrong. A checkpoint too many is no reason to stop."""
        try:
            if self._group.rank == 0:
                self._folder.require_current()
                about = self._job.about
                self._folder.history.prune(about.recipe.checkpoint.keep, saved, spare={*about.kept, *about.finals})
        except DuctileError as error:
            return str(error)
        return None
