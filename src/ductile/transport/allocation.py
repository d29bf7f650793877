"""Recognising a failed allocation, which each library reports in a way of its own."""

import errno
import re
import traceback
from typing import Literal

import torch

from ductile.transport.device import upload

Memory = Literal["GPU", "host"]

# torch's CPU allocator, C++'s, and CUDA's pinned memory as NCCL reports it.
_HOST = re.compile(r"DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory|Failed to CUDA host alloc|\bMemoryError")
# CUDA's runtime and driver, also through NCCL and Triton; cuBLAS and cuDNN; and NCCL's own buffers.
_GPU = re.compile(r"out of memory|_STATUS_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED|Failed to CUDA [cm]alloc")


def exhausted_memory(error: BaseException) -> Memory | None:
    """Which memory ran out, or None if the error has another cause."""
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return "host"
    if isinstance(error, torch.OutOfMemoryError):
        return "host" if _HOST.search(str(error)) else "GPU"
    memory = memory_named_in(str(error)) if isinstance(error, RuntimeError) else None
    # CUDA has the same words for pinned memory, which `upload` asks torch for. GPU tensors have the error above.
    pinning = any(frame.f_code is upload.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))
    return "host" if memory and pinning else memory


def memory_named_in(message: str) -> Memory | None:
    return "host" if _HOST.search(message) else "GPU" if _GPU.search(message) else None
