"""Signals that ask a job to save and stop."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PR_SET_PDEATHSIG = 1


def stop_signals() -> list[signal.Signals]:
    """The signals that stop a job. SIGHUP is left out if it is ignored, as it is under nohup."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, *hang_up]


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Yields a list to which stop signals are appended as they arrive. The ranks vote on it after each round."""
    received: list[int] = []
    numbers = stop_signals() if threading.current_thread() is threading.main_thread() else []
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class SignalPipe:
    """Tells another thread of signals. Handlers run only in the main thread, and not while it is in a collective.

    A process has only one wakeup descriptor, so what is read here is passed on to whoever had set one before.
    """

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        self._previous = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._wanted = stop_signals()

    def received(self) -> bool:
        """Whether a stop signal has arrived since the last call."""
        numbers = b""
        with suppress(OSError):
            numbers = os.read(self._reader, 256)
            if self._previous >= 0:
                os.write(self._previous, numbers)
        return any(number in self._wanted for number in numbers)

    def close(self) -> None:
        signal.set_wakeup_fd(self._previous)
        self.received()
        os.close(self._reader)
        os.close(self._writer)


def end_with_parent(number: signal.Signals, parent: int) -> None:
    """Send this process that signal if `parent` has died, or, on Linux, as soon as it does."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        signal.raise_signal(number)
