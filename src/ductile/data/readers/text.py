"""Decoding a file's bytes to text, and splitting plain text into documents."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from ductile.data.source import MAX_ROW_CHARACTERS, TOO_LARGE, Documents, Record, refusal
from ductile.errors import InputError

BLOCK_CHARACTERS = 1 << 20
MAX_DOCUMENT_CHARACTERS = 1 << 20

DAMAGE = "\udfff"  # replaces undecodable bytes; a lone surrogate never occurs in decoded text

_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")
_MARK_UNDECODABLE = "ductile.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: ("\ud800", error.end))


def encoding_of(first_bytes: bytes, otherwise: str = "utf-8") -> str:
    """Detect UTF-8, UTF-16 or UTF-32 from a file's first 8 bytes or more. Failing that, return `otherwise`."""
    found = json.detect_encoding(first_bytes)
    # With no byte-order mark, the call takes any early zero byte for a wide encoding. That is right for JSON, but other
    # text may begin with any character, or be damaged. So the guess must give two Latin-1 characters.
    doubtful = found.endswith(("-le", "-be")) and not re.match("[\x01-\xff]{2}", first_bytes.decode(found, "replace"))
    return otherwise if found == "utf-8" or doubtful else found


def read_blocks(
    name: str, stream: IO[bytes], encoding: str | None, tolerate: Callable[[str], None] | None = None
) -> Iterator[str]:
    """Yield the text in blocks, with every line end as a line feed.

    A NUL or an undecodable byte raises. If `tolerate` is given, it is called with the cause instead, and the character
    becomes DAMAGE.
    """
    encoding = encoding_of(stream.read(8), encoding or "utf-8")
    stream.seek(0)
    line = 1
    undecodable = (
        f"it is not {encoding.removesuffix('-sig').upper()} text. "
        "Save the file as UTF-8, or set the source's `encoding`, such as cp1252"
    )
    with io.TextIOWrapper(stream, encoding, _MARK_UNDECODABLE) as text:
        try:
            while block := text.read(BLOCK_CHARACTERS):
                if bad := _NOT_TEXT.search(block):
                    cause = "it holds a NUL character, which is no text" if bad[0] == "\x00" else undecodable
                    if not tolerate:
                        line += block.count("\n", 0, bad.start())
                        raise refusal(name, f"line {line}", cause)
                    tolerate(cause)
                    block = _NOT_TEXT.sub(DAMAGE, block)
                line += block.count("\n")
                yield block
        except UnicodeError:
            raise refusal(name, f"line {line}", undecodable) from None


def split_lines(name: str, blocks: Iterable[str]) -> Iterator[str]:
    """Yield lines with their line ends. Only a line feed ends a line: U+2028 and the like are ordinary text."""
    rest, done = "", 0
    for block in blocks:
        first, end, others = block.partition("\n")
        rest += first
        if len(rest) > MAX_ROW_CHARACTERS:
            raise refusal(name, f"line {done + 1}", TOO_LARGE)
        if end:
            yield rest + end
            *whole, rest = others.split("\n")
            yield from (line + end for line in whole)
            done += 1 + len(whole)
    if rest := rest.removesuffix("\x1a"):  # the end-of-file mark of old Windows programs
        yield rest


def read_documents(name: str, blocks: Iterable[str], documents: Documents) -> Iterator[Record]:
    """Yield documents without their surrounding blank lines. A huge one is cut between lines, to bound the memory."""
    held: list[str] = []
    first = size = 0
    for number, line in enumerate(split_lines(name, blocks), 1):
        blank = line.isspace()
        ends = documents == "line" or (documents == "paragraph" and blank)
        if held and (ends or size + len(line) > MAX_DOCUMENT_CHARACTERS):
            yield f"line {first}", {"text": "".join(held).rstrip()}
            held, size = [], 0
        if held or not blank:
            first = first if held else number
            held.append(line)
            size += len(line)
    if held:
        yield f"line {first}", {"text": "".join(held).rstrip()}


def check_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise InputError(f"{name} is no known text encoding") from None
    return name
