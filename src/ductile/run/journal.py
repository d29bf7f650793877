"""A run's record of its starts, and reading a run folder's records back."""

import datetime
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ductile.files.durable import PathLike, locate, replace_file
from ductile.files.lines import read_lines
from ductile.state.schema import from_json, to_json

EVENTS = "events.jsonl"


@dataclass(frozen=True)
class Start:
    """A job began to train."""

    time: str
    step: int  # finished before it
    microbatches: int  # of the open window, likewise
    resumed: bool
    layout: dict[str, int | str]


def note_start(output: str, step: int, microbatches: int, resumed: bool, layout: dict[str, int | str]) -> None:
    """Call it on rank 0, with the run folder locked. A job that found no checkpoint starts the record afresh."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    starts = [*(read_starts(output) if resumed else ()), Start(now, step, microbatches, resumed, layout)]
    lines = (json.dumps({"event": "start", **to_json(start)}) + "\n" for start in starts)
    write_file(output, EVENTS, "".join(lines).encode())


def read_starts(output: str) -> list[Start]:
    starts = []
    for fields in read_objects(output, EVENTS):
        with suppress(ValueError):
            starts.append(from_json(Start, fields))
    return starts


def read_objects(output: str, name: str) -> Iterator[dict[str, Any]]:
    """A job may be writing the last line just now, so what is not a whole object is passed over."""
    for line in read_lines(locate(output) / name):
        with suppress(ValueError, RecursionError):
            if isinstance(fields := json.loads(line), dict):
                yield fields


def write_file(output: PathLike, name: str, data: bytes) -> None:
    replace_file(locate(output) / name, data)
