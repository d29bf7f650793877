"""The recipe's `data` keys."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationError, WrapValidator, model_validator

from ductile.data import source
from ductile.data.fields import FIELDS
from ductile.data.readers.text import check_encoding
from ductile.errors import nearest
from ductile.recipe.values import Count, Limit, Positive, Section, Share, Text


def _known_fields(columns: dict[str, str]) -> dict[str, str]:
    for field in columns.keys() - FIELDS.keys():
        raise ValueError(
            f"{field} is no field.{nearest(field, FIELDS)} Write `field: your column`, such as `text: body`"
        )
    return columns


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _one_character(delimiter: str) -> str:
    delimiter = {"\\t": "\t", "tab": "\t"}.get(delimiter, delimiter)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError("should be one character, or `tab`")
    return delimiter


class SourceKeys(Section):
    path: Text
    """a file, folder, glob or fsspec URL; or with `format: datasets`, a data set's name or folder"""
    name: Annotated[Text, Field(max_length=64, pattern=r"^[\w.-]+$")] | None = None
    """in `data.eval`, or in a mixture with `data.holdout`: also report this source's metrics, as in `eval_loss/NAME`"""
    weight: Limit | None = None
    """this source's relative share of a mixture's rows. Give it for every source or for none"""
    format: source.Format = "auto"
    """the file format. `auto` detects it from the file's first bytes and its name. `csv` includes TSV, and `tokens`
    is a [token file](token-files.md)"""
    shape: source.Shape = "auto"
    """which fields to train on, if a row fits several shapes. `messages` includes ShareGPT"""
    columns: Annotated[dict[Text, Text], AfterValidator(_known_fields)] = Field(default_factory=dict)
    """a map from Ductile's field names to your column names, such as `{text: body}`"""
    encoding: Annotated[Text, AfterValidator(check_encoding)] | None = None
    """the text encoding of a file that is not Unicode, such as `cp1252`"""
    delimiter: Annotated[Text, AfterValidator(_one_character)] | None = None
    """a table's column separator, if it is not a comma, tab, semicolon or bar"""
    documents: source.Documents = "file"
    """how a plain text file is split into documents"""
    dtype: source.TokenType | None = None
    """the type of the ids in a [token file](token-files.md) that has no header"""
    eos_id: Count | None = None
    """with `data.pack`, the token that ends a document in a token file. The default is the tokenizer's end token"""
    subset: Text | None = None
    """the configuration name of a Hugging Face data set"""
    split: Text | None = None
    """the data set's split. The default is `train`; in `data.eval` it is the validation or else the test split, if
    there is one"""
    revision: Text | None = None
    """the branch, tag or commit of [data on huggingface.co](hub.md#revisions)"""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.subset or self.split) and self.format != "datasets":
            raise ValueError("`subset` and `split` need `format: datasets`")
        if self.plain().names_tokens:
            if self.format not in ("auto", "tokens"):
                raise ValueError(f"`dtype` and `eos_id` are for token files, and not for `format: {self.format}`")
            if self.columns or self.encoding or self.delimiter or self.documents != "file":
                raise ValueError("a token file has no `columns`, `encoding`, `delimiter` or `documents`")
        return self

    def plain(self, kind: source.RowKind = "text") -> source.Source:
        """Return the keys that say how to read the source, as the data package's `Source`.

        `pin_recipe` has written the revision into the path.
        """
        return source.Source(**self.model_dump(exclude={"name", "weight", "revision"}), kind=kind)


def _as_sources(value: Any, handler: Any) -> Any:
    """Keep a single path as a string, and turn anything else into a tuple of sources, with errors that name one."""
    if not isinstance(value, dict | list | tuple):
        try:
            return handler(value)
        except ValidationError:
            raise ValueError("should be a path, a source or a list of them") from None
    sources = []
    for number, item in enumerate([value] if isinstance(value, dict) else value, 1):
        try:
            sources.append(SourceKeys.model_validate(item if isinstance(item, dict | SourceKeys) else {"path": item}))
        except ValidationError as error:
            raise ValueError(f"source {number}: {_explain(error)}") from None
    if not sources:
        raise ValueError("should have at least one source")
    if len({one.weight is None for one in sources}) > 1:
        raise ValueError("give a `weight` for every source or for none")
    return tuple(sources)


def _explain(error: ValidationError) -> str:
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    key = str(problem["loc"][0]) if problem["loc"] else ""
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key}." + (
            nearest(key, SourceKeys.model_fields) or f" The keys are {', '.join(SourceKeys.model_fields)}."
        )
    cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"the key {key} is required" if problem["type"] == "missing" else f"{key}: {cause}".removeprefix(": ")


Sources = Annotated[Text | tuple[SourceKeys, ...], WrapValidator(_as_sources)]


def sources_of(written: Sources) -> tuple[SourceKeys, ...]:
    return (SourceKeys(path=written),) if isinstance(written, str) else written


class Data(Section):
    train: Sources
    """the training data, as a path, a source, or a list of them: see [Data](data.md)"""
    eval: Sources | None = None
    """the evaluation data, written like `train` but without weights. See [Evaluation](evaluation.md)"""
    holdout: Positive | Share | None = None
    """take this many rows out of the training data, or below 1 this share of them, and evaluate on those"""
    max_length: Annotated[Positive, Field(ge=2)] | Literal["auto"] = "auto"
    """the most tokens in a row. `auto` fits the longest chat, with at least 512 and at most the model's context length.
    It is resolved at the first start and then kept"""
    pack: bool = False
    """pack several documents into each row. They do not attend to each other"""
    shuffle: bool = True
    """shuffle the rows, differently in each epoch"""
    train_prompts: bool = False
    """compute the loss on the prompts as well as the answers"""
    long_chats: Literal["auto", source.LongChats] = "auto"
    """what to do with a chat, or a prompt and completion, that is
    [longer than a row](data.md#long-rows-and-rows-left-out). `auto` drops it, but refuses to lose more than a tenth
    of the targets"""
    bad_rows: source.BadRows = "refuse"
    """what to do with rows that cannot be read. `skip` leaves them out and counts them"""
    chat_template: Text | None = None
    """a Jinja file, or [`chatml`](tokens.md#chatml), in place of the model's chat template. Exports include it"""
    template_variables: dict[Text, JsonValue] = Field(default_factory=dict)
    """variables for the chat template, such as `{enable_thinking: true}`. A row's `chat_template_kwargs` win"""
    allow_dropped: Annotated[tuple[source.Droppable, ...], BeforeValidator(_as_list)] = ()
    """the [parts of a chat](data.md#what-a-template-leaves-out) that its template may leave out"""
    cache: Text | None = None
    """the folder for tokenised data, `~/.cache/ductile` by default"""

    @model_validator(mode="after")
    def _each_evaluation_row_counts_once(self) -> Self:
        if self.eval and sources_of(self.eval)[0].weight is not None:
            raise ValueError("the sources of `eval` take no `weight`: each of their rows counts once")
        if any(one.name and not (one.weight and self.holdout) for one in sources_of(self.train)):
            raise ValueError(
                "a training source's `name` is for its held-out rows, so it needs a `weight` and `holdout`"
            )
        return self

    @property
    def name(self) -> str:
        """The paths of the training data, for use in messages."""
        return ", ".join(one.path for one in sources_of(self.train))
