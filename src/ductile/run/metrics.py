"""`metrics.jsonl`, which has exactly one line for each step, however often the job is killed and resumed."""

import itertools
import json
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any

from ductile.files.durable import exists, remove_file, writing
from ductile.files.lines import read_lines, replace_lines, upload
from ductile.files.location import Location, Remote
from ductile.run.evaluations import is_evaluated

METRICS = "metrics.jsonl"
_UPLOAD_SECONDS = 30


class Metrics:
    """A run's metrics file. It may be larger than memory, so it is always read one line at a time.

    An object store cannot append, so there the lines go to a temporary file that is uploaded at intervals.
    """

    def __init__(self, folder: Location) -> None:
        self._folder, self._path = folder, folder / METRICS
        self._copy: IO[bytes] | None = None
        self._next_upload = 0.0

    def close(self) -> None:
        if self._copy:
            with suppress(OSError):
                self._copy.close()

    def line_of(self, step: int) -> dict[str, Any] | None:
        """Return the metrics of `step`, from the file or from the lines saved with that step's rescue checkpoint."""
        start = b'{"step": %d' % step  # Matching this prefix avoids parsing every line.
        found = (json.loads(line) for line in self._lines(step) if line.startswith(start) and _step_of(line) == step)
        return next(found, None)

    def is_complete(self, step: int, *, evaluated: bool) -> bool:
        """Whether a run that ends at `step` has no rescued lines to merge and no interrupted evaluation to redo."""
        if exists(self._rescued(step)):
            return False
        line = self.line_of(step) if evaluated else None
        return line is None or is_evaluated(line)

    def resume(self, step: int) -> None:
        """Drop the lines after `step`, and merge in the lines that were saved with its rescue checkpoint."""
        self._replace(self._up_to(step))
        remove_file(self._rescued(step))

    def amend(self, metrics: Mapping[str, Any]) -> None:
        """Replace the last line."""
        self._replace(itertools.chain(self._up_to(metrics["step"] - 1), [_encode(metrics)]))

    def log(self, metrics: Mapping[str, Any]) -> None:
        with writing(self._path):
            if self._copy:
                self._copy.seek(0, os.SEEK_END)
                self._copy.write(_encode(metrics))
            else:
                with open(str(self._path), "ab") as file:
                    file.write(_encode(metrics))

    def upload_due(self) -> bool:
        return self._copy is not None and time.monotonic() > self._next_upload

    def sync(self) -> None:
        """Make the lines durable. A save calls this first, so that every step in a checkpoint has its line."""
        if not isinstance(self._path, Remote):
            with writing(self._path), self._path.open("ab") as file:
                os.fsync(file.fileno())
        elif self._copy:
            started = time.monotonic()
            try:
                with writing(self._path):
                    upload(self._copy, self._path)
            finally:  # Uploads take at most 1% of the time, even if the file is long or the store is down.
                self._next_upload = started + max(_UPLOAD_SECONDS, 100 * (time.monotonic() - started))

    def rescue(self, lines: Iterable[Mapping[str, Any]], step: int) -> None:
        """Write the lines that go with a rescue checkpoint. Any rank may call this.

        They go to a separate file, because the main file may be in use, or its last lines lost with rank 0's host.
        """
        replace_lines(self._rescued(step), map(_encode, lines))

    def _rescued(self, step: int) -> Location:
        return self._folder / f".metrics-to-step-{step}.jsonl"

    def _lines(self, step: int) -> Iterator[bytes]:
        yield from read_lines(self._path)
        yield from read_lines(self._rescued(step))

    def _up_to(self, step: int) -> Iterator[bytes]:
        last = 0
        for line in self._lines(step):
            if last < (number := _step_of(line)) <= step:
                yield line
                last = number

    def _replace(self, lines: Iterable[bytes]) -> None:
        if not isinstance(self._path, Remote):
            replace_lines(self._path, lines)
            return
        self.close()
        with writing(self._path):
            self._copy = tempfile.TemporaryFile(prefix="ductile-")  # noqa: SIM115
            self._copy.writelines(lines)
            upload(self._copy, self._path)


def _encode(metrics: Mapping[str, Any]) -> bytes:
    """JSON has no infinity and no NaN, so those become null."""
    return json.dumps(json.loads(json.dumps(metrics), parse_constant=lambda _: None)).encode() + b"\n"


def _step_of(line: bytes) -> int:
    """Return the line's step number, or 0 if the line is truncated or malformed."""
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        if line.endswith(b"\n") and type(step := json.loads(line)["step"]) is int:
            return step
    return 0
