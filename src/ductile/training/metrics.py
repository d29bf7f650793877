"""`metrics.jsonl`: one line a step, once, whatever happens to the job."""

import json
import math
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ductile.files.durable import Location, exists, is_remote, read_file, remove_file, replace_file, writing

METRICS = "metrics.jsonl"
_UPLOAD_SECONDS = 30


class Metrics:
    """An object store cannot append, so there the file is kept in memory, and uploaded now and then."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._path = folder, folder / METRICS
        self._held = bytearray() if is_remote(folder) else None
        self._next_upload = 0.0

    def line_of(self, step: int) -> dict[str, Any] | None:
        """That step's line, as it would stand after a resume there."""
        lines = self._up_to(step, read_file(self._path))
        return json.loads(lines[-1]) if lines and _step_of(lines[-1]) == step else None

    def is_complete(self, step: int, *, evaluated: bool) -> bool:
        """Of a run that ends there. Its last step may have been rescued, or its last evaluation cut short."""
        if exists(self._rescued(step)):
            return False
        line = self.line_of(step) if evaluated else None
        return line is None or "eval_loss" in line

    def resume(self, step: int) -> None:
        """Drop the lines after that step, and take in those that survivors left with its checkpoint."""
        found = read_file(self._path)
        self._replace(b"".join(self._up_to(step, found)), found)
        remove_file(self._rescued(step))

    def amend(self, metrics: Mapping[str, Any]) -> None:
        """Replace the last line."""
        found = read_file(self._path)
        self._replace(b"".join([*self._up_to(metrics["step"] - 1, found), _encode(metrics)]), found)

    def log(self, metrics: Mapping[str, Any]) -> None:
        if self._held is None:
            with writing(self._path), open(str(self._path), "ab") as file:
                file.write(_encode(metrics))
        else:
            self._held += _encode(metrics)

    def upload_due(self) -> bool:
        return self._held is not None and time.monotonic() > self._next_upload

    def sync(self) -> None:
        """Before a checkpoint, so that no step that it covers can be missing from the metrics."""
        if self._held is None:
            with writing(self._path), open(str(self._path), "ab") as file:
                os.fsync(file.fileno())
            return
        started = time.monotonic()
        try:
            replace_file(self._path, bytes(self._held))
        finally:  # A long file, or a store that is down, gets no more than a hundredth of the time.
            self._next_upload = started + max(_UPLOAD_SECONDS, 100 * (time.monotonic() - started))

    def rescue(self, lines: Iterable[Mapping[str, Any]], step: int) -> None:
        """From any rank. The file itself may be in use, or may have lost its last lines with rank 0's host."""
        replace_file(self._rescued(step), b"".join(map(_encode, lines)))

    def _rescued(self, step: int) -> Location:
        return self._folder / f".metrics-to-step-{step}.jsonl"

    def _up_to(self, step: int, found: bytes | None) -> list[bytes]:
        kept, last = [], 0
        for data in (found, read_file(self._rescued(step))):
            for line in (data or b"").splitlines(keepends=True):
                if last < (number := _step_of(line)) <= step:
                    kept.append(line)
                    last = number
        return kept

    def _replace(self, data: bytes, found: bytes | None) -> None:
        if data != found:
            replace_file(self._path, data)
        if self._held is not None:
            self._held[:] = data


def _encode(metrics: Mapping[str, Any]) -> bytes:
    line = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in metrics.items()}
    return json.dumps(line).encode() + b"\n"


def _step_of(line: bytes) -> int:
    """0 for a line that was cut off."""
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        if line.endswith(b"\n") and type(step := json.loads(line)["step"]) is int:
            return step
    return 0
