"""The FLOP/s that the hardware could do, of which model FLOPs utilisation (MFU) is a fraction."""

import functools
import re
import time

import torch

from ductile.files.dtypes import PRECISIONS
from ductile.transport.device import describe, synchronize

# NVIDIA's figures for dense 16-bit matmuls, in TFLOP/s. The first entry whose words are all in a GPU's name counts.
_DATA_SHEETS = {
    "A100": 312,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "B200": 2250,
    "GB200": 2500,
    "L40S": 362,
}
_MEASURING_SECONDS = 0.1


@functools.cache
def peak(device: torch.device, precision: str) -> tuple[float, str]:
    """One rank's FLOP/s, and where the figure is from."""
    listed = None if precision == "fp32" else listed_peak(describe(device)["processor"])
    if listed:
        return listed, "the data sheet's peak"
    return _measured_peak(device, PRECISIONS[precision]), "a matmul measured here"


def listed_peak(name: str) -> float | None:
    """The data sheet's FLOP/s for the GPU of that name, or None if it is unknown or only a MIG slice."""
    words = set(re.split(r"[ -]", name))
    found = (rate * 1e12 for model, rate in _DATA_SHEETS.items() if words >= set(model.split()))
    return None if "MIG" in words else next(found, None)


def _measured_peak(device: torch.device, dtype: torch.dtype) -> float:
    """Time square matmuls of doubling size, since a GPU needs large ones and a CPU may be very slow."""
    best, size, seconds = 0.0, 128, 0.0
    while size <= 8192 and seconds < _MEASURING_SECONDS:
        matrix = torch.randn(size, size, generator=torch.Generator(), dtype=dtype, device="cpu").to(device)
        times = []
        for _ in range(3):
            synchronize(device)
            started = time.perf_counter()
            torch.mm(matrix, matrix.T)
            synchronize(device)
            times.append(time.perf_counter() - started)
        best, size, seconds = max(best, 2 * size**3 / min(times)), 2 * size, 8 * min(times)
    return best
