"""Every error that Ductile raises on purpose. A collective call raises the same one on all ranks."""

import difflib
from collections.abc import Iterable

from ductile.redaction import redact


class DuctileError(Exception):
    """The base of the errors below. Its message names the cause and needs no traceback."""

    exit_code = 1

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(DuctileError, ValueError):
    """An argument, recipe, model or file was refused. Nothing was changed."""

    exit_code = 2


class StateError(InputError):
    """A record or checkpoint is inconsistent, or does not fit what it was to be loaded into."""


class DamagedError(InputError):
    """A file is missing, cut short, altered, or not the one that its manifest lists."""


class RowError(InputError):
    """A row of a token file turned out to be bad when its turn came. A job saves its progress before it raises this."""


class NonFiniteError(DuctileError):
    """An infinity or NaN would have reached the weights or a checkpoint. Nothing was changed."""


class GridError(NonFiniteError):
    """A window's gradients did not suit the grid of its integer sums. It was emptied, and fits if it is run again."""


class StorageError(DuctileError):
    """A file could not be written. Earlier checkpoints are intact."""


class RankError(DuctileError):
    """Another rank did not come, or failed in a way that is not about the input. Starting again may help."""


def require_same(subject: str, what: str, first: object, second: object) -> None:
    if first != second:
        raise StateError(f"{subject}: {what} differs: {first} and {second}")


def nearest(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" for a mistyped word, or "" if nothing is close."""
    matches = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def some(names: Iterable[str], limit: int = 5) -> str:
    """Join the first few names for a message, and count the rest."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
