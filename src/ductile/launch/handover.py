"""Handing a request to the ranks that a launcher starts.

It goes in a file, which a `kill -9` leaves behind. So a URL with credentials goes in the environment instead.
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
_WITHHELD = "\0"  # which no path and no argument can hold


@contextmanager
def handing_over(request: object) -> Iterator[Path]:
    """Yields the file for `take_over`, in processes that are started in the block."""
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
    secrets = iter(json.loads(os.environ.pop(_VARIABLE, "[]")))
    fields = json.loads(path.read_text())
    return from_json(kind, map_strings(fields, lambda text: next(secrets) if text == _WITHHELD else text))
