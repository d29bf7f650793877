"""Ending a rank whose job cannot go on. It works from threads of its own, as the main one may be blocked for good.

It acts when the main thread has failed, when it has waited too long, when a GPU rank has lost another, or when another
rank calls the roll. The rank then answers the roll call, writes out what can be rescued, and ends. It also ends a rank
whose grace has run out.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import torch.distributed

from ductile import transport
from ductile.data.source import one_line
from ductile.errors import RankError
from ductile.redaction import redact
from ductile.training.outcome import Outcome
from ductile.training.signals import SignalPipe
from ductile.transport import device, roll_call
from ductile.transport.group import Group
from ductile.transport.interface import NoConnection
from ductile.transport.lifeline import Lifeline
from ductile.transport.meeting import Meeting
from ductile.transport.roll_call import NO_STORE, Blame, RollCall, RollEntry
from ductile.transport.stream_waits import a_stream_is_waiting, following_stream
from ductile.transport.waits import waits, waits_for_ranks

_TICK_SECONDS, _LISTEN_SECONDS = 0.1, 0.5
_PARTING_SECONDS = 2  # Ranks that end on the same error do not close their lifelines at the same moment.
_DRIVER_SECONDS = 1
_COLLECTIVE_CODE = Path(transport.__file__).parent, Path(torch.distributed.__file__).parent


class Guard:
    """What the loop knows of a watchdog. This one does nothing, which suits a rank that no launcher started."""

    since: float | None = None

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Around work that is given no longer than a collective. Storage can hang, and so can a GPU."""
        outer, self.since = self.since, time.monotonic()
        try:
            yield
        finally:
            self.since = outer and time.monotonic()

    def arm(self, rescue: Callable[[bool], str | None]) -> None:
        """`rescue(at_rest)` is told whether the main thread has stopped, and returns a sentence for the user."""


class Watchdog(Guard):
    def __init__(
        self,
        meeting: Meeting,
        *,
        timeout: float,
        grace: float,
        leave: Callable[[Outcome], NoReturn],
        note: Callable[[str], None],
    ) -> None:
        """`leave` ends the process. `note` tells the launcher of a "signal", or of a "rescue" to wait for."""
        self._meeting, self._timeout, self._grace, self._leave, self._note = meeting, timeout, grace, leave, note
        self._roll_call, self._signals = RollCall(meeting), SignalPipe()
        self._rescue: Callable[[bool], str | None] | None = None
        self._error: Exception | None = None
        self._verdict: Blame | None = None
        self._gpu: tuple[Group, Lifeline] | None = None
        self.outcome: Outcome | None = None
        """Set once the rank knows how it ends, in case leaving its process group hangs."""
        self._alarm, self._closed = threading.Event(), threading.Event()
        self._listener = _start(self._listen)
        self._watcher = _start(self._watch)

    def arm(self, rescue: Callable[[bool], str | None]) -> None:
        self._rescue = rescue
        self._note("rescue")

    @contextmanager
    def watching_gpu(self, group: Group) -> Iterator[None]:
        """Collective. On a CPU, a collective blocks the host and raises if a rank dies. On a GPU it does neither."""
        if group.device.type == "cpu" or group.world == 1:
            yield
            return
        with closing(Lifeline(group)) as lifeline, following_stream(group.device):
            self._gpu = group, lifeline
            try:
                yield
                group.gather(None)  # so that no rank takes another's normal end for a death
            finally:
                self._gpu = None

    def fail(self, error: Exception) -> None:
        """From the main thread, which never comes back."""
        if not _is_lost_contact(error) and not isinstance(error, NoConnection):
            print(redact("".join(traceback.format_exception(error))), end="", file=sys.stderr)
        self._error = error
        self._alarm.set()
        threading.Event().wait()

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()
        self._signals.close()

    def _listen(self) -> None:
        with suppress(RuntimeError):  # Ranks can still train and save without their launcher's store.
            while not self._alarm.wait(_LISTEN_SECONDS):
                if self._closed.is_set():
                    return
                if self._roll_call.called():
                    self._alarm.set()
            self._verdict = self._roll_call.hold(self._answer())

    def _watch(self) -> None:
        last_chance = None
        while not self._closed.wait(_TICK_SECONDS):
            if self._signals.received() and last_chance is None:
                last_chance = time.monotonic() + self._grace
                self._note("signal")
            if self._alarm.is_set() or self._waited() > self._timeout or self._gpu_has_lost_contact():
                self._end(last_chance or time.monotonic() + self._grace)
            if last_chance and time.monotonic() > last_chance:
                self._leave(Outcome(1, out_of_grace(self._grace)))

    def _waited(self) -> float:
        since = self.since
        return max(waits().get(threading.main_thread().ident or 0, 0.0), time.monotonic() - since if since else 0.0)

    def _gpu_has_lost_contact(self) -> bool:
        if (watched := self._gpu) is None:
            return False
        group, lifeline = watched
        lost_at = lifeline.lost_at
        return group.has_failed() or (lost_at is not None and time.monotonic() > lost_at + _PARTING_SECONDS)

    def _answer(self) -> RollEntry:
        rank, error = self._meeting.rank, self._error
        if isinstance(error, NoConnection):
            return RollEntry(rank, "failed", f"this error: {error}")
        if error is not None and not _is_lost_contact(error):
            return RollEntry(rank, "failed", f"{type(error).__name__}: {one_line(error)}"[:300])
        if error is not None or waits_for_ranks() or _stream_is_waiting():
            return RollEntry(rank, "waiting")
        if waits():
            return RollEntry(rank, "busy", "a kernel that its GPU has not finished")
        code = sys._current_frames()[threading.main_thread().ident or 0]
        return RollEntry(rank, "busy", f"{code.f_code.co_name} ({Path(code.f_code.co_filename).name}:{code.f_lineno})")

    def _end(self, deadline: float) -> NoReturn:
        if self.outcome:
            self._leave(self.outcome)
        waited, began = self._waited(), time.monotonic()
        self._alarm.set()
        said: list[str | None] = []
        if rescue := self._rescue:
            _start(lambda: said.append(rescue(self._error is not None))).join(deadline - began)
        self._listener.join(max(0.0, began + roll_call.SECONDS + 2 * _LISTEN_SECONDS + 1 - time.monotonic()))
        verdict = self._verdict or NO_STORE
        if self._meeting.rank == 0:  # It may hold the store, which the others are still reading.
            time.sleep(2 * _LISTEN_SECONDS)
        # Another rank's time may have run out a moment before this one's.
        what = f"waited {self._timeout:g} s for" if waited > self._timeout * 0.9 else "lost contact with"
        speaks = self._meeting.rank == verdict.speaker if self._verdict else os.environ.get("LOCAL_RANK", "0") == "0"
        message = f"the ranks {what} {verdict.whom}" if speaks else None
        self._leave(Outcome(1, message, retry=True, silent=verdict.silent, rescued=next(iter(said), None)))


def out_of_grace(grace: float) -> str:
    return f"the ranks had not saved {grace:g} s after the signal, and were ended. Earlier checkpoints are intact"


def _stream_is_waiting() -> bool:
    """A driver that does not answer is most likely held by a call that is blocked behind a collective."""
    answers: list[bool] = []
    _start(lambda: answers.append(a_stream_is_waiting())).join(_DRIVER_SECONDS)
    return all(answers)


def _is_lost_contact(error: Exception) -> bool:
    """A fault of this rank's own GPU shows in whichever call comes next, which may be a collective."""
    if isinstance(error, RankError):
        return True
    file = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    inside = file != Path(device.__file__) and any(file.is_relative_to(folder) for folder in _COLLECTIVE_CODE)
    own = isinstance(error, torch.AcceleratorError) or "memory" in str(error)
    return inside and isinstance(error, RuntimeError) and not own


def _start(function: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=function, name="ductile-watchdog", daemon=True)
    thread.start()
    return thread
