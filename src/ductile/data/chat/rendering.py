"""Finds where each part of a chat is in the rendered text, and which parts the template omitted.

A search for a part's text could match another message. So the chat is rendered a second time with numbered marks around
every part, and the marks show where the parts went.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ductile.data.chat.messages import REASONING_KEYS, Message
from ductile.data.chat.template import Jinja, TemplateError
from ductile.data.source import Droppable

Render = Callable[[Sequence[Message], Sequence[Any] | None, bool], str]
"""Renders a chat, given its messages, its tools, and whether to add the generation prompt."""

TOOLS = -1  # the message index that stands for the tool definitions
_KINDS: dict[str, Droppable] = {"system": "system", "tool": "tool_results"}


@dataclass(frozen=True)
class ChatPart:
    kind: Droppable
    name: str  # how error messages name the part
    marks: tuple[int, ...]
    optional: bool = False  # the part is empty, so omitting it loses nothing


class Marked:
    """A copy of a chat with marks around its parts.

    Marks go inside a part's outer white space and tags, because a template may trim or search for those.
    """

    def __init__(self, messages: Sequence[Message], tools: Sequence[Any] | None, jinja: Jinja) -> None:
        self._jinja, self._count, self._index = jinja, 0, TOOLS
        # `!` keeps the order of sorted keys. None of these characters is changed by `tojson`, `upper` or `escape`.
        written = repr((messages, tools))
        self._prefix = "!~" + "0" * max(map(len, re.findall(r"!(~0*)", written)), default=0) + ":"
        self.pattern = re.compile(rf"{self._prefix}(\d+)~")
        self.parts: dict[int, list[ChatPart]] = {index: [] for index in range(TOOLS, len(messages))}
        self.edges: dict[int, tuple[str, str]] = {}  # by mark: the message's own text just before it, and just after
        self.tools = tools and [self._tool(tool) for tool in tools]
        self.messages = [self._message(index, message) for index, message in enumerate(messages)]

    def _around(self, text: str, kind: Droppable, name: str, optional: bool = False) -> str:
        before, core, after = text.partition(text.strip()) if text.strip() else (text, "", "")
        first, self._count = self._count, self._count + 2
        self.parts[self._index].append(ChatPart(kind, name, (first, first + 1), optional or not core))
        return f"{before}{self._prefix}{first}~{core}{self._prefix}{first + 1}~{after}"

    def _after(self, text: str, kind: Droppable, name: str) -> str:
        mark, self._count = self._count, self._count + 1
        self.parts[self._index].append(ChatPart(kind, name, (mark,)))
        return f"{text}{self._prefix}{mark}~"

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function, name = dict(tool["function"]), f"the tool {tool['function']['name']!r:.40}"
        function["name"] = self._after(function["name"], "tools", name)
        if isinstance(description := function.get("description"), str) and description.strip():
            function["description"] = self._around(description, "tools", f"the description of {name}")
        if isinstance(schema := function.get("parameters"), dict) and isinstance(schema.get("properties"), dict):
            keys = {
                key: self._after(key, "tools", f"the parameter {key!r:.40} of {name}") for key in schema["properties"]
            }
            function["parameters"] = schema | {"properties": {keys[k]: v for k, v in schema["properties"].items()}}
            if isinstance(required := schema.get("required"), list):
                function["parameters"]["required"] = [keys.get(str(key), key) for key in required]
        return tool | {"function": function}

    def _message(self, index: int, message: Message) -> Message:
        self._index, marked = index, dict(message)
        if "name" in message and message["role"] != "tool":  # a result's name only repeats that of its call
            marked["name"] = self._after(message["name"], "names", "the name")
        if reasoning := message.get("reasoning_content"):
            reasoning = self._around(reasoning, "reasoning", "the reasoning")
            marked |= {key: reasoning for key in REASONING_KEYS if key in message}
        marked["content"] = self._content(message)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(number, call) for number, call in enumerate(message["tool_calls"], 1)]
        return marked

    def _content(self, message: Message) -> str:
        content, role, tags = message["content"], message["role"], self._jinja.reasoning
        segments = self._jinja.tags.split(content)  # text and tags in turn
        if not (filled := [at for at in range(0, len(segments), 2) if segments[at].strip()]):
            if "tool_calls" in message or (role == "system" and not content.strip()):
                return content
            filled = [len(segments) - 1]
        closings = [
            at for at, segment in enumerate(segments) if role == "assistant" and tags and segment == tags.closing
        ]
        first, marked = self._count, list(segments)
        for at in filled:
            if closings and at < closings[-1]:
                marked[at] = self._around(segments[at], "reasoning", "the reasoning")
            else:
                marked[at] = self._around(segments[at], _KINDS.get(role, "content"), "the content")
        outer = self.pattern.split(text := "".join(marked))
        self.edges |= {first: (outer[0].lstrip(), ""), self._count - 1: ("", outer[-1].rstrip())}
        return text

    def _call(self, number: int, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        name = f"the call of {function['name']!r:.40} (call {number})"
        marked = {"name": self._after(function["name"], "tool_calls", name)}
        return call | {"function": marked | {"arguments": self._value(function["arguments"], f"an argument of {name}")}}

    def _value(self, value: Any, name: str) -> Any:
        if isinstance(value, dict):
            # A template may look up keys by name, so a key is marked only if its value cannot be.
            return {
                key if isinstance(item, str) and item.strip() else self._after(key, "tool_calls", name): self._value(
                    item, name
                )
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._value(item, name) for item in value]
        return self._around(value, "tool_calls", name) if isinstance(value, str) and value.strip() else value


class Rendering:
    """A rendered chat, with the position of each message's parts in `text`."""

    def __init__(
        self, render: Render, jinja: Jinja, messages: Sequence[Message], tools: Sequence[Any] | None, add_prompt: bool
    ) -> None:
        self.text, self.messages, self.has_prompt = render(messages, tools, add_prompt), messages, add_prompt
        self._marked = Marked(messages, tools, jinja)
        try:
            segments = self._marked.pattern.split(render(self._marked.messages, self._marked.tools, add_prompt))
        except TemplateError as error:
            raise ValueError(f"its answers cannot be found, since with marks around its parts {error}") from None
        plain = "".join(segments[::2])
        # Marks can change what a template writes, as when it strips a switch from the system message. Their positions
        # are still right before and after the text that differs.
        head = len(plain) if plain == self.text else shared_length(plain, self.text)
        tail = shared_length(plain[head:][::-1], self.text[head:][::-1])
        self._places: dict[int, int] = {}
        self._unsure: set[int] = set()
        for mark, at in zip(map(int, segments[1::2]), itertools.accumulate(map(len, segments[::2])), strict=False):
            if mark not in self._places:
                if head < at < len(plain) - tail:
                    self._unsure.add(mark)
                moved = at + len(self.text) - len(plain) if at >= len(plain) - tail else head
                self._places[mark] = at if at <= head else moved

    def lost(self, index: int) -> list[ChatPart]:
        """Return the parts of a message that the template omitted."""
        parts = self._marked.parts[index]
        return [part for part in parts if not (part.optional or all(mark in self._places for mark in part.marks))]

    def lost_from_context(self, index: int) -> list[ChatPart]:
        """Like `lost`, for a message that is only context. A template may shorten earlier answers, as at inference."""
        if index == TOOLS or self.messages[index]["role"] != "assistant":
            return self.lost(index)
        last = None if "tool_calls" in self.messages[index] else self._marked.parts[index][-1]
        return [
            part
            for part in self.lost(index)
            if part.kind in ("tool_calls", "names")
            or (part is last and part.kind == "content" and part.marks[-1] not in self._places)
        ]

    def has_reasoning(self, index: int) -> bool:
        return any(part.kind == "reasoning" and part.marks[-1] in self._places for part in self._marked.parts[index])

    def first(self, index: int) -> int | None:
        """Return where a message's text begins, after any tags of its own."""
        return min((self._places[mark] for mark in self._marks(index)), default=None)

    def extent(self, index: int) -> tuple[int, int] | None:
        """Return the start and stop of a message in `text`, or None if it was omitted."""
        return self._extents[index + 1]

    def before(self, index: int) -> int:
        """Return the offset at which the tools and all earlier messages have ended."""
        return self._ended[index]

    def after(self, index: int) -> int:
        """Return the offset at which the first later message begins."""
        return self._begun[index + 2]

    def in_order(self, index: int) -> bool:
        """Whether a message's position is certain, and lies between the earlier and the later messages."""
        extent, first = self.extent(index), self.first(index)
        sure = self._unsure.isdisjoint(self._marks(index))
        return bool(
            sure and extent and first is not None and self.before(index) <= first and extent[1] <= self.after(index)
        )

    def _marks(self, index: int) -> Iterator[int]:
        parts = (part for part in self._marked.parts[index] if part.kind != "names")  # a name is in the header
        return (mark for part in parts for mark in part.marks if mark in self._places)

    @functools.cached_property
    def _extents(self) -> list[tuple[int, int] | None]:
        extents: list[tuple[int, int] | None] = []
        for index in self._marked.parts:
            places = []
            for mark in self._marks(index):
                at, (lead, trail) = self._places[mark], self._marked.edges.get(mark, ("", ""))
                places.append(
                    at - len(lead) * self.text.endswith(lead, 0, at) + len(trail) * self.text.startswith(trail, at)
                )
            extents.append((min(places), max(places)) if places else None)
        return extents

    @functools.cached_property
    def _ended(self) -> list[int]:
        return list(itertools.accumulate((extent[1] if extent else 0 for extent in self._extents), max))

    @functools.cached_property
    def _begun(self) -> list[int]:
        never = 2**62
        starts = [*(extent[0] if extent else never for extent in self._extents), never]
        return list(itertools.accumulate(reversed(starts), min))[::-1]


def shared_length(one: str, other: str) -> int:
    """Return the length of the longest common prefix."""
    length = min(len(one), len(other))
    first, second = (
        np.frombuffer(text[:length].encode("utf-32-le", "surrogatepass"), np.uint32) for text in (one, other)
    )
    return int(np.append(first != second, True).argmax())
