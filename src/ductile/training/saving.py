"""A job's checkpoints: writing each, by default while training goes on, and pruning once it is whole."""

import functools
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import Any

from ductile.checkpoint.save import save, save_in_background
from ductile.files.durable import Location, exists
from ductile.optim.optimizer import Optimizer
from ductile.parallel.window import Window
from ductile.state.background import background
from ductile.training.job import Job
from ductile.training.reporter import Reporter
from ductile.training.run_folder import RunFolder
from ductile.training.watchdog import Guard


class Saver:
    def __init__(
        self, job: Job, optimizer: Optimizer, window: Window, folder: RunFolder, reporter: Reporter, guard: Guard
    ) -> None:
        self._job, self._folder, self._reporter, self._guard = job, folder, reporter, guard
        self._state, self._group = (window.model, optimizer, window), window.model.group
        self._newest, self._at = job.checkpoint, time.monotonic()
        self._writing: tuple[int, Future[None]] | None = None
        self.durable_step = job.position.step
        """The steps that a whole checkpoint covers."""

    def due(self) -> bool:
        """By this rank's clock."""
        minutes = self._job.recipe.checkpoint.every_minutes
        return minutes is not None and time.monotonic() - self._at >= minutes * 60

    def busy(self) -> bool:
        return self._writing is not None and not self._writing[1].done()

    def save(self, step: int, extra: Mapping[str, Any], *, last: bool) -> None:
        """Collective. The last save has nothing to overlap with, so it needs no copy."""
        self.finish()
        self._at = time.monotonic()
        path = self._folder.history.path(step, self._state[2].totals.microbatches)
        if path == self._newest:
            return
        with self._group.together():
            if self._group.rank == 0:
                self._folder.sync()
                if exists(path):  # The survivors of an earlier job were late with it.
                    self._folder.history.set_aside(path, "superseded")
        options: dict[str, Any] = {"extra": extra, "attachments": self._job.description.files}
        options["adapters_only"] = self._job.recipe.lora is not None
        in_background = self._job.recipe.checkpoint.background and not last
        if in_background:
            written = save_in_background(path, *self._state, **options).result
        else:
            written = functools.partial(lambda saved: saved, save(path, *self._state, **options))
        self._newest, self._writing = path, (step, background(lambda: self._prune_after(written())))
        if not in_background:
            self.finish()
        self._at = time.monotonic()

    def finish(self) -> None:
        """Collective. Wait for the save that is being written. If it failed, all ranks raise."""
        if self._writing is None:
            return
        (step, future), self._writing = self._writing, None
        with self._guard.timing():
            wait([future])
        with self._group.together():
            future.result()
        self.durable_step = step
        self._reporter.say(f"Saved {self._newest}")

    def drain(self) -> None:
        """On the way out after another error: let a good save be completed."""
        if self._writing is not None:
            with self._guard.timing():
                wait([self._writing[1]])

    def _prune_after(self, _: Location) -> None:
        if self._group.rank == 0:
            self._folder.require_current()
            self._folder.history.prune(self._job.recipe.checkpoint.keep)
