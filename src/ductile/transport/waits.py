"""Which threads are waiting, and since when, so that a watchdog can tell who holds up whom."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_waits: dict[int, tuple[float, bool]] = {}


@contextmanager
def waiting(*, for_gpu: bool = False) -> Iterator[None]:
    """Around each call that blocks until other ranks have done their part, or until this rank's GPU has."""
    thread = threading.get_ident()
    outermost = thread not in _waits
    _waits.setdefault(thread, (time.monotonic(), for_gpu))
    try:
        yield
    finally:
        if outermost:
            del _waits[thread]


def waits() -> dict[int, float]:
    """Seconds so far, by thread."""
    return {thread: time.monotonic() - since for thread, (since, _) in _waits.copy().items()}


def waits_for_ranks() -> bool:
    """Whether a thread does. One that waits for its GPU may or may not: see `stream_waits`."""
    return any(not for_gpu for _, for_gpu in _waits.copy().values())
