"""Setting up a process as a rank."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from ductile.errors import InputError
from ductile.transport.device import device_type, gpu_count, make_current, make_deterministic
from ductile.transport.group import Group
from ductile.transport.interface import choose_interface, explaining_gloo
from ductile.transport.meeting import Meeting, meet
from ductile.transport.threads import starting_patient_threads
from ductile.transport.waits import waiting

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
_keeps_freed_memory = False


def choose_device(kind: str, local_ranks: int, local_rank: int = 0) -> torch.device:
    if (chosen := device_type(kind)) == "cpu":
        return torch.device("cpu")
    if local_ranks > (count := gpu_count()):
        raise InputError(f"{local_ranks} ranks on this host need a GPU each, and it has {count}")
    return torch.device(chosen, local_rank)


@contextmanager
def start(device: str = "auto", *, threads: int = 1) -> Iterator[Group]:
    """Join the ranks that torchrun started, or run as the only one, and make this process's kernels deterministic.

    `device` is auto, cpu or cuda. On a CPU the bits depend on `threads`, so it never follows the rank count.
    """
    chosen = own_device(device)
    with join(meet(), chosen, threads) as group:
        yield group


@contextmanager
def restoring_settings(device: torch.device) -> Iterator[None]:
    """Give the caller back torch's random state and the settings that `join` changes for the whole process."""
    threads, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    strict, lenient = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    deterministic: Any = torch.utils.deterministic
    filling, keeping = deterministic.fill_uninitialized_memory, _keeps_freed_memory
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            torch.use_deterministic_algorithms(strict, warn_only=lenient)
            torch.backends.cudnn.benchmark, deterministic.fill_uninitialized_memory = benchmark, filling
            if _keeps_freed_memory and not keeping:
                _release_freed_memory()


def own_device(kind: str) -> torch.device:
    """The device for this process's local rank."""
    return choose_device(kind, int(os.environ.get("LOCAL_WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0)))


@contextmanager
def join(
    meeting: Meeting | None, chosen: torch.device, threads: int = 1, *, deterministic: bool = True
) -> Iterator[Group]:
    torch.set_num_threads(threads)
    make_current(chosen)
    if deterministic:
        make_deterministic(chosen)
    if chosen.type == "cpu":
        _keep_freed_memory()
    if meeting:
        backend, timeout = "gloo" if chosen.type == "cpu" else "nccl", meeting.timeout
        with waiting(), starting_patient_threads(chosen), explaining_gloo() if backend == "gloo" else nullcontext():
            choose_interface(meeting)
            dist.init_process_group(
                backend, store=meeting.store, rank=meeting.rank, world_size=meeting.world, timeout=timeout
            )
    group = Group(device=chosen, timeout=meeting.timeout if meeting else None)
    try:
        yield group
    finally:
        if meeting:
            group.forget()
            with waiting():
                dist.destroy_process_group()


def _keep_freed_memory() -> None:
    """Make glibc keep freed memory. Each round reallocates the same buffers, and would fault every page in again."""
    global _keeps_freed_memory
    if platform.libc_ver()[0] == "glibc":
        _keeps_freed_memory = True
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _release_freed_memory() -> None:
    """glibc cannot go back to adapting its thresholds, so they get the largest values that it would adapt them to."""
    global _keeps_freed_memory
    libc, _keeps_freed_memory = ctypes.CDLL(None), False
    for option, value in ((_M_MMAP_MAX, 65536), (_M_MMAP_THRESHOLD, 32 << 20), (_M_TRIM_THRESHOLD, 64 << 20)):
        libc.mallopt(option, value)
    libc.malloc_trim(0)
