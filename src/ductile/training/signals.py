"""Signals that ask a job to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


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
