"""How the operating system schedules gloo's threads."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch


@contextmanager
def starting_patient_threads(device: torch.device) -> Iterator[None]:
    """On a CPU, give threads that start inside the context SCHED_BATCH, so that waking up preempts no other thread.

    With every core busy, gloo's thread would often preempt the thread that holds its lock, and then spin on that lock.
    """
    changed = sys.platform == "linux" and device.type == "cpu" and _change_policy(os.SCHED_OTHER, os.SCHED_BATCH)
    try:
        yield
    finally:
        if changed:
            _change_policy(os.SCHED_BATCH, os.SCHED_OTHER)


def _change_policy(old: int, new: int) -> bool:
    """Change this thread's scheduling policy, if it is `old`. Threads that it starts inherit the policy."""
    with suppress(OSError):  # A sandbox may forbid it.
        if os.sched_getscheduler(0) == old:
            os.sched_setscheduler(0, new, os.sched_param(0))
            return True
    return False
