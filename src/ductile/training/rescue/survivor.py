"""A rank's part in rescue checkpoints: remembering the last finished step, and saving it after a fault."""

import json
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ductile.checkpoint.rescue import Rescue
from ductile.errors import DuctileError
from ductile.files.durable import exists
from ductile.optim.optimizer import Optimizer
from ductile.parallel.window import Window
from ductile.run.folder import RunFolder
from ductile.run.resume import About, Position, to_extra
from ductile.training.job import Job
from ductile.training.rescue.last_step import LastStep
from ductile.training.rescue.standby import Overtaken, Standby
from ductile.training.watchdog import Guard, is_fault
from ductile.transport.device import synchronize

# How long to wait for an optimizer step in progress. An intact replica finishes it, and one that lost a rank may not.
_UPDATE_SECONDS = 15


@dataclass(frozen=True)
class _Step:
    """A finished step, with all that its checkpoint needs apart from the tensors."""

    position: Position
    about: About
    mark: int  # `Rescue.mark()` after the step. It changes just before the tensors change again.
    metrics: Mapping[str, Any]
    earlier: tuple[tuple[int, bytes], ...]  # each step since the last whole checkpoint, with its metrics compressed

    def lines(self) -> list[dict[str, Any]]:
        return [*(json.loads(zlib.decompress(line)) for _, line in self.earlier), dict(self.metrics)]


class Survivor:
    """It acts in a job with replicas, whose survivors hold a whole copy, and in any job that torchrun may kill."""

    def __init__(self, job: Job, optimizer: Optimizer, window: Window, folder: RunFolder) -> None:
        self._job, self._state, self._folder = job, (optimizer, window), folder
        self._group, self._replicas = window.model.group, window.model.grid.replicas
        self._rescue: Rescue | None = None
        self._standby: Standby | None = None
        self._under_torchrun, self._grace = False, 0.0
        self._step: _Step | None = None  # never changed in place, since other threads read it

    @property
    def active(self) -> bool:
        return self._rescue is not None

    @contextmanager
    def protecting(self, guard: Guard, grace: float) -> Iterator[None]:
        """Collective. Rescue the last finished step if the block fails, or if torchrun kills the rank inside it."""
        self._grace = grace
        self._under_torchrun = guard.rescues and any(self._group.gather("TORCHELASTIC_RUN_ID" in os.environ))
        if self._under_torchrun or (guard.rescues and self._replicas > 1):
            files, lora = self._job.description.files, self._job.recipe.lora
            self._rescue = Rescue(*self._state, files, adapters_only=lora is not None)
            guard.arm(self._write)
        if self._under_torchrun and threading.current_thread() is threading.main_thread():
            self._standby = Standby(self, self._folder, self._group.rank, grace)
        try:
            with guard.handling_faults():
                yield
        except Exception as error:  # A fault gets here only in a caller's process, which no watchdog ends.
            if self.active and is_fault(error) and (sentence := self._write(at_rest=True)):
                error.add_note(sentence)
            raise
        finally:
            if self._standby:
                self._standby.close()

    def may_step(self) -> bool:
        """Collective. False once any rank is handing its last step off to a standby writer."""
        return not self._under_torchrun or not any(self._group.gather(bool(self._standby and self._standby.begun)))

    def finished(self, position: Position, about: About, metrics: Mapping[str, Any], durable_step: int) -> None:
        """Record a step as soon as all its changes to the state are made. The caller may still add to `metrics`."""
        assert self._rescue
        synchronize(self._group.device)  # A rescue reads on another stream, and the routers' biases have just moved.
        earlier = []
        if last := self._step:
            earlier = [*last.earlier, (last.position.step, zlib.compress(json.dumps(last.metrics).encode(), 1))]
        unsaved = tuple(line for line in earlier if line[0] > durable_step)
        self._step = _Step(position, about, self._rescue.mark(), metrics, unsaved)

    def readable_step(self) -> int | None:
        """The last finished step, if the state is still that step's."""
        step = self._step
        return step.position.step if step and self._rescue and step.mark == self._rescue.mark() else None

    @contextmanager
    def reading(self, step: int) -> Iterator[tuple[LastStep, Callable[[], None]]]:
        """Yield that step's live state, and a function that raises `Overtaken` once it has changed."""
        record, rescue = self._step, self._rescue
        assert record and rescue

        def require_unchanged() -> None:
            if record.position.step != step or self.readable_step() != step:
                raise Overtaken

        with rescue.reading(to_extra(record.position, record.about)) as shard:
            require_unchanged()
            yield LastStep(step, self._group.rank, shard, record.lines()), require_unchanged

    def _write(self, at_rest: bool) -> str | None:
        """Save this rank's pieces of the last finished step, without collectives, and return a sentence for the user.

        `at_rest` says that the main thread has stopped.
        """
        folder = self._folder
        try:
            if self._replicas == 1 and not self._others_have_handed_off():  # Then a dead rank's pieces are lost.
                return None
            with folder.writers.announcing(folder.job, self._group.rank, standby=False):
                return self._write_when_readable(0 if at_rest else _UPDATE_SECONDS)
        except DuctileError as error:
            return f"The last step could not be saved: {error}"
        finally:
            if self._standby:
                self._standby.dismiss()

    def _others_have_handed_off(self) -> bool:
        folder, step = self._folder, self._step.position.step if self._step else 0
        return folder.writers.any_alive() or exists(folder.history.rescue_path(step, folder.job))

    def _write_when_readable(self, patience: float) -> str | None:
        assert self._rescue
        started = time.monotonic()
        while True:
            if (step := self.readable_step()) is not None:
                with suppress(Overtaken), self.reading(step) as (last, require_unchanged):
                    committed = last.write(self._folder, started + self._grace, require_unchanged)
                    require_unchanged()
                    return f"The survivors saved step {step}" if committed else None
            elif time.monotonic() > started + patience or (self._step is None and not self._rescue.mark()):
                return None
            time.sleep(0.05)
