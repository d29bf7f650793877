"""One part of `make gpu`: its deadline, its child processes, and its result file."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import ROOT

_POLL_SECONDS = 0.2
RESULTS = "results.json"
_LEAST_SECONDS = 10  # Importing torch and transformers takes about as long.
_LOG_CHARACTERS, _TAIL_CHARACTERS = 100_000, 3_000


@dataclass(frozen=True)
class Setting:
    """What all parts share."""

    out: Path
    scratch: Path
    environment: dict[str, str]
    host: dict[str, Any]
    ranks: int
    peers: int | None = None  # how many of a job's peers to try
    rehearsal: bool = False

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda"

    @property
    def patience(self) -> float:
        """The factor that every deadline is multiplied by. A rehearsal interprets kernels, perhaps on a busy host."""
        return 6.0 if self.rehearsal else 1.0


@dataclass(frozen=True)
class Ended:
    """How a child process ended. `fault` is None if it succeeded."""

    fault: str | None
    output: str
    seconds: float

    def record(self) -> dict[str, Any]:
        told = {"output": self.output[-_TAIL_CHARACTERS:]} if self.fault else {}
        return {"fault": self.fault, "seconds": round(self.seconds, 1), **told}


class Part:
    def __init__(self, name: str, setting: Setting, seconds: float) -> None:
        self.name, self.setting, self._started = name, setting, time.monotonic()
        self._deadline = self._started + seconds
        self.result: dict[str, Any] = {}
        self.faults: list[str] = []
        self.save()

    def save(self, finished: bool = False) -> dict[str, Any]:
        """Write the part's record. This runs after each child, so an interrupted command keeps its results."""
        record = {"part": self.name, "rehearsal": self.setting.rehearsal, "finished": finished, "faults": self.faults}
        record |= {"seconds": round(time.monotonic() - self._started), "host": self.setting.host, "result": self.result}
        write_records(self.setting.out, {self.name: record})
        return record

    def run(
        self,
        label: str,
        arguments: Sequence[object],
        seconds: float,
        *,
        environment: dict[str, str] | None = None,
        enough: Callable[[], bool] = lambda: False,
    ) -> Ended:
        """Run Python until it exits, `enough` returns True, or time is up. Then kill whatever it left running."""
        started = time.monotonic()
        seconds = min(seconds * self.setting.patience, self._deadline - started)
        if seconds < _LEAST_SECONDS:
            ended = Ended("there was no time left for it", "", 0.0)
        else:
            command, variables = [sys.executable, *map(str, arguments)], self.setting.environment | (environment or {})
            with tempfile.TemporaryFile("a+", errors="replace") as log:
                process = subprocess.Popen(
                    command, cwd=ROOT, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
                try:
                    fault = _watch(process, started + seconds, enough)
                finally:
                    _end(process)
                log.seek(0)
                ended = Ended(fault, log.read(), time.monotonic() - started)
        line = f"{self.name}: {label}: {ended.fault or 'done'} ({ended.seconds:.0f} s)"
        print(line, flush=True)
        with open(self.setting.out / "log.txt", "a") as whole:
            whole.write(f"==== {line}\n{ended.output[-_LOG_CHARACTERS:]}\n")
        return ended

    def collect(self, label: str, arguments: Sequence[object], seconds: float) -> tuple[Ended, list[dict[str, Any]]]:
        """Run a child that calls `findings.note`, and return all that it noted, however it ended."""
        (path := self.setting.scratch / "findings.jsonl").unlink(missing_ok=True)
        ended = self.run(label, arguments, seconds, environment={"GPU_FINDINGS": str(path)})
        return ended, read_lines(path)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Read the complete lines of a JSONL file, which may be growing or missing."""
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def _watch(process: subprocess.Popen, deadline: float, enough: Callable[[], bool]) -> str | None:
    while (code := process.poll()) is None and not enough():
        if time.monotonic() > deadline:
            return "it ran out of time"
        time.sleep(_POLL_SECONDS)
    return f"it exited with {code}" if code else None


def _end(process: subprocess.Popen) -> None:
    """Kill a child and its descendants, which have their own process groups, to free their GPU memory."""
    import psutil  # This import is late, so that a Python with no packages reaches the message that says so.

    if process.poll() is not None:
        return
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    process.wait()
    psutil.wait_procs(family, timeout=10)


def read_records(folder: Path) -> dict[str, Any]:
    """Return the record of each part that has run into a folder. They share one file, to be easy to bring back."""
    return json.loads((folder / RESULTS).read_text()) if (folder / RESULTS).is_file() else {}


def write_records(folder: Path, records: dict[str, Any]) -> None:
    """Add records to a folder's file. Those of other parts stay."""
    draft = (folder / RESULTS).with_suffix(".draft")
    draft.write_text(json.dumps(read_records(folder) | records, indent=1) + "\n")
    draft.replace(folder / RESULTS)
