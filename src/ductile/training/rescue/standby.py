"""Handing the last finished step to a standby writer, before torchrun kills this rank.

torchrun kills its ranks 30 s after it has signalled them, and a round, a save or a rescue may take longer. So a rank
that is still running shortly after a signal copies its state to host memory, from a thread of its own, and starts a
process that holds the copy. The rank carries on. If it finishes, it ends the writer, which has then written nothing.
"""

import os
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from ductile.run.folder import RunFolder
from ductile.training.rescue.last_step import LastStep
from ductile.training.rescue.snapshot import free_memory, new_memory_file, write_snapshot
from ductile.training.rescue.writer import start_writer, warn
from ductile.training.signals import SignalPipe

DELAY_SECONDS = 3.0
"""A job that saves within this time of a signal makes no copy."""

_POLL_SECONDS = 0.05
_MEMORY_SHARE = 0.9  # of the free memory, for the copies of all of a host's ranks


class Overtaken(Exception):
    """An optimizer step began while the state was being read."""


class StepSource(Protocol):
    def readable_step(self) -> int | None:
        """The last finished step, if the state is still that step's."""

    def reading(self, step: int) -> AbstractContextManager[tuple[LastStep, Callable[[], None]]]:
        """Yield that step's live state, and a function that raises `Overtaken` once it has changed."""


class Standby:
    def __init__(self, source: StepSource, folder: RunFolder, rank: int, grace: float) -> None:
        """Create and close it in the main thread."""
        self._source, self._folder, self._rank, self._grace = source, folder, rank, grace
        self.begun = False
        """True once a hand-off is due. The ranks must then begin no step, so that all hand off the same one."""
        self._writer: subprocess.Popen[bytes] | None = None
        self._signals, self._dismissed, self._lock = SignalPipe(), threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._stand_by, name="ductile-standby", daemon=True)
        self._thread.start()

    def dismiss(self) -> None:
        """End the writer, and start no other. Any thread may call this."""
        self._dismissed.set()
        self._end_writer()

    def close(self) -> None:
        self.dismiss()
        self._thread.join()
        self._signals.close()

    def _stand_by(self) -> None:
        while not self._signals.received():
            if self._dismissed.wait(_POLL_SECONDS):
                return
        deadline = time.monotonic() + self._grace
        # All ranks of a host measure this before any of them copies.
        room = free_memory() * _MEMORY_SHARE / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._dismissed.wait(DELAY_SECONDS)
        self.begun, handed_off = True, None
        while not self._dismissed.is_set() and time.monotonic() < deadline:
            if (step := self._source.readable_step()) not in (None, handed_off):  # One may have been under way.
                try:
                    self._hand_off(step, room, deadline)
                    handed_off = step
                except Overtaken:
                    pass
                except OSError as error:
                    warn(f"rank {self._rank} has no standby writer, so it must save before torchrun kills it: {error}")
                    return
            self._dismissed.wait(_POLL_SECONDS)

    def _hand_off(self, step: int, room: float, deadline: float) -> None:
        self._end_writer()
        with self._source.reading(step) as (last, require_unchanged), new_memory_file() as snapshot:

            def require_wanted() -> None:
                require_unchanged()
                if self._dismissed.is_set():
                    raise Overtaken

            if (size := sum(tensor.nbytes for tensor in last.shard.tensors.values())) > room:
                raise OSError(f"its state takes {size / 1e9:.3g} GB, and it has {room / 1e9:.3g} GB of host memory")
            write_snapshot(snapshot, last, require_wanted)
            with self._lock:
                require_wanted()
                self._writer = start_writer(snapshot, self._folder.path, self._folder.job, self._rank, deadline)

    def _end_writer(self) -> None:
        with self._lock:
            writer, self._writer = self._writer, None
            if writer:
                writer.kill()
                writer.wait()
                self._folder.writers.forget(self._folder.job, self._rank, standby=True)
