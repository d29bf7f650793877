"""How soon the commands that need no model answer, and which large libraries they import."""

import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.cases.reshard import write_checkpoint
from benchmarks.harness.case import Case
from benchmarks.harness.processes import python
from benchmarks.page.markdown import blocks, table

_LARGE = "torch", "transformers"


def imported(*arguments: str) -> list[str]:
    lines = python("-X", "importtime", "-m", "ductile", *arguments).stderr.splitlines()
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    return [name for name in _LARGE if name in packages]


def _command(tries: int, *arguments: str) -> dict[str, Any]:
    imports, times = imported(*arguments), []
    for _ in range(tries):
        started = time.perf_counter()
        python("-m", "ductile", *arguments)
        times.append(time.perf_counter() - started)
    return {"seconds": min(times), "tries": tries, "imports": imports}


def measure(quick: bool = False) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(source := Path(folder, "checkpoint"), {"weight": (8, 8)}, 1)
        reading = {name: _command(1, name, str(source)) for name in ("inspect", "verify")}
    return {"--help": _command(1 if quick else 5, "--help"), **reading}


def section(result: dict[str, Any]) -> str:
    rows = (
        [f"`ductile {name}`", f"{found['seconds']:.2f}", ", ".join(found["imports"]) or "neither"]
        for name, found in result.items()
    )
    return blocks(
        f"""`python -m benchmarks startup`: each command runs in a new process, on a tiny checkpoint. The time of
        `--help` is the fastest of
        {result["--help"]["tries"]}.""",
        table(["", "Seconds", "Imports torch or transformers"], rows),
    )


CASE = Case("Start-up", 80, 0.3, measure, section)
