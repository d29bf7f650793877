"""Streams and events, and what a copy that does not block may be relied on for.

Kernels run at once, whatever the stream. But a copy's target holds rubbish for anyone who has not waited for the copy:
for the host, until it syncs, and for another stream, until it waits for an event. A copy on a side stream must also
wait for the kernels that used its device memory, and that memory must stay as it is until they have waited in turn.
"""

import contextlib
import itertools
import threading
import weakref
from dataclasses import dataclass

import torch

from tests.gpu.simulated import counts, memory

_clock = itertools.count(1)
_thread = threading.local()


class Event:
    def __init__(self, *args, **options):
        self.passed = {}

    def record(self, stream=None):
        stream = stream or current_stream()
        self.passed = stream.passed | {stream: next(_clock)}

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        return not any(copy.precedes(self.passed) for copy in _downloads)

    def synchronize(self):
        host_sync("event", self.passed)


class Stream:
    def __init__(self, *args, **options):
        self.passed = {}  # by other stream, the time up to which this one has waited for it

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.passed = {other: max(self.passed.get(other, 0), event.passed.get(other, 0)) for other in self.passed}
        self.passed = event.passed | self.passed
        if self is _MAIN:
            for copy in _taken(_on_side_streams, self.passed):
                copy.finish_on_device()

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        host_sync("synchronize", self.record_event().passed)


@dataclass(frozen=True, eq=False)
class _Copy:
    target: torch.Tensor  # like `source`, a CPU tensor on the memory of either side
    source: torch.Tensor
    values: torch.Tensor
    storage: weakref.ref  # the device's
    is_upload: bool
    stream: Stream
    time: int

    def precedes(self, passed):
        return self.time <= passed.get(self.stream, 0)

    def deliver(self):
        self.target.data.copy_(self.values)  # A copy changes its target's version only when it starts.

    def finish_on_device(self):
        if (storage := self.storage()) is None or storage.nbytes() < storage.capacity:
            raise RuntimeError("device memory was freed while a side stream was copying it")
        if self.is_upload:
            self.deliver()
        elif not torch.equal(*(t.contiguous().view(-1).view(torch.uint8) for t in (self.source, self.values))):
            raise RuntimeError("device memory changed while a side stream was copying it")


_MAIN = Stream()
_downloads = []  # that the host has not waited for
_on_side_streams = []  # the copies that the main stream has not waited for


def current_stream(device=None):
    return getattr(_thread, "stream", _MAIN)


@contextlib.contextmanager
def stream(stream):
    before, _thread.stream = current_stream(), stream
    try:
        yield
    finally:
        _thread.stream = before


def synchronize(device=None):
    host_sync("synchronize", {copy.stream: copy.time for copy in sorted(_downloads + _on_side_streams, key=_time)})


def host_sync(cause, passed=None):
    """The host waits for what has `passed`, by default all that the current stream has queued."""
    counts.note_sync(cause)
    passed = current_stream().record_event().passed if passed is None else passed
    for copy in _taken(_on_side_streams, passed):
        copy.finish_on_device()
    for copy in _taken(_downloads, passed):
        copy.deliver()
        for later in _sharing_memory(copy.target):
            memory.poison(later.target.data)


def note_use(tensors):
    if current_stream() is _MAIN:
        for tensor in tensors:
            tensor.untyped_storage().last_use = next(_clock)


def upload(target, source, *, blocking):
    values = _as_this_stream_sees(source)
    if blocking or current_stream() is _MAIN:
        memory.on_host(target).copy_(values)
    else:
        _start(target, memory.on_host(target), source, values, is_upload=True)


def download_later(target, source):
    _downloads.append(_start(source, target, memory.on_host(source), memory.on_host(source).clone(), is_upload=False))


def _start(on_device, target, source, values, *, is_upload):
    storage, queue = on_device.untyped_storage(), current_stream()
    copy = _Copy(target, source, values, weakref.ref(storage), is_upload, queue, next(_clock))
    if queue is not _MAIN:
        if queue.passed.get(_MAIN, 0) < getattr(storage, "last_use", 0):
            raise RuntimeError("a side stream copies device memory without waiting for the kernels that used it")
        _on_side_streams.append(copy)
    memory.poison(target.data)
    return copy


def _as_this_stream_sees(host):
    """A copy of a CPU tensor, with the downloads into it that the current stream has waited for."""
    passed, pending = current_stream().record_event().passed, _sharing_memory(host)
    for copy in pending:
        copy.deliver() if copy.precedes(passed) else memory.poison(copy.target.data)
    values = host.clone()
    for copy in pending:
        memory.poison(copy.target.data)
    return values


def _sharing_memory(host):
    def overlaps(other):
        return other.data_ptr() < host.data_ptr() + host.nbytes and host.data_ptr() < other.data_ptr() + other.nbytes

    return [copy for copy in _downloads if overlaps(copy.target)]


def _taken(copies, passed):
    """Remove and return the copies that precede a point."""
    taken = [copy for copy in copies if copy.precedes(passed)]
    copies[:] = [copy for copy in copies if not copy.precedes(passed)]
    return taken


def _time(copy):
    return copy.time
