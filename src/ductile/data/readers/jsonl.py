"""Streaming JSON objects from a file: one per line, pretty-printed, or in an array."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ductile.data.json_values import decode_at, describe_error
from ductile.data.source import MAX_ROW_CHARACTERS, TOO_LARGE, Record, Skip, at, refusal

# Concatenated files have byte-order marks or DOS end-of-file marks between their rows.
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_SPREAD = re.compile(r"[^\n]*+(?<=[{\[,])\n[ \t]")  # the start of a pretty-printed row
_MORE_LINES = re.compile(r"[^\n]*+\n\s*+\S")
_LONGEST_LITERAL = 16  # an error this close to the buffer's end may only mean that more must be read


def read_objects(name: str, blocks: Iterable[str], skip: Skip | None = None) -> Iterator[Record]:
    """Yield each object with its place.

    Broken JSON inside an array is never skipped, since the start of the next row cannot be found.
    """
    text = _Cursor(blocks)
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


class _Cursor:
    """A cursor in a stream of text, which buffers little more than the current value."""

    def __init__(self, blocks: Iterable[str]) -> None:
        self._blocks, self._buffer, self._at = iter(blocks), "", 0
        self.line = 1

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            assert space
            self._move(space.end())
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def skip(self) -> None:
        self._move(self._at + 1)

    def skip_row(self) -> None:
        """Move to the next line, or from a pretty-printed row to the next line that starts with `{`."""
        if self._buffer.find("\n", self._at) in (-1, len(self._buffer) - 1) and len(self._buffer) < MAX_ROW_CHARACTERS:
            self._read_more()
        start = "\n{" if _SPREAD.match(self._buffer, self._at) else "\n"
        while (found := self._buffer.find(start, self._at)) < 0:
            self._move(max(self._at, len(self._buffer) - 1))
            if not self._read_more():
                found = len(self._buffer)
                break
        self._move(found)

    def value(self) -> Any:
        while True:
            try:
                value, end = decode_at(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                open_ended = error.msg.startswith("Unterminated") or error.pos + _LONGEST_LITERAL > len(self._buffer)
                if open_ended and len(self._buffer) - self._at > MAX_ROW_CHARACTERS:
                    raise ValueError(TOO_LARGE) from None
                if not (open_ended and self._read_more()):
                    raise ValueError(self._explain(error)) from None
        if end - self._at > MAX_ROW_CHARACTERS:
            raise ValueError(TOO_LARGE)
        self._move(end)
        return value

    def _explain(self, error: json.JSONDecodeError) -> str:
        later = self._buffer.count("\n", self._at, error.pos)
        column = error.pos - max(self._buffer.rfind("\n", 0, error.pos), self._at - 1)
        where = describe_error(error, column) + (f" of line {self.line + later}" if later else "")
        last = not _MORE_LINES.match(self._buffer, error.pos)
        return f"it is cut off, or is not JSON ({where})" if last else f"it is not JSON ({where})"

    def _move(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Double the buffer, so that a long value is parsed only a few times. Returns False at the end."""
        more, wanted = [], min(len(self._buffer) - self._at, MAX_ROW_CHARACTERS + 1 - len(self._buffer) + self._at)
        for block in self._blocks:
            more.append(block)
            if (wanted := wanted - len(block)) <= 0:
                break
        if more:
            self._buffer, self._at = "".join([self._buffer[self._at :], *more]), 0
        return bool(more)
