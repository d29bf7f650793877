"""A simulated GPU, on which the real trainer runs with real numbers and by CUDA's rules.

Its tensors are ordinary tensors on the device `sim:0`. Their memory is the host's, torch's CPU kernels compute on it,
and Triton's kernels run in the interpreter. It shows tensors on the wrong device, reads of memory that is not ready,
copies that nothing has waited for, kernel launches, host syncs, and whether the bits depend on the layout. It does not
show speed, races between kernels, or what cuBLAS and NCCL themselves compute.

| Module | Job |
|---|---|
| `memory` | tensors on the device, and the host memory behind them |
| `operators` | running torch's operators |
| `rules` | what CUDA refuses, and what an operator costs there |
| `runtime` | `torch.sim`, which stands for `torch.cuda` |
| `streams` | when a copy that does not block has happened |
| `nccl` | collectives |
| `kernels` | Triton's launches |
| `counts` | counting launches, syncs and collectives |
| `hollow` | counting memory at real shapes |
"""

import functools
import os
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import ductile
from ductile.transport import device
from tests.gpu.simulated import kernels, memory, nccl, operators, runtime
from tests.gpu.simulated.counts import counting
from tests.gpu.simulated.kernels import only_counting
from tests.support import ranks

__all__ = ["counting", "first_of", "install", "joined", "only_counting"]


@functools.cache
def install():
    """Gives the device. From now on it is this process's GPU, which the setting `cuda` chooses. There is no undoing."""
    os.environ["TRITON_INTERPRET"] = "1"
    _setup_privateuseone_for_python_backend("sim", runtime)
    torch.autograd.set_multithreading_enabled(False)  # A device that is written in Python has no thread of its own.
    for part in (memory, operators, nccl, kernels):
        part.install()
    device.GPU_TYPE = "sim"
    return memory.device()


def joined(store, rank, world):
    """For a `RankPool`. A lone rank has no process group, so it is free to use `first_of`."""
    install()
    return ductile.start("cuda") if world == 1 else ranks.joined(store, rank, world, "nccl", "cuda")


@contextmanager
def first_of(world):
    """The group of rank 0 among that many ranks, which all act as copies of it. Only for counting."""
    install()
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=world)
    try:
        with ductile.start("cuda") as group:
            yield group
    finally:
        dist.destroy_process_group()
