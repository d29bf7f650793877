"""Setting a process up as a rank."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from ductile.errors import InputError
from ductile.transport.group import Group

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def choose_device(kind: str, local_ranks: int, local_rank: int = 0) -> torch.device:
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if kind not in ("auto", "cuda"):
        raise InputError(f"the device must be auto, cpu or cuda, not {kind}")
    if local_ranks > (count := torch.cuda.device_count()):
        raise InputError(f"{local_ranks} ranks on this host need a GPU each, and it has {count}")
    return torch.device("cuda", local_rank)


@contextmanager
def start(device: str = "auto", *, threads: int = 1) -> Iterator[Group]:
    """Join the ranks that torchrun started, or run as the only one, and make this process's kernels deterministic.

    `device` is auto, cpu or cuda. `threads` is part of the result on a CPU, so it never follows the rank count.
    """
    chosen = choose_device(device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0)))
    torch.set_num_threads(threads)
    _make_deterministic()
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    else:
        _keep_freed_memory()
    joining = "RANK" in os.environ and "WORLD_SIZE" in os.environ and not dist.is_initialized()
    if joining:
        store, rank, world = next(dist.rendezvous("env://"))
        # After a restart the launcher's store still holds the addresses of the dead ranks.
        store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo", store=store, rank=rank, world_size=world)
    group = Group(device=chosen)
    try:
        yield group
    finally:
        if joining:
            group.forget()
            dist.destroy_process_group()


def _make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False


def _keep_freed_memory() -> None:
    """Each round frees and allocates the same buffers. By default glibc would fault every page in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
