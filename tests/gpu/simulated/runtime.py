"""`torch.sim`: what `torch.cuda` offers, for the simulated device."""

import contextlib
import resource
from types import SimpleNamespace

import torch

from tests.gpu.simulated import memory, streams

default_generators = (torch.Generator(),)
_initialized = True
Event, Stream, stream = streams.Event, streams.Stream, streams.stream
current_stream, synchronize = streams.current_stream, streams.synchronize


def device(device):
    return contextlib.nullcontext()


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


def mem_get_info(device=None):
    """The free bytes and the total. Tensors are in the host's memory, so only a context is missing."""
    return get_device_properties().total_memory - 2**29, get_device_properties().total_memory


def memory_allocated(device=None):
    return 0


memory_reserved = memory_allocated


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
