"""Counting kernel launches, host syncs and collectives."""

import copy
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

_PLUMBING = ("/torch/", "/gpu/simulated/", "/transport/device.py", "/contextlib.py")
_open = []


@dataclass
class Counts:
    operators: Counter = field(default_factory=Counter)  # launches of torch's kernels, by operator
    kernels: Counter = field(default_factory=Counter)  # launches of Triton's, by name
    sync_sites: Counter = field(default_factory=Counter)  # by file, line and cause
    collectives: Counter = field(default_factory=Counter)  # on the device, by kind. They do not count as launches.

    @property
    def launches(self):
        return self.operators.total() + self.kernels.total()

    @property
    def syncs(self):
        return self.sync_sites.total()

    def __sub__(self, other):
        difference = copy.deepcopy(self)
        for name, counter in vars(difference).items():
            counter.subtract(getattr(other, name))
        return difference


@contextmanager
def counting():
    """Gives the `Counts` of what runs inside."""
    _open.append(counts := Counts())
    try:
        yield counts
    finally:
        _open.pop()


def note(what, name, times=1):
    """`what` is a field of `Counts`."""
    for counts in _open if times else ():
        getattr(counts, what)[name] += times


def caller():
    """The file and line that are using the device."""
    frame = sys._getframe(1)
    while frame.f_back and any(part in frame.f_code.co_filename for part in _PLUMBING):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"


def note_sync(cause):
    note("sync_sites", f"{caller()} {cause}")
