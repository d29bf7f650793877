"""Handing a request to the ranks that a launcher starts.

The request is written to a file. A `kill -9` leaves that file behind, so URLs with credentials go in the environment.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from ductile.redaction import map_strings, redact
from ductile.state.schema import from_json, to_json

T = TypeVar("T")

_VARIABLE = "DUCTILE_HANDED_OVER"
_WITHHELD = "\0"  # stands in the file for a secret. No path or argument can contain it.


@contextmanager
def handing_over(request: object) -> Iterator[Path]:
    """Yields the request's file. Processes that are started inside the block can read it with `take_over`."""
    secrets: list[str] = []

    def withhold(text: str) -> str:
        if text != _WITHHELD and redact(text) == text:
            return text
        secrets.append(text)
        return _WITHHELD

    with tempfile.TemporaryDirectory(prefix="ductile-", ignore_cleanup_errors=True) as folder:
        (path := Path(folder, "request.json")).write_text(json.dumps(map_strings(to_json(request), withhold)))
        os.environ[_VARIABLE] = json.dumps(secrets)
        try:
            yield path
        finally:
            os.environ.pop(_VARIABLE, None)


def take_over(kind: type[T], path: Path) -> T:
    """Read the request that `handing_over` wrote, with its secrets put back."""
    secrets = iter(json.loads(os.environ.pop(_VARIABLE, "[]")))
    fields = json.loads(path.read_text())
    return from_json(kind, map_strings(fields, lambda text: next(secrets) if text == _WITHHELD else text))
