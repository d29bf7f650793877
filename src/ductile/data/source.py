"""Where rows come from, how they are to be read, and what a reader gives."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from ductile.errors import InputError
from ductile.redaction import redact

Format = Literal["auto", "json", "csv", "parquet", "text", "datasets"]
Shape = Literal["auto", "tokens", "text", "messages", "prompt_completion", "alpaca"]
Documents = Literal["file", "paragraph", "line"]
LongChats = Literal["drop", "truncate", "split", "refuse"]
BadRows = Literal["refuse", "skip"]
Droppable = Literal["content", "reasoning", "system", "tools", "tool_calls", "tool_results", "names", "variables"]

MAX_ROW_CHARACTERS = 1 << 26
MAX_DEPTH = 100
LEAST_AUTO_LENGTH = 512
TOO_LARGE = f"it is over the limit of {MAX_ROW_CHARACTERS:,} characters a row"
TOO_DEEP = f"it is nested too deeply: the limit is {MAX_DEPTH} levels"

Record = tuple[str, dict[str, Any]]
"""A place in a file, such as "line 3", and the fields that are there."""
Skip = Callable[[str, str], None]
"""Is told the place of a row that is left out as unreadable, and the cause."""


@dataclass(frozen=True)
class Source:
    """The recipe's keys of the same names say what these mean."""

    path: str
    format: Format = "auto"
    shape: Shape = "auto"
    columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None
    delimiter: str | None = None
    documents: Documents = "file"
    subset: str | None = None
    split: str | None = None
    for_evaluation: bool = False


@dataclass(frozen=True)
class Settings:
    """With the files and the tokenizer, all that decides the rows."""

    max_length: int
    vocabulary: int
    pack: bool = False
    train_prompts: bool = False
    long_chats: LongChats = "drop"
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    allow_dropped: tuple[Droppable, ...] = ()
    classifier: str = ""  # the architecture in the model's folder, if it is a classifier's
    bad_rows: BadRows = "refuse"
    stretch_to: int = 0  # a row that cannot be split may pass `max_length`, up to this

    @property
    def unsplit_limit(self) -> int:
        return max(self.max_length, self.stretch_to)


class SetupError(ValueError):
    """A row has shown a fault of the model or the recipe. To skip the row would not mend that."""


def refusal(name: str, place: str, cause: object) -> InputError:
    return InputError(f"{name}, {place}: {cause}")


def reject(name: str, place: str, cause: str, skip: Skip | None) -> None:
    """For a fault that ends with its row, so that reading could go on."""
    if not skip:
        raise refusal(name, place, cause) from None
    skip(place, cause)


@contextmanager
def at(name: str, place: str, skip: Skip | None = None) -> Iterator[None]:
    """Code that judges one row raises a plain ValueError, and this says where the row is. With `skip`, the error ends
    only the block."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        reject(name, place, str(error), None if isinstance(error, SetupError) else skip)


def one_line(error: BaseException) -> str:
    """A library's reason, short enough for a message."""
    return " ".join(redact(str(error)).split())[:300] or type(error).__name__
