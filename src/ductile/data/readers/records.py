"""Choosing a file's reader from its first bytes and its name."""

import functools
import gzip
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, cast

from ductile.data.fields import names_a_shape
from ductile.data.readers.arrow import read_parquet
from ductile.data.readers.jsonl import read_objects
from ductile.data.readers.locate import DataFile, reading
from ductile.data.readers.table import is_table, read_table
from ductile.data.readers.text import DAMAGE, encoding_of, read_blocks, read_documents
from ductile.data.source import Record, Skip, Source
from ductile.errors import InputError

_GZIP, _PARQUET = b"\x1f\x8b", b"PAR1"
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive or an office file. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an office file. Save it as CSV",
    b"%PDF": "a PDF file. Extract its text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zX": "compressed with xz. Unpack it, or use gzip",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself",
}
_JSON_START = re.compile(rb'(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\[]*(\{\s*("|$)|$)')
_JSON_ROWS = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def read_records(
    file: DataFile,
    source: Source,
    advance: Callable[[float], None],
    note: Callable[[str], None],
    skip: Skip | None = None,
) -> Iterator[Record]:
    """Yield a file's records. `advance` is called with the fraction of the file that has been read."""
    size = file.size()
    damage: list[str] = []
    with file.open() as raw, reading(file.name):
        stream = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if _start(raw).startswith(_GZIP) else raw
        for place, row in _reader(file, stream, source, note, skip, damage.append if skip else None):
            advance(1.0 if raw.closed else raw.tell() / size)
            if skip and damage and DAMAGE in json.dumps(row, ensure_ascii=False):
                skip(place, damage[-1])
            else:
                yield place, row


def _reader(
    file: DataFile,
    stream: IO[bytes],
    source: Source,
    note: Callable[[str], None],
    skip: Skip | None,
    tolerate: Callable[[str], None] | None,
) -> Iterator[Record]:
    start, kind = _start(stream), file.format if source.format == "auto" else source.format
    for magic, what in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise InputError(f"the data file {file.name} is {what}")
    if start.startswith(_PARQUET) or (kind == "parquet" and not start.startswith(b"{")):
        return read_parquet(file.name, stream, skip)
    if source.format == "auto" and file.suffix == ".bin" and not _JSON_START.match(start.replace(b"\0", b"")):
        raise InputError(
            f"{file.name} has no header and no index. If it holds token ids, set the source's `dtype`, such as uint16"
        )
    blocks = read_blocks(file.name, stream, source.encoding, tolerate)
    first = next(blocks, "")
    blocks = itertools.chain([first], blocks)
    if source.format == "auto" and _JSON_ROWS.match(first):
        kind = "json"
    is_header = functools.partial(names_a_shape, source=source)
    if kind == "text" and source.format == "auto" and source.documents == "file" and file.suffix != ".md":
        utf16 = encoding_of(start).startswith("utf-16")
        kind = "csv" if source.delimiter or is_table(file.name, first, is_header, utf16) else kind
    if kind == "csv":
        return read_table(file.name, blocks, source.delimiter, is_header, note, skip)
    if kind == "text":
        return read_documents(file.name, blocks, source.documents)
    if kind is None and first.lstrip()[:1] not in "{[":
        raise InputError(
            f"the name of {file.name} does not say what it is, and it is not JSON. Set the source's `format`"
        )
    return read_objects(file.name, blocks, skip)


def _start(stream: IO[bytes]) -> bytes:
    start = stream.read(32)
    stream.seek(0)
    return start
