"""What this host is, and what follows from that."""

import os
import resource
import sys
from pathlib import Path

import torch
import transformers

from ductile.kernels.cpu.library import kernels_in_use

_RANKS_A_HOST = 8


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads() -> int:
    """Keeps the bits: the thread count changes a CPU's sums, so it follows the host and never the rank count."""
    return max(1, cores() // _RANKS_A_HOST)


def default_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def emulates(precision: str) -> bool:
    """Whether torch has only its slow, general products for this precision on this CPU."""
    if precision == "fp32" or not torch.backends.mkldnn.is_available():
        return False
    return not getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported")()


def environment(device: torch.device) -> dict[str, str]:
    """What the bits depend on, apart from the recipe."""
    if device.type == "cuda":
        processor = torch.cuda.get_device_name(device)
    else:
        extras = {"bf16": torch.cpu._is_avx512_bf16_supported(), "AMX": torch.cpu._is_amx_tile_supported()}
        processor = " ".join(["CPU", torch.backends.cpu.get_cpu_capability(), *(k for k, has in extras.items() if has)])
    facts = {"processor": processor, "torch": str(torch.__version__), "transformers": transformers.__version__}
    return facts if device.type == "cuda" else facts | {"kernels": kernels_in_use()}


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    status = Path("/proc/self/status")  # getrusage would also count the launcher's peak, from before the exec
    for line in status.read_text().splitlines() if status.exists() else ():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
