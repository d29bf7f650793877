"""The devices that the benchmarks run on, and a clock that waits for them."""

import time

import torch

from ductile.training.machine import emulates

CUDA = torch.cuda.is_available()
# The precision of the cases that do not ask for a particular one.
PRECISION = "fp32" if not CUDA and emulates("bf16") else "bf16"


def most_ranks(wanted: int) -> int:
    """Cap a rank count at the number of GPUs. CPU ranks can share cores, so they have no cap."""
    return min(wanted, torch.cuda.device_count()) if CUDA else wanted


def now(device: torch.device) -> float:
    """Synchronize the device, and read the clock."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
