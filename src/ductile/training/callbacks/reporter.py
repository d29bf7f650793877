"""What the loop tells the user. The command decides how it looks."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class Reporter:
    """This one says nothing, as every rank but the first does."""

    def say(self, line: str) -> None:
        """Something happened, such as a save."""

    def warn(self, line: str) -> None:
        """Something went wrong, and the job has a way round it."""

    def watch(self, label: str) -> AbstractContextManager[Callable[[int, int], None]]:
        """Around a long job before training. What it gives is told the bytes done, and their total."""
        return nullcontext(lambda done, total: None)

    def kernels(self, verdicts: Mapping[str, str | None]) -> None:
        """Before training: each GPU kernel that was tried, with its fault or None."""

    def progress(self, steps_done: float, steps: int) -> None:
        """After each round. A fraction is the part of the open window that is done."""

    def step(self, metrics: Mapping[str, Any], steps: int) -> None:
        """A line of the metrics. The evaluation before the first step comes as step 0, without a `loss`."""

    def close(self, exit_code: int = 0) -> None:
        """Nothing more will be reported."""
