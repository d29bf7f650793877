"""`torch.sim`: what `torch.cuda` offers, for the simulated device. Kernels run at once, so streams order nothing."""

import contextlib
import resource
from types import SimpleNamespace

import torch

from tests.gpu.simulated import counts, memory

default_generators = (torch.Generator(),)
_initialized = True
_downloads = []  # (target, values) of the copies to the host that have not been waited for


def download_later(target, values):
    """A non-blocking copy to the host, whose target holds rubbish until the host has waited for it."""
    _downloads.append((target, values.clone()))
    memory.poison(target)


def host_sync(cause, last=None):
    """The host waits for all that is queued, or only for the copies in `last`."""
    counts.note_sync(cause)
    for download in [d for d in _downloads if last is None or any(d is queued for queued in last)]:
        download[0].detach().copy_(download[1])
        _downloads[:] = [other for other in _downloads if other is not download]


class Event:
    def __init__(self, *args, **options):
        self._before = []

    def record(self, stream=None):
        self._before = [*_downloads]

    def wait(self, stream=None):
        pass

    def query(self):
        return not any(download is queued for download in _downloads for queued in self._before)

    def synchronize(self):
        host_sync("event", self._before)


class Stream(contextlib.nullcontext):
    def __init__(self, *args, **options):
        super().__init__(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        host_sync("synchronize")


_STREAM = Stream()


def current_stream(device=None):
    return _STREAM


def stream(stream):
    return contextlib.nullcontext()


def device(device):
    return contextlib.nullcontext()


def synchronize(device=None):
    host_sync("synchronize")


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def current_device():
    return 0


def set_device(device):
    if device not in (0, memory.device()):
        raise RuntimeError(f"invalid device ordinal: {device}")


def get_device_properties(device=None):
    """An H100's."""
    return SimpleNamespace(
        name="Simulated GPU",
        major=9,
        minor=0,
        multi_processor_count=132,
        total_memory=80 * 2**30,
        shared_memory_per_block_optin=232448,
    )


def get_device_name(device=None):
    return get_device_properties().name


def get_device_capability(device=None):
    return get_device_properties().major, get_device_properties().minor


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def max_memory_allocated(device=None):
    """The whole process's, since the device's memory is the host's."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def manual_seed(seed):
    default_generators[0].manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device=None):
    return default_generators[0].get_state()


def set_rng_state(state, device=None):
    default_generators[0].set_state(state)
