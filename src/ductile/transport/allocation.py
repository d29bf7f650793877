"""Recognising a failed allocation, which each library reports in a way of its own."""

import errno
import re
from typing import Literal

import torch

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
    return memory_named_in(str(error)) if isinstance(error, RuntimeError) else None


def memory_named_in(message: str) -> Memory | None:
    return "host" if _HOST.search(message) else "GPU" if _GPU.search(message) else None
