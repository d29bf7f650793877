"""How a rank's part in a job ended."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ductile.files.location import Location
from ductile.training.shortage import Shortage


@dataclass(frozen=True)
class Outcome:
    """The exit code, and what to tell the user."""

    code: int = 0
    message: str | None = None
    retry: bool = False  # the cause lies with the machines, so the same job may well succeed next time
    silent: tuple[int, ...] = ()  # ranks that gave no sign of life
    rescued: str | None = None  # a sentence on what became of the last step
    shortage: Shortage | None = None  # the cause, if a rank ran out of memory


@dataclass(frozen=True)
class Result:
    """Where a run stands after a job that ended without an error. It is the same on every rank."""

    finished: bool  # and not only stopped. A run that stopped early by `early_stopping` is finished
    step: int  # the finished steps
    steps: int
    checkpoint: Location | None  # the newest
    best: Location | None  # the checkpoint that `checkpoint.keep_best` keeps
    metrics: Mapping[str, Any]  # the last line of `metrics.jsonl`. Empty if this job stopped before it finished a step
    signal: int = 0  # the signal that stopped the job

    @property
    def exit_code(self) -> int:
        return 128 + self.signal if self.signal else 0
