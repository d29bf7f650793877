"""Stored results: one JSON file for each case, which also describes the machine that measured it."""

import json
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import ROOT
from benchmarks.harness.devices import CUDA
from ductile.training import machine

Stored = dict[str, dict[str, Any]]  # by benchmark: its `machine`, the `seconds` it took, and its `result`


@dataclass(frozen=True)
class Places:
    results: Path
    page: Path

    @property
    def gpu_results(self) -> Path:
        return self.results / "gpu"


def places(quick: bool) -> Places:
    if quick:
        return Places(ROOT / "runs/benchmarks", ROOT / "runs/benchmarks/performance.md")
    return Places(ROOT / "benchmarks/results", ROOT / "docs/performance.md")


def save(folder: Path, name: str, result: dict[str, Any], seconds: float) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    record = {"machine": this_machine(), "seconds": round(seconds), "result": result}
    (folder / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")


def load(folder: Path) -> Stored:
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def this_machine() -> dict[str, Any]:
    facts = machine.environment(torch.device("cuda" if CUDA else "cpu"))
    return {
        "cpu": _cpu(),
        "cores": machine.cores(),
        "gpus": torch.cuda.device_count(),
        "processor": facts["processor"],
        "versions": {"Python": platform.python_version(), **{key: facts[key] for key in ("torch", "transformers")}},
    }


def _cpu() -> str:
    """Return the CPU's name and family. A virtual machine gives one name to several generations."""
    info = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"^(model name|cpu family)\s*: (.*)", info.read_text(), re.M)) if info.exists() else {}
    name = facts.get("model name", platform.machine())
    return f"{name}, family {facts['cpu family']}" if "cpu family" in facts else name
