"""Writing a chat with the model's own template, and finding its answers in the text.

Few templates mark their answers, and many write a turn differently once another follows it, so a shorter chat's text
need not begin a longer one's. Instead the chat is written a second time with marks around the other messages. An answer
is what lies between two of those: from where the model would begin to write, to its end token.
"""

import bisect
import datetime
import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ductile.data.fields import whole_characters
from ductile.data.messages import Chat
from ductile.data.source import one_line

Span = tuple[int, int, float]
"""Characters from, to, and their weight."""

# Keeps the bits: some templates write today's date, and a run may be resumed tomorrow.
DATE = datetime.datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

# Letters and digits pass through `trim` and `tojson` unchanged.
_MARK = re.compile(r"Qd7x(\d+)([OC])x7dQ")


def _mark(index: int, side: str) -> str:
    return f"Qd7x{index}{side}x7dQ"


class Template:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        if not tokenizer.chat_template:
            raise ValueError(
                "this row is a chat, and the model has no chat template. Use the model's instruction-tuned version, "
                "or set data.chat_template to a Jinja file"
            )
        self._tokenizer = tokenizer
        self._sources = {tools: _dated(tokenizer.get_chat_template(None, [] if tools else None)) for tools in (0, 1)}
        self._headers: dict[str, str] = {}

        trial = [{"role": role, "content": _mark(n, "C")} for n, role in enumerate(("user", "assistant") * 2)]
        parts = _MARK.split(self._render(trial, None))[::3]
        if len(parts) != 5:
            raise ValueError("the model's chat template does not write each message once")
        self._plain_header = parts[1]
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        between, after = parts[2].lstrip(), parts[4].lstrip()
        # A lone token between an answer and the next question only begins the next turn.
        several = sum(token in between for token in added) > 1
        closings = [token for token in added if after.startswith(token) or (several and between.startswith(token))]
        stops = [tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(sorted(stop_ids))]
        self._ends = [token for token in dict.fromkeys([*closings, *stops]) if token]
        # A model must learn to stop, also where its template gives it no token for that.
        closed = any(end in parts[4] for end in self._ends)
        self._added_end = "" if closed else tokenizer.eos_token or ""
        self._plain_closing = parts[2]

    def write(self, chat: Chat, prompts: bool) -> tuple[str, list[Span]]:
        """The text, and the span of each answer. With `prompts`, also of each other message that has its own weight."""
        messages, text = self._with_suitable_arguments(chat)
        _require_named(chat.tools or (), text, "tool")
        marks = self._marks(messages, chat.tools, text)
        openings = [*sorted(place for (_, side), place in marks.items() if side == "O"), len(text)]
        spans: list[Span] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            calls, weight = message.get("tool_calls", ()), chat.weights[index]
            start = marks.get((index - 1, "C"), marks.get((index, "O")))
            if start is not None:
                bound = openings[bisect.bisect_right(openings, start, hi=len(openings) - 1)]
                if (index - 1, "C") in marks:
                    start += _header_length(text[start:bound], self._header(messages[:index], chat.tools))
                spans.append((start, self._end(text, start, bound), weight))
            elif calls and not (spans and spans[-1][2] == weight):  # it has no content to mark, and is in that span
                raise ValueError("a tool call without content must follow a question, or an answer of its own weight")
            if calls:
                _require_named(calls, text[spans[-1][0] : spans[-1][1]], "call of")
        if self._added_end and spans and messages[-1]["role"] == "assistant":
            text = text.rstrip() + self._added_end
            spans[-1] = spans[-1][0], len(text), spans[-1][2]
        for index, weight in enumerate(chat.weights):
            if (
                prompts
                and weight != 1
                and messages[index]["role"] != "assistant"
                and messages[index]["content"].strip()
            ):
                if (index, "C") not in marks:
                    raise ValueError("a message with a weight cannot be found in what the model's chat template writes")
                spans.append((marks[index, "O"], marks[index, "C"], weight))
        return whole_characters(text, "the chat"), spans

    def _marks(self, messages: Sequence[dict[str, Any]], tools: Any, text: str) -> dict[tuple[int, str], int]:
        """Where the other messages open and close. An answer that none of them precedes has an opening of its own."""
        answers = {index for index, message in enumerate(messages) if message["role"] == "assistant"}
        filled = {index for index, message in enumerate(messages) if message["content"].strip()}
        alone = {index for index in answers & filled if index == 0 or index - 1 in answers}
        beside = {index for index in range(len(messages)) if {index - 1, index + 1} & answers} - answers
        # Marks may disturb a template that edits a message, most often the system's, so then it goes without them.
        for around in (beside | filled - answers, beside):
            if (marks := self._find(messages, tools, around, alone, text)) is not None:
                if lost := sorted(index for index in around | alone if (index, "O") not in marks):
                    raise ValueError(f"the model's chat template leaves out the {messages[lost[0]]['role']} message")
                return marks
        raise ValueError("its answers cannot be found in the text that the model's chat template writes")

    def _with_suitable_arguments(self, chat: Chat) -> tuple[list[dict[str, Any]], str]:
        """Most templates encode a call's arguments. The others print them, or add them to a string."""
        calls = [call["function"] for message in chat.messages for call in message.get("tool_calls", ())]
        try:
            text = self._render(chat.messages, chat.tools)
            if not any(call["arguments"] and repr(call["arguments"]) in text for call in calls):
                return chat.messages, text
        except ValueError:
            if not calls:
                raise
        messages = [
            message | {"tool_calls": list(map(_encoded, message["tool_calls"]))} if "tool_calls" in message else message
            for message in chat.messages
        ]
        return messages, self._render(messages, chat.tools)

    def _find(
        self, messages: Sequence[dict[str, Any]], tools: Any, around: set[int], before: set[int], text: str
    ) -> dict[tuple[int, str], int] | None:
        """Where each mark falls in `text`. None if the marks changed anything else."""
        marked = [
            _marked(message, index, index in around) if index in around or index in before else message
            for index, message in enumerate(messages)
        ]
        written = self._render(marked, tools)
        if _MARK.sub("", written) != text:
            return None
        places, removed = {}, 0
        for match in _MARK.finditer(written):
            places[int(match[1]), match[2]] = match.start() - removed
            removed += len(match[0])
        return places if all((index, "C") in places for index in around if (index, "O") in places) else None

    def _header(self, prompt: Sequence[dict[str, Any]], tools: Any) -> str:
        """What the model is given between the last message's content and its own first token."""
        role = prompt[-1]["role"]
        if role not in self._headers:
            messages = [*prompt[:-1], prompt[-1] | {"content": _mark(0, "C")}]
            asked, unasked = (self._render(messages, tools, ask).rpartition(_mark(0, "C"))[2] for ask in (True, False))
            ignores_asking = asked == unasked and self._plain_header.startswith(asked)
            self._headers[role] = self._plain_header if ignores_asking else asked
        return self._headers[role]

    def _end(self, text: str, start: int, bound: int) -> int:
        found = [at + len(end) for end in self._ends if (at := text.rfind(end, start, bound)) >= 0]
        if found:
            return max(found)
        at = text.rfind(self._plain_closing, start, bound) if bound < len(text) else -1
        return at if at >= 0 else bound

    def _render(self, messages: Sequence[dict[str, Any]], tools: Any, ask: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools, chat_template=self._sources[bool(tools)], add_generation_prompt=ask, tokenize=False
            )
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the model's chat template refuses it: {one_line(error)}") from None


def _require_named(tools: Iterable[Any], text: str, what: str) -> None:
    """A template that knows nothing of tools drops them without a word."""
    for tool in tools:
        if (name := tool["function"]["name"]) not in text:
            raise ValueError(f"the model's chat template leaves out the {what} {name!r:.40}. Set data.chat_template")


def _header_length(gap: str, header: str) -> int:
    """The gap may begin with the last white space of the message before, as it is or as JSON escapes it."""
    space = re.match(r"(?:\s|\\[nrt])*", gap)
    assert space
    shared = [_shared(gap[skip : skip + len(header)], header) for skip in range(space.end() + 1)]
    return shared.index(max(shared)) + max(shared)


def _shared(text: str, header: str) -> int:
    return next((at for at, letter in enumerate(text) if letter != header[at]), len(text))


def _marked(message: dict[str, Any], index: int, close: bool) -> dict[str, Any]:
    """The marks go inside the white space, which a template may trim."""
    content = message["content"]
    core = content.strip()
    before, _, after = content.partition(core) if core else (content, "", "")
    return message | {"content": f"{before}{_mark(index, 'O')}{core}{_mark(index, 'C') if close else ''}{after}"}


def _encoded(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _dated(source: str) -> str:
    source = _TODAY.sub(lambda match: json.dumps(DATE.strftime(match[2])), source)
    if "strftime_now(" in source:
        raise ValueError(
            "the model's chat template depends on today's date. Set data.chat_template to one that does not"
        )
    return source
