"""`events.jsonl`, the log of a run's starts and restarts, and a reader for a run folder's JSON Lines files."""

import datetime
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ductile.files.durable import PathLike, locate, replace_file
from ductile.files.lines import read_lines
from ductile.redaction import redact
from ductile.state.schema import from_json, to_json

EVENTS = "events.jsonl"


@dataclass(frozen=True)
class Start:
    """The event of a job starting to train."""

    time: str
    step: int  # the steps that were finished before this start
    microbatches: int  # the microbatches that the open window already had
    resumed: bool
    layout: dict[str, int | str]
    notices: tuple[str, ...] = ()  # what the job told the user, such as accepted changes and rows left out


def note_start(
    output: str, step: int, microbatches: int, resumed: bool, layout: dict[str, int | str], notices: Sequence[str] = ()
) -> None:
    """Log a start. Call it on rank 0, with the run folder locked. A job that does not resume clears the log first."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    start = Start(now, step, microbatches, resumed, layout, tuple(map(redact, notices)))
    starts = [*(read_starts(output) if resumed else ()), start]
    lines = (json.dumps({"event": "start", **to_json(start)}) + "\n" for start in starts)
    write_file(output, EVENTS, "".join(lines).encode())


def read_starts(output: str) -> list[Start]:
    starts = []
    for fields in read_objects(output, EVENTS):
        with suppress(ValueError):
            starts.append(from_json(Start, fields))
    return starts


def read_objects(output: str, name: str) -> Iterator[dict[str, Any]]:
    """Yield each line's JSON object. Other lines are skipped, because a running job may be writing the last one."""
    for line in read_lines(locate(output) / name):
        with suppress(ValueError, RecursionError):
            if isinstance(fields := json.loads(line), dict):
                yield fields


def write_file(output: PathLike, name: str, data: bytes) -> None:
    replace_file(locate(output) / name, data)
