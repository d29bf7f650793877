"""Turns a chat into as few rows as possible, with each answer whole and after the prompt that inference would use.

The first candidate is the whole rendered chat. Answers are visited from last to first. One that the current row has
shortened, or has after a different context, starts a new row: its generation prompt followed by the answer.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ductile.data.chat.answers import Answers, shared_header
from ductile.data.chat.messages import Chat
from ductile.data.chat.rendering import TOOLS, ChatPart, Rendering
from ductile.data.chat.template import Template, TemplateError
from ductile.data.fields import check_surrogates
from ductile.data.source import MAX_ROW_CHARACTERS, Settings

Span = tuple[int, int, float]
"""A character range's start, stop and loss weight. Where two spans overlap, the later one wins."""

MAX_REPEATED_MESSAGES = 100_000
MAX_REPEATED_CHARACTERS = MAX_ROW_CHARACTERS  # since a chat's rows are all in memory at once
# Rendering a prompt costs as much as rendering the chat. So after this many prompts in one row, a prompt is rendered
# only for a new kind of turn.
_PROMPTS_WRITTEN = 8

# How closely the text before an answer must match its generation prompt. `exact`: fully. `plain`: it may lack the
# prompt's empty or just opened reasoning block. `any`: not at all, because the answer is only context.
_Match = Literal["exact", "plain", "any"]


@dataclass
class ChatRow:
    text: str
    rendering: Rendering  # covers all of `text`, or all but its last answer
    spans: list[Span] = field(default_factory=list)
    answers: dict[int, str] = field(default_factory=dict)  # each trained answer's stop token, by message index
    headers: dict[object, str] = field(default_factory=dict)  # the answer header for each kind of turn
    prompts_written: int = 0

    def learn(self, index: int, span: Span, stop: str) -> None:
        self.spans.append(span)
        self.answers[index] = stop

    def ends(self, chat: Chat) -> dict[str, int]:
        """Count the answers that end in each token. Tool calls count as 0, so an export's EOS is a plain answer's."""
        counts = dict.fromkeys(filter(None, self.answers.values()), 0)
        for index, stop in self.answers.items():
            if stop and "tool_calls" not in chat.messages[index]:
                counts[stop] += 1
        return counts


def write_chat(template: Template, chat: Chat, settings: Settings) -> tuple[list[ChatRow], list[str]]:
    """Return the rows in the order of their answers, and notes for the user."""
    writer = _Writer(template, chat, settings)
    rows = writer.rows()
    for row in rows:
        check_surrogates(row.text, "the chat")
    notes = [f"data.allow_dropped lets the chat template leave out {kind}" for kind in sorted(writer.answers.dropped)]
    for name in sorted(settings.template_variables.keys() - template.jinja(chat.tools).words):
        notes.append(f"the chat template does not read `{name:.40}` of data.template_variables")
    if len(rows) > 1:
        notes.append("a chat became several rows, since its template writes earlier turns in another way")
    return rows, notes


def _too_many_rows(limit: str) -> ValueError:
    return ValueError(
        f"its answers need rows of their own, and those are over the limit of {limit} in all. Cut it into shorter chats"
    )


class _Writer:
    def __init__(self, template: Template, chat: Chat, settings: Settings) -> None:
        self._template, self._chat, self._train_prompts = template, chat, settings.train_prompts
        self.answers = Answers(template, chat, settings.allow_dropped)
        self._all = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        self._learned = [index for index in self._all if chat.weights[index]]
        self._previous = dict(zip(self._learned, [TOOLS, *self._learned], strict=False))
        self._always_needed = [TOOLS, 0] if chat.messages[0]["role"] == "system" else [TOOLS]
        self._whole = self.answers.rendering(chat.messages)

    def rows(self) -> list[ChatRow]:
        chat, whole = self._chat, self._whole
        known = self._template.jinja(chat.tools).words
        for name, value in chat.own_variables.items():  # ignoring a flag loses no text
            if name not in known and isinstance(value, str | list | dict) and value:
                self.answers.require([ChatPart("variables", f"{name!r:.40} of `chat_template_kwargs`", ())], TOOLS)
        if chat.unused_system:
            part = ChatPart("system", "`system`, since the messages begin with another", ())
            self.answers.require([part], TOOLS, "Remove one")
        if chat.messages[-1]["role"] == "assistant" and not self.answers.stop(whole, len(chat.messages) - 1):
            whole.text = whole.text.rstrip() + self._template.eos  # a model must learn to stop

        rows = [ChatRow(whole.text, whole)]
        if not all(self._add(rows[0], index, "plain") for index in reversed(self._learned)):
            rows = self._split()
        trailing = range(self._learned[-1] + 1 if self._learned else TOOLS, len(chat.messages))
        if self._train_prompts:
            for index in trailing:
                self.answers.require(whole.lost_from_context(index), index)
        if len(rows) > 1 and not rows[0].answers and not (self._train_prompts and trailing):
            del rows[0]
        rows.reverse()
        for row, earlier in zip(rows, [None, *rows], strict=False) if self._train_prompts else ():
            row.spans[:0] = self._prompt_spans(row, earlier)
        return rows

    def _split(self) -> list[ChatRow]:
        """Split the chat into rows, and return them in reverse order."""
        rows, repeated, characters = [ChatRow(self._whole.text, self._whole)], 0, 0
        for index in reversed(self._learned):
            if self._add(rows[-1], index, "exact"):
                continue
            if (repeated := repeated + index) > MAX_REPEATED_MESSAGES:
                raise _too_many_rows(f"{MAX_REPEATED_MESSAGES:,} messages")
            prompt = self.answers.prompt(index)
            if (characters := characters + len(prompt)) > MAX_REPEATED_CHARACTERS:
                raise _too_many_rows(f"{MAX_REPEATED_CHARACTERS:,} characters")
            earlier = self._chat.messages[:index]
            prompted = self.answers.rendering(earlier, add_prompt=True) if earlier else self._whole
            for place, lost in self._lost_before(prompted, index):
                self.answers.require(lost, place)
            following = self.answers.stop(self._whole, index)
            answer = self.answers.alone(index, prompt, prompted, following[1] if following else self._template.eos)
            if not rows[-1].text.startswith(prompt + answer.text[: answer.end]):
                rows.append(ChatRow(prompt + answer.text, prompted))
            rows[-1].learn(index, (len(prompt), len(prompt) + answer.end, self._chat.weights[index]), answer.stop)
        return rows

    def _lost_before(self, rendering: Rendering, index: int) -> Iterator[tuple[int, list[ChatPart]]]:
        """Yield the context that the answer at `index` needs and the template omitted, by message index.

        That context is the tools, the system message, and the messages since the previous trained answer.
        """
        for place in (*self._always_needed, *range(self._previous[index] + 1, index)):
            yield place, rendering.lost_from_context(place)

    def _add(self, row: ChatRow, index: int, match: _Match) -> bool:
        """Add the answer's span to `row` and return True, if the answer is whole there and has its context."""
        rendering = row.rendering
        lost = [*rendering.lost(index), *(part for _, parts in self._lost_before(rendering, index) for part in parts)]
        if not (self.answers.accepts(lost) and rendering.in_order(index)):
            return False
        stop = self.answers.stop(rendering, index)
        if stop is None or (start := self._start(row, index, match)) is None:
            return False
        header = row.text[rendering.before(index) : start]
        if start > (rendering.first(index) or 0) or self.answers.opens_twice(header, rendering, index, start):
            return False
        row.learn(index, (start, stop[0], self._chat.weights[index]), stop[1])
        return True

    def _start(self, row: ChatRow, index: int, match: _Match) -> int | None:
        """Return where the model would start to generate the answer, or None if the text before it does not match."""
        rendering, kind = row.rendering, self._kind(row.rendering, index)
        anchor, first = rendering.before(index), rendering.first(index)
        if row.prompts_written < _PROMPTS_WRITTEN or kind not in row.headers:
            row.prompts_written += 1
            try:
                prompt = self.answers.prompt(index)
            except TemplateError:  # as for a greeting before the first user message, which has no prompt
                return extent[0] if (extent := rendering.extent(index)) else None
            if row.text.startswith(prompt):
                row.headers[kind] = prompt[anchor:]
                return len(prompt)
            if match == "exact" or not index:
                return None
            prompted = self.answers.rendering(self._chat.messages[:index], add_prompt=True)
            contexts = row.text[:anchor], prompt[: prompted.before(index)]
            if (
                match == "plain"
                and len(set(map(tags.without_empty if (tags := self.answers.tags) else str, contexts))) > 1
            ):
                return None
            row.headers[kind] = prompt[prompted.before(index) :]
        header = row.headers[kind]
        shared = shared_header(header, row.text[anchor:first])
        if match == "exact" and shared < len(header):
            return None
        return (
            None if match == "plain" and header[shared:].strip() and rendering.has_reasoning(index) else anchor + shared
        )

    def _kind(self, rendering: Rendering, index: int) -> object:
        """Return a key of everything that a turn's header and context are known to depend on."""
        messages = self._chat.messages
        before = messages[index - 1]["content"]
        return (
            tuple((m["role"], "tool_calls" in m, m.get("name")) for m in messages[max(index - 2, 0) : index + 2]),
            before[len(before.rstrip()) :],
            rendering.has_reasoning(index),
            bool(rendering.lost(self._previous.get(index, TOOLS))),
        )

    def _prompt_spans(self, row: ChatRow, earlier: ChatRow | None) -> Iterator[Span]:
        """Under `train_prompts`, yield spans for messages whose weight is not 1, and for text trained in an earlier
        row.
        """
        rendering, done = row.rendering, max(earlier.answers) if earlier else -1
        if row.answers.keys() == {0}:
            return
        for index in range(max(done, 0), len(rendering.messages)):
            weight, extent = self._chat.weights[index], rendering.extent(index)
            if self._chat.messages[index]["role"] != "assistant":
                if weight != 1 and extent and extent[0] < extent[1]:
                    yield *extent, weight
            elif index == done or not weight:
                stop = self.answers.stop(rendering, index)
                end = stop[0] if stop else extent[1] if extent else rendering.before(index)
                start = 0 if index == done else self._start(row, index, "any")
                first = extent[0] if extent else rendering.before(index)
                yield first if start is None else min(start, first), end, 0.0
