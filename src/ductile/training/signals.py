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
    """A closed terminal is one of them, unless nohup has said to ignore it."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, *hang_up]


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Yields the list of those received. A handler does no more than that: the ranks vote on it after each round."""
    received: list[int] = []
    numbers = stop_signals() if threading.current_thread() is threading.main_thread() else []
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class SignalPipe:
    """Tells another thread of signals. Handlers run only in the main thread, and not while it is in a collective."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        self._previous = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._wanted = stop_signals()

    def received(self) -> bool:
        """Since the last call."""
        with suppress(BlockingIOError):
            return any(number in self._wanted for number in os.read(self._reader, 256))
        return False

    def close(self) -> None:
        signal.set_wakeup_fd(self._previous)
        os.close(self._reader)
        os.close(self._writer)


def end_with_parent(number: signal.Signals, parent: int) -> None:
    """Have this process sent that signal when its parent dies, or now if it has. Only Linux can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        signal.raise_signal(number)
