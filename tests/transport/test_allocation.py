"""Which errors mean that memory has run out, and which memory."""

import mmap
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ductile.transport.allocation import exhausted_memory
from ductile.transport.device import upload


@pytest.mark.parametrize("allocate", [torch.empty, bytearray, lambda size: mmap.mmap(-1, size, mmap.MAP_PRIVATE)])
def test_real_failures_of_torch_python_and_the_pages_behind_pinned_memory_are_the_hosts(allocate):
    with pytest.raises((RuntimeError, MemoryError, OSError)) as caught:
        allocate(2**60)
    assert exhausted_memory(caught.value) == "host"


@pytest.mark.parametrize(
    ("error", "memory"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."), "GPU"),
        (torch.AcceleratorError("CUDA error: out of memory"), "GPU"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "GPU"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "GPU"),
        (dist.DistBackendError("NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'"), "GPU"),
        (dist.DistBackendError("NCCL error: unhandled cuda error\nFailed to CUDA host alloc 4096 bytes"), "host"),
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), None),
        (RuntimeError("out of resource: shared memory, Required: 262144, Hardware limit: 232448"), None),
        (ValueError("a row says: out of memory"), None),
    ],
)
def test_the_words_of_each_library_are_known(error, memory):
    assert exhausted_memory(error) == memory


def test_a_failure_to_pin_is_the_hosts_although_cuda_reports_it():
    failing = mock.patch.object(torch, "empty_like", side_effect=torch.AcceleratorError("CUDA error: out of memory"))
    with failing, pytest.raises(RuntimeError) as caught:
        upload(torch.ones(1), torch.device("cuda"))
    assert exhausted_memory(caught.value) == "host"
