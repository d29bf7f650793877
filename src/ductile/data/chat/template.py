"""A model's chat template and the tokens that end its answers. No state is kept between rows."""

import datetime
import functools
import inspect
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from ductile.data.chat.messages import FORMAT_KEYS, Message
from ductile.data.chat.reasoning import Tags, tags_of
from ductile.data.source import SetupError, one_line

# Keeps the bits: some templates write today's date, and a run may be resumed tomorrow.
DATE = datetime.datetime(2025, 1, 1)
_DIRECTIVES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFGhHIjklmMpRSTuUVwWxXyYzZ"]
_RANDOM = re.compile(r"\|\s*random\s*(\(\s*\)\s*)?[-|)}%~+]|\blipsum\(")
TAG = re.compile(r"<[^<>\s'\"]{1,40}>|\[/?[A-Z_]{1,40}\]")

SHIPPED = {"chatml": Path(__file__).with_name("chatml.jinja")}
"""The templates that `data.chat_template` can name in place of a file."""


class TemplateError(ValueError):
    """The chat template raised an error while rendering."""


@dataclass(frozen=True)
class Jinja:
    """One template's source, and what can be read from it."""

    source: str
    words: frozenset[str]
    tags: re.Pattern[str]  # matches the tags in the source, which the template may search messages for
    reasoning: Tags | None

    @staticmethod
    @functools.lru_cache(maxsize=8)
    def of(source: str) -> "Jinja":
        if _RANDOM.search(source):
            raise SetupError("the model's chat template draws at random. Set data.chat_template to one that does not")
        reasoning = tags_of(source)
        tags = {*TAG.findall(source), *((reasoning.opening, reasoning.closing) if reasoning else ())}
        named = "|".join(map(re.escape, sorted(tags, key=lambda tag: (-len(tag), tag)))) or "(?!)"
        return Jinja(_dated(source), frozenset(re.findall(r"\w+", source)), re.compile(f"({named})"), reasoning)


class Template:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.eos: str = tokenizer.eos_token or ""
        stops = [self.eos, *tokenizer.convert_ids_to_tokens(sorted(stop_ids))]
        self.stops: tuple[str, ...] = tuple(token for token in dict.fromkeys(stops) if token)
        added = sorted(tokenizer.added_tokens_decoder.values(), key=lambda token: -len(token.content))
        self._added: tuple[str, ...] = tuple(token.content for token in added if token.content.strip())
        self._special: tuple[str, ...] = tuple(token.content for token in added if token.special)
        self._options = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"} - {"documents"}

    def jinja(self, tools: Sequence[Any] | None) -> Jinja:
        if not self._tokenizer.chat_template:
            raise SetupError(
                "this row is a chat, and the model has no chat template. Use the model's instruction-tuned version, "
                "or set data.chat_template to `chatml` or to a Jinja file"
            )
        return Jinja.of(self._tokenizer.get_chat_template(None, tools))

    def render(
        self, messages: Sequence[Message], tools: Sequence[Any] | None, variables: Mapping[str, Any], add_prompt: bool
    ) -> str:
        jinja = self.jinja(tools)
        for name in sorted(self._options.intersection(variables)):
            raise SetupError(f"`{name}` cannot be a template variable: it is an argument of apply_chat_template")
        # Other keys are the user's own metadata, and are passed on only if the template mentions them.
        given = [{k: v for k, v in message.items() if k in FORMAT_KEYS or k in jinja.words} for message in messages]
        try:
            return self._tokenizer.apply_chat_template(
                given, tools, chat_template=jinja.source, add_generation_prompt=add_prompt, tokenize=False, **variables
            )
        except Exception as error:  # a template may raise anything
            raise TemplateError(f"the model's chat template refuses it: {one_line(error)}") from None

    def closing_token(self, after: str, jinja: Jinja) -> str | None:
        """Return the token that ends an answer. `after` is the text that follows the last answer's content."""
        last = self.last_token(after)
        # Prefer the last token, unless it ends the whole chat or may belong to an unconditional generation prompt.
        if last and last not in self.stops and "add_generation_prompt" in jinja.words:
            return last
        after = after.lstrip()
        return next((token for token in self._added if after.startswith(token)), None)

    def last_token(self, text: str) -> str | None:
        """Return the special token that `text` ends with, ignoring trailing white space."""
        text = text.rstrip()
        return next(token for token in self._special if text.endswith(token)) if text.endswith(self._special) else None

    def end_of_turn(self, text: str, variables: Mapping[str, Any]) -> str | None:
        """Return the last token of `text` if it is one that ends an answer, as in text rendered by a template."""
        if (token := self.last_token(text[-256:])) is None or token in self.stops:
            return token
        trial = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "~7~"}]
        try:
            after = self.render(trial, None, variables, add_prompt=False).rpartition("~7~")[2]
        except ValueError:
            return None
        return token if token == self.closing_token(after, self.jinja(None)) else None


def written_by(tokenizer: Any) -> str:
    """Return the text that a tokenizer's chat templates write of their own.

    That is their literal text, without comments and what they only compare with, and a short rendered chat, which
    shows the tokens that they put together from parts.
    """
    given = tokenizer.chat_template or {}
    chat = [{"role": role, "content": "?"} for role in ("system", "user", "assistant", "user")]
    texts: list[str] = []
    for source in given.values() if isinstance(given, dict) else [given]:
        with suppress(jinja2.TemplateError):  # which rendering the data reports
            # transformers has a tag of its own for marking answers.
            plain = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", source)
            texts += _literals(jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain))
        for messages in (chat, chat[1:]):
            with suppress(Exception):  # a template may raise anything
                options = {"chat_template": _dated(source), "add_generation_prompt": True, "tokenize": False}
                texts.append(tokenizer.apply_chat_template(messages, **options))
    return "\n".join(texts)


def _literals(node: jinja2.nodes.Node) -> Iterator[str]:
    if isinstance(node, jinja2.nodes.TemplateData):
        yield node.data
    elif isinstance(node, jinja2.nodes.Const) and isinstance(node.value, str):
        yield node.value
    elif not isinstance(node, jinja2.nodes.Compare):
        for child in node.iter_child_nodes():
            yield from _literals(child)


def _dated(source: str) -> str:
    """Shadow transformers' `strftime_now` with a macro that formats a fixed date."""
    if "strftime_now" not in source:
        return source
    values = json.dumps([[directive, DATE.strftime(directive)] for directive in _DIRECTIVES])
    return (
        "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{% set date = namespace(text=part) %}"
        f"{{% for directive, value in {values} %}}"
        "{% set date.text = date.text.replace(directive, value) %}{% endfor %}"
        "{{ date.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n" + source
    )
