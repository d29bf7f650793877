"""Reading a JSON Lines file, one object a line."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ductile.errors import InputError

MAX_LINE_CHARACTERS = 1 << 26


def read_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and object. Blank lines are skipped."""
    if path.exists() and not path.is_file():
        raise InputError(f"the data file {path} is a folder or a pipe. Give one JSONL file")
    try:
        with path.open("rb") as raw:
            encoding = encoding_of(raw.read(4))
        # Undecodable bytes become surrogates, so that they can be reported with their line.
        errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
        with path.open(encoding=encoding, errors=errors) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if line.strip():
                    try:
                        yield number, _parse(line)
                    except ValueError as error:
                        raise InputError(f"{path}, line {number}: {error}") from None
    except FileNotFoundError:
        raise InputError(f"the data file {path} does not exist") from None
    except OSError as error:
        raise InputError(f"the data file {path} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"the data file {path} is not valid {encoding}. Save it as UTF-8") from None


def encoding_of(first_bytes: bytes) -> str:
    return "utf-16" if first_bytes.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def _parse(line: str) -> dict[str, Any]:
    if len(line) > MAX_LINE_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_LINE_CHARACTERS:,} characters a line")
    try:
        line.encode()
        value = json.loads(line)
    except UnicodeError:
        raise ValueError("it is not UTF-8 text") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except json.JSONDecodeError as error:
        cause = "it is cut off, or is not JSON" if not line.endswith("\n") else "it is not a JSON object on one line"
        raise ValueError(f"{cause} ({error.msg.removesuffix(' at')} at character {error.pos + 1})") from None
    if not isinstance(value, dict):
        raise ValueError("each line must be one JSON object, with `text` or `input_ids`")
    return value
