"""Whether a rank's GPU is waiting for other ranks.

NCCL blocks a stream, not the host. The host runs on, and stops wherever it next needs the GPU: in a model's own
`.item()`, in an allocation, or at a full queue of kernel launches. So the host's position does not show which
rank is late. Instead, an event is recorded before and after each wait for a collective, and a stream that is between
the two is waiting.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ductile.transport.device import has_happened, record_event

_KEPT = 1024  # CUDA's queue of launches is about this long, so the host is never more collectives ahead.

_events: dict[torch.device, deque[tuple[Any, Any]]] = {}


@contextmanager
def following_stream(gpu: torch.device) -> Iterator[None]:
    """Make `stream_waiting` record events for this GPU, inside the context only."""
    _events[gpu] = deque()
    try:
        yield
    finally:
        del _events[gpu]


@contextmanager
def stream_waiting(device: torch.device) -> Iterator[None]:
    """Wrap each call that makes the current stream wait for a collective in this."""
    if (pairs := _events.get(device)) is None:
        yield
        return
    before, after = pairs.popleft() if len(pairs) >= _KEPT else (None, None)
    before = record_event(device, before)
    yield
    pairs.append((before, record_event(device, after)))


def a_stream_is_waiting() -> bool:
    """Whether a followed stream is waiting for a collective. Any thread may ask. It blocks if the GPU's driver does."""
    pairs = [pair for queue in _events.copy().values() for pair in queue.copy()]
    return any(not has_happened(after) and has_happened(before) for before, after in pairs)
