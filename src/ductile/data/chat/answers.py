"""Finds each assistant answer's generation prompt, its text, and the token that ends it.

A header is the text that a template writes between the previous message and an answer's content.
"""

import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ductile.data.chat.messages import REASONING_KEYS, Chat, Message
from ductile.data.chat.rendering import ChatPart, Marked, Rendering, shared_length
from ductile.data.chat.template import TAG, Template, TemplateError

_PLACEHOLDER = "!~7~!"  # placeholder content, used to find the text that a template puts around an answer
_SWITCHES = ("enable_thinking", "thinking", "enable_reasoning")


@dataclass(frozen=True)
class Answer:
    """The text that follows a prompt."""

    text: str
    end: int  # the offset in `text` just after the stop token
    stop: str


class Answers:
    """The answers of one chat. What is learned about the template is cached for this chat only, not across rows."""

    def __init__(self, template: Template, chat: Chat, allowed: Collection[str]) -> None:
        self._template, self._chat, self._allowed = template, chat, allowed
        self._jinja = template.jinja(chat.tools)
        self.tags = self._jinja.reasoning
        self.dropped: set[str] = set()  # the kinds of part that the template omitted and `allow_dropped` permits
        self._closers: dict[bool, str | None] = {}
        self._encodes = False
        self._encodes = self._needs_encoded_arguments()

    def rendering(self, messages: Sequence[Message], add_prompt: bool = False) -> Rendering:
        return Rendering(self._render, self._jinja, messages, self._chat.tools, add_prompt)

    def prompt(self, index: int) -> str:
        """Return the text from which the model would generate the answer at `index`.

        Raises TemplateError if the template cannot render the chat up to there.
        """
        earlier = self._chat.messages[:index]
        prompt = self._render(earlier, self._chat.tools, True) if earlier else ""
        if earlier and "add_generation_prompt" in self._jinja.words:
            return prompt
        # The template has no generation prompt, so use the header that this answer shares with a plain answer.
        before, found, after = self._around_content(index)
        if not (found and before.startswith(prompt)) or (earlier and self._always_adds_prompt(index, prompt, after)):
            return prompt
        own = self._render(self._chat.messages[: index + 1], self._chat.tools, False)
        header = before[len(prompt) :].partition(self.tags.opening)[0] if self.tags else before[len(prompt) :]
        header = header[: shared_header(header, own[len(prompt) :])]
        return prompt + header if header.strip() else prompt

    def stop(self, rendering: Rendering, index: int) -> tuple[int, str] | None:
        """Return the end offset and the text of the stop token after an answer, or None if there is none.

        A token that only the exported model will stop at counts too.
        """
        text, extent = rendering.text, rendering.extent(index)
        start, bound = extent[1] if extent else rendering.before(index), rendering.after(index)
        for stops in (self._template.stops, self._closing_tokens(index)):
            if found := sorted((at + len(stop), stop) for stop in stops if (at := text.find(stop, start, bound)) >= 0):
                last = index + 1 == len(rendering.messages) and not rendering.has_prompt
                return found[-1 if last else 0][0], found[0][1]  # some templates add a last stop token to the chat
        return None

    def accepts(self, lost: Iterable[ChatPart]) -> bool:
        """Whether `allow_dropped` permits losing all these parts. If so, their kinds are recorded."""
        kinds = {part.kind for part in lost}
        if accepted := kinds.issubset(self._allowed):
            self.dropped |= kinds
        return accepted

    def require(self, lost: Iterable[ChatPart], index: int, advice: str = "Set data.chat_template") -> None:
        """Raise ValueError for the first lost part that `allow_dropped` does not permit."""
        for part in lost:
            if not self.accepts([part]):
                where = f" in {self._chat.describe(index)}" if index >= 0 else ""
                raise ValueError(
                    f"the model's chat template leaves out {part.name}{where}. {advice}, "
                    f"or accept that with `data.allow_dropped: [{part.kind}]`"
                )

    def opens_twice(self, header: str, rendering: Rendering, index: int, start: int) -> bool:
        """Whether the prompt opens a reasoning block, and the answer's reasoning then opens a second one."""
        if not (self.tags and self.tags.opened_by(header)):
            return False
        between = rendering.text[start : rendering.first(index)]
        return self.tags.opening in between or (self.tags.closing in between and rendering.has_reasoning(index))

    def alone(self, index: int, prompt: str, prompted: Rendering, otherwise: str) -> Answer:
        """Render one whole answer as the continuation of `prompt`. `otherwise` ends it if the template does not."""
        message, tags, header = self._chat.messages[index], self.tags, prompt[prompted.before(index) :]

        def body(message: Message) -> tuple[Rendering, int]:
            last = self.rendering([*self._chat.messages[:index], message])
            return last, len(prompt) if last.text.startswith(prompt) else self._start(last, index, header)

        last, start = body(message)
        lost = [part for part in last.lost(index) if part.kind not in self._allowed]
        closed = tags is not None and tags.closed_by(header)
        fits = last.text.startswith(prompt) or not tags or (last.has_reasoning(index) and not closed)
        if fits and not lost and not self.opens_twice(header, last, index, start):
            self.accepts(last.lost(index))
            return self._ended(last, index, start, otherwise)

        # The template edits the answer or gives it another header, so the answer is inserted as the data has it.
        reasoning, visible, plain = "", message["content"], message
        if tags:
            reasoning, visible = tags.split(visible, message.get("reasoning_content", ""))
            plain = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        if reasoning and (closed or ("reasoning" in self._allowed and not last.has_reasoning(index))):
            self.require([ChatPart("reasoning", "the reasoning", ())], index, self._advice_on_reasoning())
            reasoning = ""
        last, start = body(plain | {"content": visible})
        if edited := any(part.kind == "content" for part in last.lost(index)) and "content" not in self._allowed:
            last, start = body(plain | {"content": _PLACEHOLDER})
        self.require(last.lost(index), index)
        answer = self._ended(last, index, start, otherwise)
        text = answer.text
        if tags:
            empty, text = tags.split_empty(text)
            if tags.opened_by(header):
                reasoning = tags.after_opening(header, reasoning) or empty or tags.inside + tags.closing + tags.after
            elif not (reasoning or closed):
                text = answer.text
        text = reasoning + (text.replace(_PLACEHOLDER, visible) if edited else text)
        return Answer(text, answer.end + len(text) - len(answer.text), answer.stop)

    def _ended(self, last: Rendering, index: int, start: int, otherwise: str) -> Answer:
        if found := self.stop(last, index):
            return Answer(last.text[start:], found[0] - start, found[1])
        text = last.text[start:].rstrip() + otherwise
        return Answer(text, len(text), otherwise)

    def _start(self, last: Rendering, index: int, header: str) -> int:
        """Return where the last answer begins, in a rendering that does not start with that answer's prompt."""
        first = len(last.text) if (first := last.first(index)) is None else first
        start = anchor = last.before(index) if last.before(index) <= first else 0
        start += shared_header(header, last.text[anchor:first]) if anchor else 0
        # The prompt's header and the rendered one may differ in the middle and still have the same ending.
        ending = header.partition(self.tags.opening)[0][-200:] if self.tags else header[-200:]
        for cut in range(len(ending.rstrip()) - 3):
            if (at := last.text.rfind(ending[cut:], anchor, first)) >= 0:
                return max(start, at + len(ending) - cut)
        return start or first

    def _closing_tokens(self, index: int) -> Iterable[str]:
        """Yield the tokens with which the template ends an answer. A base model does not stop at them yet."""
        if False not in self._closers:
            self._closers[False] = None
            with suppress(TemplateError):
                self._closers[False] = self._template.closing_token(self._around_content(index)[2], self._jinja)
        if closer := self._closers[False]:
            yield closer
        if closer and "tool_calls" in self._chat.messages[index]:
            if True not in self._closers:
                text = self._render(self._chat.messages[: index + 1], self._chat.tools, False)
                self._closers[True] = None if text.rstrip().endswith(closer) else self._template.last_token(text)
            yield from filter(None, [self._closers[True]])

    def _always_adds_prompt(self, index: int, prompt: str, after: str) -> bool:
        """Whether the template writes a generation prompt at the end of any chat. `after` follows a last answer."""
        more = [{"role": "assistant", "content": _PLACEHOLDER}, {"role": "user", "content": "?"}]
        longer = self._render([*self._chat.messages[:index], *more], self._chat.tools, False)
        return after.endswith(prompt[-8:]) and not longer.rpartition(_PLACEHOLDER)[2].startswith(after.rstrip())

    def _around_content(self, index: int) -> tuple[str, str, str]:
        """Render the chat with a placeholder answer at `index`, and return the text before it, itself and the text
        after.
        """
        messages = [*self._chat.messages[:index], {"role": "assistant", "content": _PLACEHOLDER}]
        before, found, after = self._render(messages, self._chat.tools, False).rpartition(_PLACEHOLDER)
        return before, found, after if found else ""

    def _advice_on_reasoning(self) -> str:
        if switch := next((name for name in _SWITCHES if name in self._jinja.words), None):
            return f"Switch thinking on, as with `{switch}: true` in data.template_variables or `chat_template_kwargs`"
        return "Set data.chat_template"

    def _render(self, messages: Sequence[Message], tools: Sequence[Any] | None, add_prompt: bool) -> str:
        if self._encodes:
            messages = [_with_encoded_arguments(message) for message in messages]
        return self._template.render(messages, tools, self._chat.variables, add_prompt)

    def _needs_encoded_arguments(self) -> bool:
        """Whether tool call arguments must be passed as JSON text, because the template does not encode them itself."""
        if not any("tool_calls" in message for message in self._chat.messages):
            return False
        marked = Marked(self._chat.messages, None, self._jinja)
        calls = [call["function"] for message in marked.messages for call in message.get("tool_calls", ())]
        try:
            text = self._render(marked.messages, self._chat.tools, False)
        except TemplateError:
            return True
        return any(repr(call["arguments"]) in text for call in [call for call in calls if call["arguments"]][-1:])


def shared_header(header: str, text: str) -> int:
    """Return the length of the common prefix of `header` and `text`, without ending inside a tag."""
    shared = shared_length(header, text)
    return next((tag.start() for tag in TAG.finditer(header) if tag.start() < shared < tag.end()), shared)


def _with_encoded_arguments(message: Message) -> Message:
    def encoded(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return message | {"tool_calls": list(map(encoded, message["tool_calls"]))} if "tool_calls" in message else message
