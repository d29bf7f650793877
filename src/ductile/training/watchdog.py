"""Ending a rank whose job cannot go on. The watchdog has its own threads, since the main one may be blocked for good.

It acts when the main thread has failed or waited too long, when a GPU rank has lost a peer, or when another rank starts
a roll call. The rank then reports its state in the roll call, writes a rescue checkpoint if it can, and exits. The
watchdog also ends a rank that has not saved within the grace period after a signal.
"""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from ductile.data.source import one_line
from ductile.errors import DuctileError, RankError
from ductile.parallel.replicas.reduction import ReductionFailure
from ductile.redaction import redact
from ductile.state.schema import from_json, to_json
from ductile.training.outcome import Outcome
from ductile.training.shortage import MemorySettings, Shortage
from ductile.training.signals import SignalPipe
from ductile.transport import roll_call
from ductile.transport.group import Group, Pending
from ductile.transport.interface import NoConnection
from ductile.transport.lifeline import Lifeline
from ductile.transport.meeting import Meeting
from ductile.transport.roll_call import NO_STORE, Blame, RollCall, RollEntry
from ductile.transport.stream_waits import a_stream_is_waiting, following_stream
from ductile.transport.waits import waits, waits_for_ranks

_TICK_SECONDS, _LISTEN_SECONDS = 0.1, 0.5
_PARTING_SECONDS = 2  # Ranks that end on the same error do not close their lifelines at the same moment.
_DRIVER_SECONDS = 1


class Guard:
    """The training loop's interface to a watchdog. This base class never acts, which suits a single process."""

    since: float | None = None  # when the work inside `timing` began, by the monotonic clock
    ends_the_process = False  # whether it does so after an unexpected error
    rescues = True  # whether the job is worth a rescue checkpoint
    memory: MemorySettings | None = None

    def note_memory(self, settings: MemorySettings) -> None:
        """Remember what to say if this rank runs out of memory."""
        self.memory = settings

    @contextmanager
    def explaining_shortage(self, rank: int) -> Iterator[None]:
        """Add the keys that would help to an out-of-memory error. It keeps its type, which a caller may catch."""
        try:
            yield
        except Exception as error:
            if shortage := Shortage.behind(error, rank, self.memory):
                error.add_note(shortage.message())
            raise

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Apply the timeout of collectives to the work in the block. Storage can hang, and so can a GPU."""
        outer, self.since = self.since, time.monotonic()
        try:
            yield
        finally:
            self.since = outer and time.monotonic()

    def arm(self, rescue: Callable[[bool], str | None]) -> None:
        """Set the function that writes a rescue checkpoint after a fault.

        It is told whether the main thread has stopped, and returns a sentence for the user.
        """

    @contextmanager
    def handling_faults(self) -> Iterator[None]:
        """Deal with a fault in the block before any outer clean-up runs, since that can hang once a rank is lost."""
        yield


class Watchdog(Guard):
    ends_the_process = True

    def __init__(
        self,
        meeting: Meeting,
        *,
        timeout: float,
        grace: float,
        leave: Callable[[Outcome], NoReturn],
        note: Callable[[str, str], None],
    ) -> None:
        """`leave` ends the process.

        `note` sends the launcher a topic and a text: a "signal", a "rescue" to wait for, or the "memory" settings.
        """
        self._meeting, self._timeout, self._grace, self._leave, self._note = meeting, timeout, grace, leave, note
        self._roll_call, self._signals = RollCall(meeting), SignalPipe()
        self._rescue: Callable[[bool], str | None] | None = None
        self._error: Exception | None = None
        self._shortage: Shortage | None = None
        self._verdict: Blame | None = None
        self._gpu: tuple[Group, Lifeline] | None = None
        self.outcome: Outcome | None = None
        """Set once the rank knows its outcome, which is then reported even if destroying the process group hangs."""
        self._alarm, self._closed = threading.Event(), threading.Event()
        self._listener = _start(self._listen)
        self._watcher = _start(self._watch)

    def arm(self, rescue: Callable[[bool], str | None]) -> None:
        self._rescue = rescue
        self._note("rescue", "")

    def note_memory(self, settings: MemorySettings) -> None:
        super().note_memory(settings)
        self._note("memory", json.dumps(to_json(settings)))  # A rank that the kernel kills can say nothing more.

    @contextmanager
    def watching_gpu(self, group: Group) -> Iterator[None]:
        """Collective. Watch for dead peers of a GPU rank, whose collectives neither block the host nor raise."""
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

    @contextmanager
    def handling_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, DuctileError) and not is_fault(error):
                self.outcome = outcome_of(error, self.memory)
            else:
                self._fail(error)
            raise

    def _fail(self, error: Exception) -> None:
        """Hand the main thread's error to the watchdog, and block until that ends the process."""
        self._shortage = Shortage.behind(error, self._meeting.rank, self.memory)
        if not self._shortage and not _is_lost_contact(error) and not isinstance(error, NoConnection):
            print(redact("".join(traceback.format_exception(error))), end="", file=sys.stderr)
        self._error = error
        self._alarm.set()
        threading.Event().wait()

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()
        self._signals.close()

    def _listen(self) -> None:
        """A thread that joins a roll call when this rank or another raises the alarm."""
        with suppress(RuntimeError):  # Ranks can still train and save without their launcher's store.
            while not self._alarm.wait(_LISTEN_SECONDS):
                if self._closed.is_set():
                    return
                if self._roll_call.called():
                    self._alarm.set()
            self._verdict = self._roll_call.hold(self._answer())

    def _watch(self) -> None:
        """A thread that checks the timeout, the grace period and the alarm."""
        grace_ends = None
        while not self._closed.wait(_TICK_SECONDS):
            if self._signals.received() and grace_ends is None:
                grace_ends = time.monotonic() + self._grace
                self._note("signal", "")
            if self._alarm.is_set() or self._waited() > self._timeout or self._gpu_has_lost_contact():
                self._end(grace_ends or time.monotonic() + self._grace)
            if grace_ends and time.monotonic() > grace_ends:
                self._leave(Outcome(1, out_of_grace(self._grace)))

    def _waited(self) -> float:
        """Seconds that the main thread has spent in its current collective or timed block."""
        since = self.since
        return max(waits().get(threading.main_thread().ident or 0, 0.0), time.monotonic() - since if since else 0.0)

    def _gpu_has_lost_contact(self) -> bool:
        if (watched := self._gpu) is None:
            return False
        group, lifeline = watched
        lost_at = lifeline.lost_at
        return group.has_failed() or (lost_at is not None and time.monotonic() > lost_at + _PARTING_SECONDS)

    def _answer(self) -> RollEntry:
        """This rank's state, for the roll call."""
        rank, error = self._meeting.rank, self._error
        if self._shortage:
            return RollEntry(rank, "out of memory", json.dumps(to_json(self._shortage)))
        if isinstance(error, NoConnection):
            return RollEntry(rank, "failed", f"this error: {error}")
        if error is not None and not _is_lost_contact(error):
            return RollEntry(rank, "failed", f"{type(error).__name__}: {one_line(error)}"[:300])
        if error is not None or waits_for_ranks() or _stream_is_waiting():
            return RollEntry(rank, "waiting")
        if waits():
            return RollEntry(rank, "busy", "a kernel that its GPU has not finished")
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        file = Path(frame.f_code.co_filename).name
        return RollEntry(rank, "busy", f"{frame.f_code.co_name} ({file}:{frame.f_lineno})")

    def _end(self, deadline: float) -> NoReturn:
        """Hold the roll call, give the rescue until `deadline`, and exit with the cause."""
        if self.outcome:
            self._leave(self.outcome)
        waited, began = self._waited(), time.monotonic()
        self._alarm.set()
        rescued: list[str | None] = []
        if rescue := self._rescue:
            _start(lambda: rescued.append(rescue(self._error is not None))).join(deadline - began)
        self._listener.join(max(0.0, began + roll_call.SECONDS + 2 * _LISTEN_SECONDS + 1 - time.monotonic()))
        verdict = self._verdict or NO_STORE
        if self._meeting.rank == 0:  # It may host the store, which the others are still reading.
            time.sleep(2 * _LISTEN_SECONDS)
        # Another rank's time may have run out a moment before this one's.
        what = f"waited {self._timeout:g} s for" if waited > self._timeout * 0.9 else "lost contact with"
        speaks = self._meeting.rank == verdict.speaker if self._verdict else os.environ.get("LOCAL_RANK", "0") == "0"
        shortage = from_json(Shortage, json.loads(verdict.shortage)) if verdict.shortage else self._shortage
        cause = shortage.message() if shortage else f"the ranks {what} {verdict.whom}"
        saved = next(iter(rescued), None)
        self._leave(Outcome(1, cause if speaks else None, True, verdict.silent, rescued=saved, shortage=shortage))


def is_fault(error: Exception) -> bool:
    """Whether an error leaves the ranks unable to act together. They raise all other errors in agreement."""
    return isinstance(error, RankError) or not isinstance(error, DuctileError)


def outcome_of(error: Exception, memory: MemorySettings | None = None) -> Outcome:
    """How a job ends after an error of ours, or after running out of memory. Any other error is raised again."""
    if shortage := Shortage.behind(error, 0, memory):
        return Outcome(1, shortage.message(), retry=True, shortage=shortage)
    if not isinstance(error, DuctileError):
        raise error
    return Outcome(error.exit_code, str(error), retry=isinstance(error, RankError | ReductionFailure))


def out_of_grace(grace: float) -> str:
    return f"the ranks had not saved {grace:g} s after the signal, and were ended. Earlier checkpoints are intact"


def _stream_is_waiting() -> bool:
    """Whether the GPU's stream is inside a collective. A driver that does not answer is most likely stuck in one."""
    answers: list[bool] = []
    _start(lambda: answers.append(a_stream_is_waiting())).join(_DRIVER_SECONDS)
    return all(answers)


def _is_lost_contact(error: Exception) -> bool:
    """Whether an error means that another rank is gone, and not that this rank has failed."""
    if isinstance(error, RankError):
        return True
    # A fault of this rank's own GPU shows in whichever call comes next, which may be a collective.
    if not isinstance(error, RuntimeError) or isinstance(error, torch.AcceleratorError) or "memory" in str(error):
        return False
    if isinstance(error, dist.DistError):
        return True
    # gloo raises a plain RuntimeError, so it is known by the function that called gloo: torch's, or our one wait.
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_code is Pending.wait.__code__ or frame.f_globals.get("__name__", "").startswith(dist.__name__)


def _start(function: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=function, name="ductile-watchdog", daemon=True)
    thread.start()
    return thread
