"""Which threads are waiting, and since when, so that a watchdog can tell which rank is blocking the others."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_waits: dict[int, tuple[float, bool]] = {}


@contextmanager
def waiting(*, for_gpu: bool = False) -> Iterator[None]:
    """Wrap each call that blocks on other ranks, or on this rank's GPU, in this."""
    thread = threading.get_ident()
    outermost = thread not in _waits
    _waits.setdefault(thread, (time.monotonic(), for_gpu))
    try:
        yield
    finally:
        if outermost:
            del _waits[thread]


def waits() -> dict[int, float]:
    """How many seconds each waiting thread has waited, by thread id."""
    return {thread: time.monotonic() - since for thread, (since, _) in _waits.copy().items()}


def waits_for_ranks() -> bool:
    """Whether a thread is waiting for other ranks. For threads that wait for their GPU, see `stream_waits`."""
    return any(not for_gpu for _, for_gpu in _waits.copy().values())
