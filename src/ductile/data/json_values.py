"""Strict parsing of one JSON value: depth is limited, conflicting keys are errors, and floats keep their spelling."""

import functools
import json
from typing import Any

from ductile.data.source import MAX_DEPTH, TOO_DEEP


class WrittenFloat(float):
    """A float that remembers how it was written, in case its field turns out to be text."""

    __slots__ = ("spelling",)

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise ValueError(f"the key `{key:.40}` is there twice, with different values")
    return fields


# A long list of weights has few distinct numbers, so the cache lets them share objects.
_DECODER = json.JSONDecoder(parse_float=functools.lru_cache(256)(WrittenFloat), object_pairs_hook=_without_repeats)


def parse_json(text: str, what: str) -> Any:
    """Parse JSON that is embedded in a string or a table's cell. `what` names it in errors."""
    try:
        value, end = decode_at(text.strip(), 0)
        if end < len(text.strip()):
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} is text, and is not JSON ({describe_error(error, error.pos + 1)})") from None
    return value


def decode_at(text: str, start: int) -> tuple[Any, int]:
    """Return the JSON value that begins at `start`, and the offset of its end."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            inner = (
                item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
            )
            level = [child for children in inner for child in children if isinstance(child, dict | list)]
        if level:
            raise ValueError(TOO_DEEP)
    return value, end


def describe_error(error: json.JSONDecodeError, column: int) -> str:
    return f"{error.msg.removesuffix(' at')} at character {column}"
