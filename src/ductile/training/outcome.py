"""How a rank's part in a job ended."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """The exit code, and what to tell the user."""

    code: int = 0
    message: str | None = None
    retry: bool = False  # the cause lies with the machines, so the same job may well succeed next time
    silent: tuple[int, ...] = ()  # ranks that gave no sign of life
    rescued: str | None = None  # a sentence on what became of the last step
