"""Taking the credentials out of URLs, in whatever is stored or shown.

Nothing tells a token from a user's name, or a signature from another parameter. So all of a URL's user information
goes, and all of its query.
"""

import re
from collections.abc import Callable
from typing import Any

HIDDEN = "***"

# One slash is what a URL keeps as a `Path`. A password may hold slashes and spaces, and a port is not one.
_USER = re.compile(
    r"(?<=[A-Za-z0-9]{2}:/)(/?)"
    r"(?:[^\s/:?\[]{0,256}:(?![0-9]{2,5}(?:[/?#\s]|$)|[\s:])(?:(?!://)[^\n@]){0,2048}@(?:[^\s?]*@)?|[^\s/?]{1,2048}@)"
)
# Except over HTTP, a `?` with no `name=` after it is a wildcard.
_QUERY = re.compile(r"((?i:https?:/)[^\s?#]{1,4096}[?#]|://[^\s?]{1,4096}\?(?=[\w.%-]+=))(\S+(?: \S*&\S+)*)")
_CLOSING = ".,:;'\")]>"  # of the sentence that a URL is in


def redact(text: str) -> str:
    text = _USER.sub(rf"\1{HIDDEN}@", text)
    return _QUERY.sub(lambda match: match[1] + HIDDEN + match[2][len(match[2].rstrip(_CLOSING)) :], text)


def redact_all(data: Any) -> Any:
    """In every string of some JSON data."""
    return map_strings(data, redact)


def map_strings(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, dict):
        return {key: map_strings(value, change) for key, value in data.items()}
    if isinstance(data, list):
        return [map_strings(value, change) for value in data]
    return change(data) if isinstance(data, str) else data
