"""What the user sees: a progress bar on a terminal, and plain lines anywhere else."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from ductile.cli.progress_lines import metric_lines, sample_lines
from ductile.redaction import redact
from ductile.training.callbacks.reporter import Reporter

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Escape control characters, so that a file name or a row of data cannot send commands to the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _printable(text: str, encoding: str | None) -> str:
    """Also escape what standard output cannot encode, since a model's answer may hold any character."""
    return plain(text).encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")


def say(line: str) -> None:
    """Print a line, with credentials removed from its URLs."""
    quote(redact(line))


def quote(line: str) -> None:
    """Print a line without redacting it. This is for training data, which must be shown as the model sees it."""
    try:
        print(_printable(line, getattr(sys.stdout, "encoding", None)), flush=True)
    except OSError:  # Ctrl-C also kills the reader of a pipe, and the job must still go on to save.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def complain(message: str) -> None:
    print(f"ductile: {plain(redact(message))}", file=sys.stderr, flush=True)


class TrainingDisplay(Reporter):
    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._task = TaskID(0)
        self._first: tuple[int, float] | None = None  # the first step that was reported, and when

    def say(self, line: str) -> None:
        self._quote(redact(line))

    def warn(self, line: str) -> None:
        with suppress(OSError):
            complain(line)

    def watch(self, label: str) -> AbstractContextManager[Callable[[int, int], None]]:
        return byte_progress(label)

    def progress(self, steps_done: float, steps: int) -> None:
        if self._bar is None and sys.stdout.isatty():
            label = TextColumn("step {task.completed:.1f}/{task.total}")
            columns = label, BarColumn(), TimeRemainingColumn(), TextColumn("left")
            # A round can take minutes, and the estimate needs at least two of them.
            self._bar = Progress(*columns, speed_estimate_period=3600, refresh_per_second=1, transient=True)
            self._task = self._bar.add_task("", total=steps, completed=int(steps_done))
            self._bar.start()
        if self._bar:
            with suppress(OSError):
                self._bar.update(self._task, completed=steps_done, refresh=True)

    def step(self, metrics: Mapping[str, Any], steps: int) -> None:
        for line in metric_lines(metrics, steps, None if self._bar else self._seconds_left(metrics, steps)):
            self.say(line)
        for line in sample_lines(metrics):
            self._quote(line)

    def close(self, exit_code: int = 0) -> None:
        if self._bar:
            with suppress(OSError):
                self._bar.stop()

    def _quote(self, line: str) -> None:
        if self._bar:
            with suppress(OSError):  # the terminal may have been closed
                text = _printable(line, self._bar.console.encoding)
                self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
        else:
            quote(line)

    def _seconds_left(self, metrics: Mapping[str, Any], steps: int) -> float | None:
        """Go by the time since the first step, which includes evaluations and saves but not the start-up."""
        if "seconds" not in metrics:
            return None
        step, now = metrics["step"], time.monotonic()
        first, then = self._first = self._first or (step, now)
        return (steps - step) * ((now - then) / (step - first) if step > first else metrics["seconds"])


@contextmanager
def byte_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that shows progress on standard error: a bar on a terminal, and otherwise a line for each 10%
    if the total is at least a gigabyte."""
    if sys.stderr.isatty():
        columns = TextColumn(label), BarColumn(), DownloadColumn(), TimeRemainingColumn(), TextColumn("left")
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(label, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    shown = 0

    def show(done: int, total: int) -> None:
        nonlocal shown
        if total >= 10**9 and done * 10 // total > shown:
            shown = done * 10 // total
            print(f"{label}: {shown * 10}% of {size(total)}", file=sys.stderr, flush=True)

    yield show


def size(nbytes: int) -> str:
    for unit, name in ((10**12, "TB"), (10**9, "GB"), (10**6, "MB"), (10**3, "kB")):
        if nbytes >= unit:
            return f"{nbytes / unit:.2f} {name}"
    return f"{nbytes} B"
