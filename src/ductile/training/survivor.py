"""Rescue checkpoints: with replicas, the surviving ranks save the last finished step after others have died."""

import json
import time
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ductile.checkpoint.rescue import Rescue
from ductile.errors import DuctileError
from ductile.optim.optimizer import Optimizer
from ductile.parallel.window import Window
from ductile.run.evaluations import Evaluations
from ductile.run.folder import RunFolder
from ductile.run.resume import Position, to_extra
from ductile.training.job import Job

# How long to wait for an optimizer step in progress. An intact replica finishes it, and one that lost a rank may not.
_UPDATE_SECONDS = 15


@dataclass(frozen=True)
class _Step:
    """A finished step, with all that its checkpoint needs apart from the tensors."""

    position: Position
    evaluations: Evaluations
    mark: int  # `Rescue.mark()` after the step. It changes just before the tensors change again.
    metrics: Mapping[str, Any]
    earlier: tuple[tuple[int, bytes], ...]  # each step since the last whole checkpoint, with its metrics compressed

    def lines(self) -> Iterator[Mapping[str, Any]]:
        yield from (json.loads(zlib.decompress(line)) for _, line in self.earlier)
        yield dict(self.metrics)


class Survivor:
    def __init__(self, job: Job, optimizer: Optimizer, window: Window, folder: RunFolder) -> None:
        """Collective."""
        self._job, self._folder = job, folder
        self._rescue = Rescue(optimizer, window, job.description.files, adapters_only=job.recipe.lora is not None)
        self._step: _Step | None = None  # never changed in place, since another thread reads it

    def finished(
        self, position: Position, evaluations: Evaluations, metrics: Mapping[str, Any], durable_step: int
    ) -> None:
        """Record a step as soon as all its changes to the state are made. The caller may still add to `metrics`."""
        earlier = []
        if last := self._step:
            earlier = [*last.earlier, (last.position.step, zlib.compress(json.dumps(last.metrics).encode(), 1))]
        unsaved = tuple(line for line in earlier if line[0] > durable_step)
        self._step = _Step(position, evaluations, self._rescue.mark(), metrics, unsaved)

    def write(self, at_rest: bool) -> str | None:
        """Save this rank's pieces of the last finished step, and return a sentence for the user.

        It runs in the watchdog's thread, without collectives. `at_rest` says that the main thread has stopped.
        """
        deadline = time.monotonic() + (0 if at_rest else _UPDATE_SECONDS)
        try:
            while True:
                step = self._step
                if step is not None and step.mark == self._rescue.mark():
                    committed = self._write(step)
                    if step.mark == self._rescue.mark():
                        return f"The survivors saved step {step.position.step}" if committed else None
                elif time.monotonic() > deadline or (step is None and not self._rescue.mark()):
                    return None
                time.sleep(0.05)
        except DuctileError as error:
            return f"The last step could not be saved: {error}"

    def _write(self, step: _Step) -> bool:
        folder, number = self._folder, step.position.step
        folder.require_current()
        newest = folder.history.newest()
        if newest is not None and newest.name >= folder.history.path(number).name:
            return False

        def before_commit() -> None:
            folder.require_current()
            folder.metrics.rescue(step.lines(), number)

        extra = to_extra(step.position, replace(self._job.about, seconds=0.0, evaluations=step.evaluations))
        return self._rescue.write(folder.history.rescue_path(number), step.mark, extra, before_commit)
