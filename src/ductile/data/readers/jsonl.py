"""Reading JSON objects as a stream: one a line, spread over several lines, or in an array."""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ductile.data.source import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Record, Skip, at, refusal

# Files that were joined have byte-order marks, or old end-of-file marks, between their rows.
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_SPREAD = re.compile(r"[^\n]*+(?<=[{\[,])\n[ \t]")  # the start of a row that goes on, indented, on the next line
_MORE_LINES = re.compile(r"[^\n]*+\n\s*+\S")
_LONGEST_LITERAL = 16  # an error this near the end of what has been read may only mean that more is to come


class Decimal(float):
    """A number that remembers how it was written, since it may stand where text is meant."""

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


# A long list of weights has few distinct numbers, and shares their objects.
_DECODER = json.JSONDecoder(parse_float=functools.lru_cache(256)(Decimal), object_pairs_hook=_without_repeats)


def parse_json(text: str, what: str) -> Any:
    """JSON that is inside a string or a table's cell."""
    try:
        value, end = _decode(text.strip(), 0)
        if end < len(text.strip()):
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} is text, and is not JSON ({_cause(error, error.pos + 1)})") from None
    return value


def read_objects(name: str, blocks: Iterable[str], skip: Skip | None = None) -> Iterator[Record]:
    """Broken JSON inside an array is never skipped, since nothing says where the next row starts."""
    text = _Text(blocks)
    if text.peek() != "[":
        while text.peek():
            place, row = f"line {text.line}", None
            with at(name, place, skip):
                row = _as_row(text.value())
            if row is None:
                text.skip_row()
            else:
                yield place, row
        return
    text.skip()
    count = 0
    while (following := text.peek()) != "]":
        if not following or (count and following != ","):
            cause = "a comma or the array's end is missing" if following else "the array is cut off"
            raise refusal(name, f"line {text.line}", cause)
        if count:
            text.skip()
            if text.peek() == "]":
                break
        count += 1
        place, row = f"line {text.line}, row {count}", None
        with at(name, place):
            value = text.value()
        with at(name, place, skip):
            row = _as_row(value)
        if row is not None:
            yield place, row
    text.skip()
    if text.peek():
        raise refusal(
            name, f"line {text.line}", "there is more after the array's end. Each row must be one JSON object"
        )


def _as_row(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError('each row must be one JSON object, such as {"text": "..."}')
    return value


class _Text:
    """A position in a text of which only the current value need be in memory."""

    def __init__(self, blocks: Iterable[str]) -> None:
        self._blocks, self._held, self._at = iter(blocks), "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._held, self._at)
            assert space
            self._move(space.end())
            if self._at < len(self._held) or not self._read_more():
                return self._held[self._at : self._at + 1]

    def skip(self) -> None:
        self._move(self._at + 1)

    def skip_row(self) -> None:
        """To the next line; or, from a row of several lines, to the next that begins an object at the margin."""
        if self._held.find("\n", self._at) in (-1, len(self._held) - 1) and len(self._held) < MAX_ROW_CHARACTERS:
            self._read_more()
        start = "\n{" if _SPREAD.match(self._held, self._at) else "\n"
        while (found := self._held.find(start, self._at)) < 0:
            self._move(max(self._at, len(self._held) - 1))
            if not self._read_more():
                found = len(self._held)
                break
        self._move(found)

    def value(self) -> Any:
        while True:
            try:
                value, end = _decode(self._held, self._at)
                break
            except json.JSONDecodeError as error:
                open_ended = error.msg.startswith("Unterminated") or error.pos + _LONGEST_LITERAL > len(self._held)
                if open_ended and len(self._held) - self._at > MAX_ROW_CHARACTERS:
                    raise ValueError(TOO_LARGE) from None
                if not (open_ended and self._read_more()):
                    raise ValueError(self._explain(error)) from None
        if end - self._at > MAX_ROW_CHARACTERS:
            raise ValueError(TOO_LARGE)
        self._move(end)
        return value

    def _explain(self, error: json.JSONDecodeError) -> str:
        later = self._held.count("\n", self._at, error.pos)
        column = error.pos - max(self._held.rfind("\n", 0, error.pos), self._at - 1)
        where = _cause(error, column) + (f" of line {self.line + later}" if later else "")
        last = not _MORE_LINES.match(self._held, error.pos)
        return f"it is cut off, or is not JSON ({where})" if last else f"it is not JSON ({where})"

    def _move(self, to: int) -> None:
        self.line += self._held.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """As much again as is held, so that a long value is parsed only a few times."""
        more, wanted = [], min(len(self._held) - self._at, MAX_ROW_CHARACTERS + 1 - len(self._held) + self._at)
        for block in self._blocks:
            more.append(block)
            if (wanted := wanted - len(block)) <= 0:
                break
        if more:
            self._held, self._at = "".join([self._held[self._at :], *more]), 0
        return bool(more)


def _decode(text: str, start: int) -> tuple[Any, int]:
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


def _cause(error: json.JSONDecodeError, column: int) -> str:
    return f"{error.msg.removesuffix(' at')} at character {column}"
