"""Print the hardware and the versions as JSON. It imports Ductile's trainer, so a missing package shows at once."""

import importlib.metadata
import json
import platform
import subprocess
from contextlib import suppress
from typing import Any

import psutil
import torch

import ductile.launch.worker  # noqa: F401
from benchmarks.harness.results import this_machine
from ductile.training.flops import listed_peak

_PACKAGES = "triton", "peft", "trl", "liger-kernel", "bitsandbytes", "flash-attn-3", "pytest", "pytest-xdist"


def describe() -> dict[str, Any]:
    facts = this_machine() | {"system": platform.platform(), "host_bytes": psutil.virtual_memory().total}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            facts["versions"][package] = importlib.metadata.version(package)
    if facts["gpus"]:
        facts["versions"] |= {"CUDA": torch.version.cuda, "NCCL": ".".join(map(str, torch.cuda.nccl.version()))}
        facts["gpu_bytes"] = torch.cuda.get_device_properties(0).total_memory
        facts["peak_flops"] = listed_peak(facts["processor"])
        with suppress(OSError, subprocess.SubprocessError):
            query = "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"
            facts["versions"]["driver"] = subprocess.check_output(query, text=True, timeout=20).strip()
    return facts


if __name__ == "__main__":
    print(json.dumps(describe()))
