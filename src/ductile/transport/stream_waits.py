"""Whether a rank's GPU is waiting for other ranks.

NCCL blocks a stream, not the host. The host runs on, and stops wherever it next needs the GPU: in a model's own
`.item()`, in an allocation, or at a full queue of kernel launches. So where the host is says nothing about who is late.
Instead, the stream passes an event before and after each wait for a collective. Between the two, it is waiting.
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
    """Events are recorded only inside this."""
    _events[gpu] = deque()
    try:
        yield
    finally:
        del _events[gpu]


@contextmanager
def stream_waiting(device: torch.device) -> Iterator[None]:
    """Around each call that makes the current stream wait for a collective."""
    if (pairs := _events.get(device)) is None:
        yield
        return
    before, after = pairs.popleft() if len(pairs) >= _KEPT else (None, None)
    before = record_event(device, before)
    yield
    pairs.append((before, record_event(device, after)))


def a_stream_is_waiting() -> bool:
    """For another thread to ask. It blocks if the GPU's driver does."""
    pairs = [pair for queue in _events.copy().values() for pair in queue.copy()]
    return any(not has_happened(after) and has_happened(before) for before, after in pairs)
