"""Removes credentials from URLs in any text that is stored or shown.

A token cannot be told from a user name, nor a signature from another parameter. So a URL's whole user information and
whole query are hidden.
"""

import re
from collections.abc import Callable
from typing import Any

HIDDEN = "***"

# A URL that went through `Path` has only one slash. A password may hold slashes and spaces; a port is not a password.
_USER = re.compile(
    r"(?<=[A-Za-z0-9]{2}:/)(/?)"
    r"(?:[^\s/:?\[]{0,256}:(?![0-9]{2,5}(?:[/?#\s]|$)|[\s:])(?:(?!://)[^\n@]){0,2048}@(?:[^\s?]*@)?|[^\s/?]{1,2048}@)"
)
# Except over HTTP, a `?` with no `name=` after it is a wildcard.
_QUERY = re.compile(r"((?i:https?:/)[^\s?#]{1,4096}[?#]|://[^\s?]{1,4096}\?(?=[\w.%-]+=))(\S+(?: \S*&\S+)*)")
_CLOSING = ".,:;'\")]>"  # punctuation of the surrounding sentence, which is kept


def redact(text: str) -> str:
    text = _USER.sub(rf"\1{HIDDEN}@", text)
    return _QUERY.sub(lambda match: match[1] + HIDDEN + match[2][len(match[2].rstrip(_CLOSING)) :], text)


def redact_all(data: Any) -> Any:
    """Redact every string in JSON data."""
    return map_strings(data, redact)


def map_strings(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, dict):
        return {key: map_strings(value, change) for key, value in data.items()}
    if isinstance(data, list):
        return [map_strings(value, change) for value in data]
    return change(data) if isinstance(data, str) else data
