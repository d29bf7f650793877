"""Facts about this host, and the defaults that follow from them."""

import os
import resource
import sys
from pathlib import Path

import torch
import transformers

from ductile.internals import onednn_has
from ductile.transport.device import describe, has_bf16, peak_memory

_RANKS_A_HOST = 8


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads() -> int:
    """Keeps the bits: the thread count changes a CPU's sums, so it follows the host and never the rank count."""
    return max(1, cores() // _RANKS_A_HOST)


def default_precision(device: torch.device) -> str:
    if has_bf16(device):
        return "bf16"
    return "fp32" if device.type == "cpu" else "fp16"


def emulates(precision: str) -> bool:
    """Whether torch has only its slow fallback matmul for this precision on this CPU."""
    if precision == "fp32" or not torch.backends.mkldnn.is_available():
        return False
    return not onednn_has(precision)


def environment(device: torch.device) -> dict[str, str]:
    """The hardware and library versions that the bits depend on."""
    return describe(device) | {"transformers": transformers.__version__}


def peak_memory_mb(device: torch.device) -> float:
    """The peak of the tensors on a GPU, or of the whole process on a CPU."""
    if device.type != "cpu":
        return peak_memory(device) / 1e6
    status = Path("/proc/self/status")  # getrusage would also count the launcher's peak, from before the exec
    for line in status.read_text().splitlines() if status.exists() else ():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
