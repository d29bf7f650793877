"""From bytes to characters, however the file was saved; and plain text as documents."""

import codecs
import io
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from ductile.data.source import MAX_ROW_CHARACTERS, TOO_LARGE, Documents, Record, refusal
from ductile.errors import InputError

BLOCK_CHARACTERS = 1 << 20
MAX_DOCUMENT_CHARACTERS = 1 << 20

DAMAGE = "\udfff"  # stands for what is no text. Decoding never gives it

_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")
_MARK_UNDECODABLE = "ductile.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: ("\ud800", error.end))


def encoding_of(first_bytes: bytes, otherwise: str = "utf-8") -> str:
    """By the byte-order mark; or, since no text holds a NUL, by where the first character's zero bytes are."""
    if first_bytes.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if first_bytes.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if first_bytes.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    zeros = "".join("x" if byte else "0" for byte in first_bytes[:4])
    return {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros, otherwise)


def read_blocks(
    name: str, stream: IO[bytes], encoding: str | None, tolerate: Callable[[str], None] | None = None
) -> Iterator[str]:
    """The text in blocks, with every line end as a line feed. It ends at the first character that is no text, unless
    `tolerate` is there to be told the cause. Such characters then become DAMAGE."""
    encoding = encoding_of(stream.read(4), encoding or "utf-8")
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
    """Lines with their ends. Only a line feed ends one: U+2028 and its kin are text."""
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
    """Blank lines around a document are no part of it. A huge one is cut between lines, which bounds the memory."""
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
