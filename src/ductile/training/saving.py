"""Saving a job's checkpoints, asynchronously by default, and pruning older ones after each commit."""

import time
from concurrent.futures import Future, wait
from typing import Any

from ductile.checkpoint.manifest import MANIFEST
from ductile.checkpoint.save import save, save_in_background
from ductile.errors import DuctileError, StorageError
from ductile.files.durable import Location, exists
from ductile.optim.optimizer import Optimizer
from ductile.parallel.window import Window
from ductile.run.folder import RunFolder
from ductile.run.resume import About, Position, to_extra
from ductile.state.background import background
from ductile.training.callbacks.hooks import Callbacks
from ductile.training.callbacks.reporter import Reporter
from ductile.training.job import Job
from ductile.training.watchdog import Guard


class Saver:
    """Writes one checkpoint at a time. A new save first waits for the previous one."""

    def __init__(
        self,
        job: Job,
        optimizer: Optimizer,
        window: Window,
        folder: RunFolder,
        reporter: Reporter,
        guard: Guard,
        callbacks: Callbacks,
    ) -> None:
        self._callbacks = callbacks
        self._job, self._folder, self._reporter, self._guard = job, folder, reporter, guard
        self._state, self._group = (window.model, optimizer, window), window.model.group
        self.newest, self._at = job.checkpoint, time.monotonic()
        self._writing: tuple[int, Future[str | None]] | None = None
        self.durable_step = job.position.step
        """The step of the newest committed checkpoint."""
        self.failed = False
        """True after a background save has failed. The next save then blocks, and its failure ends the job."""

    def due(self) -> bool:
        """Whether `checkpoint.every_minutes` has passed since the last save, by this rank's clock."""
        minutes = self._job.recipe.checkpoint.every_minutes
        return minutes is not None and time.monotonic() - self._at >= minutes * 60

    def busy(self) -> bool:
        """Whether this rank's background save is still running."""
        return self._writing is not None and not self._writing[1].done()

    def path(self, step: int) -> Location:
        """Return the checkpoint's path for that step and the microbatches that the open window has."""
        return self._folder.history.path(step, self._state[2].totals.microbatches)

    def save(self, position: Position, about: About, *, blocking: bool) -> None:
        """Collective. Save, unless this position is saved already. A `blocking` save makes no copy of the state."""
        self.finish()
        if (path := self.path(position.step)) != self.newest:
            with self._guard.timing():
                self._write(path, position, about, about.recipe.checkpoint.background and not (blocking or self.failed))
        self._at = time.monotonic()

    def _write(self, path: Location, position: Position, about: About, in_background: bool) -> None:
        step, extra = position.step, to_extra(position, about)
        with self._group.together():
            if self._group.rank == 0:
                self._folder.sync()
                if exists(path / MANIFEST):  # It was committed although its save seemed to fail, or by an earlier job.
                    self._folder.history.set_aside(path, "superseded")
        options: dict[str, Any] = {"extra": extra, "attachments": self._job.description.files}
        options |= {"adapters_only": self._job.recipe.lora is not None, "before_commit": self._folder.require_current}
        if in_background:
            written = save_in_background(path, *self._state, **options)
            self.newest, self._writing = path, (step, background(lambda: self._prune(written.result(), about)))
        else:
            self.newest = save(path, *self._state, **options)
            self._announce(step, self._prune(path, about))

    def finish(self) -> None:
        """Collective. Wait for the background save, and report its result."""
        if self._writing is None:
            return
        self.drain()
        (step, future), self._writing = self._writing, None
        try:
            with self._group.together():
                trouble = future.result()
        except StorageError as error:
            self.newest, self.failed = None, True
            self._reporter.warn(f"{error}. Training waits while the save is tried once more")
        else:
            self._announce(step, trouble)

    def drain(self) -> None:
        """Wait for the background save without communicating, so that it can commit even after an error."""
        if self._writing is not None:
            with self._guard.timing():
                wait([self._writing[1]])

    def _announce(self, step: int, trouble: str | None) -> None:
        self.durable_step, self.failed = step, False
        self._reporter.say(f"Saved {self.newest}")
        if trouble:
            self._reporter.warn(f"older checkpoints were not pruned: {trouble}")
        self._callbacks.call("on_save", self.newest)

    def _prune(self, saved: Location, about: About) -> str | None:
        """Delete old checkpoints. Returns the error message if that fails, which does not stop training."""
        try:
            if self._group.rank == 0:
                self._folder.require_current()
                settings, best = about.recipe.checkpoint, about.evaluations.best_for(about.recipe)
                spare = {*about.kept, *about.finals, *([best.checkpoint] if best and settings.keep_best else [])}
                self._folder.history.prune(settings.keep, saved, spare=spare)
        except DuctileError as error:
            return str(error)
        return None
