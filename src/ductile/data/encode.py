"""From a record's fields to tokens, labels and loss weights. Each row's text is tokenised once, as a whole."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ductile.data.chat.chat_rows import Span, write_chat
from ductile.data.chat.messages import Chat, alpaca_messages, chat_of, is_empty, messages_in, refuse_media
from ductile.data.chat.template import Template
from ductile.data.fields import as_list, as_text, as_weight
from ductile.data.rows import Row
from ductile.data.source import Settings, SetupError, Shape
from ductile.data.tokenise import Tokens, is_long, tokenise, tokenise_long
from ductile.nn.loss import IGNORED


@dataclass(frozen=True)
class Vocabulary:
    """A model's tokenizer, which is loaded only if a row needs it."""

    load: Callable[[], Any]
    digest: str  # changes whenever the tokenizer's output could
    stop_ids: Collection[int] = ()  # the tokens at which the model stops generating


@dataclass(frozen=True)
class TextRow:
    """A row before it is tokenised."""

    text: str
    weight: float
    answers: Sequence[Span] | None = None  # the character spans to train on, or None for the whole text
    templated: bool = False  # a chat template wrote the text, so it already has its special tokens
    ends: Mapping[str, int] = field(default_factory=dict)  # how many answers end in each token
    closed: bool = False  # a plain text that gets no end token, for example because it has one
    notes: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.text)


class Encoder:
    """Turns a record's fields into text with `text_rows`, and text into tokens with `encode`."""

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        self._vocabulary, self._settings = vocabulary, settings

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return self._vocabulary.load()

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self._tokenizer, self._vocabulary.stop_ids)

    def text_rows(self, shape: Shape, fields: Mapping[str, Any], row: Mapping[str, Any]) -> list[TextRow]:
        """Return a record's text rows: none if it is empty, and possibly several for a chat."""
        for key in ("labels", "token_weights"):
            if fields.get(key, "") != "":
                raise ValueError(f"`{key}` goes with `input_ids`, not with `{shape}`")
        weight = as_weight(fields.get("weight"), "`weight`")
        if shape == "text":
            text = as_text(fields["text"], "`text`")
            return [self._plain(text, weight, None)] if text.strip() else []
        refuse_media(row)
        if not getattr(self._tokenizer, "is_fast", False):
            raise SetupError("the model's tokenizer gives no offsets, so answers cannot be told from prompts")
        if shape == "prompt_completion":
            fields = {**fields, **{key: messages_in(fields[key]) for key in ("prompt", "completion")}}
        if shape == "prompt_completion" and not any(isinstance(fields[k], list) for k in ("prompt", "completion")):
            prompt, completion = (as_text(fields[key], f"`{key}`") for key in ("prompt", "completion"))
            text = prompt + completion
            answers = [(len(prompt), len(text), 1.0)] if completion.strip() else []
            return [self._plain(text, weight, answers)] if text.strip() else []
        chat = self._chat(shape, fields)
        if all(map(is_empty, chat.messages)):
            return []
        rows, notes = write_chat(self._template, chat, self._settings)
        return [TextRow(row.text, weight, row.spans, templated=True, ends=row.ends(chat), notes=notes) for row in rows]

    def whole_text(self, shape: Shape, fields: Mapping[str, Any], row: Mapping[str, Any]) -> TextRow | None:
        """Return a record as the input of a classifier, or None if it is empty.

        It gets no end token, so its tokens are those that the tokenizer or its chat template give at inference.
        """
        refuse_media(row)
        if shape == "prompt_completion":
            fields = {**fields, **{key: messages_in(fields[key]) for key in ("prompt", "completion")}}
        parts = {"text": ("text",), "prompt_completion": ("prompt", "completion")}.get(shape, ())
        if parts and (shape == "text" or not any(isinstance(fields[key], list) for key in parts)):
            text = "".join(as_text(fields[key], f"`{key}`") for key in parts)
            return TextRow(text, 1.0, closed=True) if text.strip() else None
        chat = self._chat(shape, fields)
        if all(map(is_empty, chat.messages)):
            return None
        # With no answer to learn and `train_prompts`, the writer gives one row and checks every message in it.
        chat = replace(chat, weights=[0.0] * len(chat.weights))
        (written,), notes = write_chat(self._template, chat, replace(self._settings, train_prompts=True))
        return TextRow(written.text, 1.0, templated=True, notes=notes)

    def _plain(self, text: str, weight: float, answers: Sequence[Span] | None) -> TextRow:
        """Make a row of plain text. Text that was rendered by a chat template beforehand gets no second end token."""
        end = self._template.end_of_turn(text, self._settings.template_variables)
        ends = {end: 1} if end and end != self._template.eos else {}
        return TextRow(text, weight, answers, ends=ends, closed=end is not None)

    def _chat(self, shape: Shape, fields: Mapping[str, Any]) -> Chat:
        variables = self._settings.template_variables
        if shape == "alpaca":
            return chat_of(fields, [], alpaca_messages(fields), variables)
        if shape == "messages":
            return chat_of(fields, [], as_list(fields["messages"], "`messages`") or [], variables)
        prompt, completion = (
            fields[key] if isinstance(fields[key], list) else [{"role": role, "content": fields[key]}]
            for key, role in (("prompt", "user"), ("completion", "assistant"))
        )
        if self._settings.train_prompts:
            return chat_of(fields, [], [*prompt, *completion], variables)
        return chat_of(fields, prompt, completion, variables)

    def encode(self, text_rows: Sequence[TextRow]) -> Iterator[Callable[[], Row]]:
        """Tokenise the rows as one batch, and return a function for each that builds its `Row`.

        The caller runs the functions one by one, so that it can tell which row an error belongs to.
        """
        kinds: dict[tuple[bool, bool], list[int]] = {}
        for index, text_row in enumerate(text_rows):
            if not is_long(self._tokenizer, text_row.text):
                kinds.setdefault(_options(text_row), []).append(index)
        found: dict[int, Tokens] = {}
        for options, chosen in kinds.items():
            texts = [text_rows[index].text for index in chosen]
            found.update(zip(chosen, tokenise(self._tokenizer, texts, *options), strict=True))
        return (functools.partial(self._row, row, found.pop(index, None)) for index, row in enumerate(text_rows))

    def _row(self, text_row: TextRow, found: Tokens | None) -> Row:
        tokens, starts, stops = found or tokenise_long(self._tokenizer, text_row.text, *_options(text_row))
        end = self._tokenizer.eos_token_id
        ended = not text_row.templated and end is not None
        if ended and not text_row.closed and tokens[-1:].tolist() != [end]:
            tokens = np.append(tokens, np.int32(end))
        if not text_row.templated and len(tokens) > 2 and tokens[:2].tolist() == [self._tokenizer.bos_token_id] * 2:
            tokens, starts, stops = tokens[1:], starts[1:], stops[1:]  # the text already began with a BOS token
        if (most := tokens.max(initial=0)) >= (size := self._settings.vocabulary):
            raise ValueError(f"the tokenised text holds the token {most}, outside the model's vocabulary of {size}")
        if text_row.answers is None:
            return Row(tokens, tokens, np.broadcast_to(text_row.weight, len(tokens)))

        # Mask by position, never by token id: the end token may also be the padding token, and occurs in the prompt
        # too.
        weights = np.full(len(tokens), float(self._settings.train_prompts))
        for start, stop, weight in text_row.answers:  # searching for a Python int would copy the arrays each time
            weights[stops.searchsorted(np.int32(start), "right") : starts.searchsorted(np.int32(stop), "left")] = weight
        if ended and text_row.answers:
            weights[-1] = text_row.answers[-1][2]
        labels = np.where(weights > 0, tokens, np.int32(IGNORED))
        weights *= text_row.weight
        if weights.max(initial=0) > np.finfo(np.float32).max:
            raise ValueError("the row's weight times a message's weight is too large")
        return Row(tokens, labels, weights)


def _options(text_row: TextRow) -> tuple[bool, bool]:
    """Whether the tokenizer is to add its special tokens, and whether offsets are needed."""
    return not text_row.templated, text_row.answers is not None
