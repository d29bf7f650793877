"""Detecting a failed NCCL collective, and keeping torch from handling the failure by itself."""

import math
import os

import torch.distributed as dist

from ductile.internals import backends_of


def leave_failures_to_caller(seconds: float) -> None:
    """Turn off torch's error handling for new process groups. The caller must exit within `seconds` of a failure.

    torch would end the process in the middle of a rescue. Or it would abort the collective, and the kernels that are
    queued behind it would run on garbage. With these settings the collective never ends, and `has_failed` says so.
    They overwrite the environment's values, because torchrun sets the first of them for every rank.
    """
    os.environ.update(
        TORCH_NCCL_ASYNC_ERROR_HANDLING="0",
        TORCH_NCCL_BLOCKING_WAIT="0",  # 1 would abort on a timeout.
        TORCH_NCCL_DESYNC_DEBUG="0",  # 1 would turn asynchronous error handling on again.
        TORCH_NCCL_RETHROW_CUDA_ERRORS="0",  # The main thread sees them too, and can name the rank.
        # torch's monitor still kills the process this long after a failure, which covers a deadlock on the GIL.
        TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC=str(math.ceil(seconds)),
    )


def has_failed(group: dist.ProcessGroup) -> bool:
    """Whether NCCL has reported an error or a timeout. torch notes that before it aborts anything. It never blocks."""
    return any(backend.name() == "nccl" and backend.get_error().name != "SUCCESS" for backend in backends_of(group))
