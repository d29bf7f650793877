"""Which threads are waiting for other ranks, and since when, so that a watchdog can tell who holds up whom."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_since: dict[int, float] = {}


@contextmanager
def waiting() -> Iterator[None]:
    """Around each call that blocks until other ranks have done their part."""
    thread = threading.get_ident()
    outermost = thread not in _since
    _since.setdefault(thread, time.monotonic())
    try:
        yield
    finally:
        if outermost:
            del _since[thread]


def waits() -> dict[int, float]:
    """Seconds so far, by thread."""
    return {thread: time.monotonic() - since for thread, since in _since.copy().items()}
