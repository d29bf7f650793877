"""How soon the commands that need no model answer, and which large libraries they import."""

import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import python
from benchmarks.markdown import blocks, table, yes
from benchmarks.reshard import write_checkpoint

HELP_SECONDS = 0.5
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
    rows = []
    for name, found in result.items():
        if name == "--help":
            aim, met = f"under {HELP_SECONDS} s", found["seconds"] < HELP_SECONDS
        else:
            aim, met = "no transformers", "transformers" not in found["imports"]
        imports = ", ".join(found["imports"]) or "neither"
        rows.append([f"`ductile {name}`", f"{found['seconds']:.2f}", imports, aim, yes(met)])
    return blocks(
        "## Start-up",
        f"""`python -m benchmarks startup`: a new process each time, and a tiny checkpoint. `--help` is the fastest of
        {result["--help"]["tries"]}.""",
        table(["", "Seconds", "Imports, of torch and transformers", "Target", "Met"], rows),
    )
