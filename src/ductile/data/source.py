"""Where rows come from, how they are to be read, and what a reader gives."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from ductile.errors import InputError

Format = Literal["auto", "json", "csv", "parquet", "text", "datasets"]
Shape = Literal["auto", "tokens", "text", "messages", "prompt_completion", "alpaca"]
Documents = Literal["file", "paragraph", "line"]
LongChats = Literal["drop", "split", "refuse"]
Droppable = Literal["content", "reasoning", "system", "tools", "tool_calls", "tool_results", "names", "variables"]

MAX_ROW_CHARACTERS = 1 << 26
MAX_DEPTH = 100
TOO_LARGE = f"it is over the limit of {MAX_ROW_CHARACTERS:,} characters a row"
TOO_DEEP = f"it is nested too deeply: the limit is {MAX_DEPTH} levels"

Record = tuple[str, dict[str, Any]]
"""A place in a file, such as "line 3", and the fields that are there."""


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


def refusal(name: str, place: str, cause: object) -> InputError:
    return InputError(f"{name}, {place}: {cause}")


@contextmanager
def at(name: str, place: str) -> Iterator[None]:
    """Code that judges one row raises a plain ValueError, and this says where the row is."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise refusal(name, place, error) from None


def one_line(error: BaseException) -> str:
    """A library's reason, short enough for a message."""
    return " ".join(str(error).split())[:300] or type(error).__name__
