"""The settings of a data source, the limits on a row, and errors that name a place in a file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from ductile.errors import InputError
from ductile.redaction import redact

Format = Literal["auto", "json", "csv", "parquet", "text", "datasets", "tokens"]
TokenType = Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"]
Shape = Literal["auto", "tokens", "text", "messages", "prompt_completion", "alpaca", "pair"]
RowKind = Literal["text", "pairs", "classes", "numbers"]
"""What an objective reads: text to predict, preference pairs, or texts that are labelled with classes or numbers."""
Documents = Literal["file", "paragraph", "line"]
LongChats = Literal["drop", "truncate", "split", "refuse"]
BadRows = Literal["refuse", "skip"]
Droppable = Literal["content", "reasoning", "system", "tools", "tool_calls", "tool_results", "names", "variables"]

MAX_ROW_CHARACTERS = 1 << 26
MAX_DEPTH = 100
LEAST_AUTO_LENGTH = 512  # the smallest row length that `max_length: auto` aims for
TOO_LARGE = f"it is over the limit of {MAX_ROW_CHARACTERS:,} characters a row"
TOO_DEEP = f"it is nested too deeply: the limit is {MAX_DEPTH} levels"

Record = tuple[str, dict[str, Any]]
"""A place in a file, such as "line 3", and the fields that are there."""
Skip = Callable[[str, str], None]
"""A callback that takes the place of an unreadable row and the cause. Readers get one under `bad_rows: skip`."""


@dataclass(frozen=True)
class Source:
    """Where data comes from and how to read it. The fields match the recipe keys of the same names."""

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
    kind: RowKind = "text"
    dtype: TokenType | None = None
    eos_id: int | None = None

    @property
    def names_tokens(self) -> bool:
        """Whether the keys say that the files are token files, whatever their names are."""
        return self.format == "tokens" or self.dtype is not None or self.eos_id is not None


@dataclass(frozen=True)
class Labels:
    """The outputs of a model that classifies or regresses."""

    names: tuple[str, ...]
    multi_label: bool = False  # a row may have any number of the classes


@dataclass(frozen=True)
class Settings:
    """Everything that determines the rows, besides the files and the tokenizer."""

    max_length: int
    vocabulary: int  # the model's vocabulary size
    pack: bool = False
    train_prompts: bool = False
    long_chats: LongChats = "drop"
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    allow_dropped: tuple[Droppable, ...] = ()
    classifier: str = ""  # the model's architecture name if it is a classifier, and otherwise empty
    bad_rows: BadRows = "refuse"
    stretch_to: int = 0  # a row that cannot be split may exceed `max_length`, up to this length
    labels: Labels | None = None  # for labelled rows

    @property
    def unsplit_limit(self) -> int:
        """The length limit for a row that cannot be split, such as a chat."""
        return max(self.max_length, self.stretch_to)


class SetupError(ValueError):
    """A row revealed a problem with the model or the recipe, so `bad_rows: skip` does not apply."""


def refusal(name: str, place: str, cause: object) -> InputError:
    return InputError(f"{name}, {place}: {cause}")


def reject(name: str, place: str, cause: str, skip: Skip | None) -> None:
    """Skip a bad row if `skip` is given, and otherwise raise. Use it only where reading can continue after the row."""
    if not skip:
        raise refusal(name, place, cause) from None
    skip(place, cause)


@contextmanager
def at(name: str, place: str, skip: Skip | None = None) -> Iterator[None]:
    """Add the file and the place to a ValueError raised in the block. With `skip`, report it there and continue."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        reject(name, place, str(error), None if isinstance(error, SetupError) else skip)


def one_line(error: BaseException) -> str:
    """Return a third-party error as one short line, with secrets redacted."""
    return " ".join(redact(str(error)).split())[:300] or type(error).__name__
