"""Normalises the many chat formats to the messages that transformers' chat templates take."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ductile.data.feedback import is_bad
from ductile.data.fields import as_list, as_text, as_weight
from ductile.data.json_values import parse_json
from ductile.errors import some

MAX_MESSAGES = 10_000

Message = dict[str, Any]

# Templates read an answer's reasoning under any of these.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
FORMAT_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", *REASONING_KEYS[:2])
"""The message keys that are passed to every template."""

_CALLERS = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
_PASSED_ON = ("name", "tool_call_id")
_CONTENTS = ("content", "value", "text", "refusal")
_READ = ("role", "from", "weight", "loss_weight", "label", "tool_calls", "function_call", *_CONTENTS, *_PASSED_ON)
_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning"),
    **dict.fromkeys(("tool_call", "tool_use"), "call"),
}
_NEAR_MISSES = ("train", "trainable", "training", "loss", "loss_mask", "mask", "masked")
_LIKE_REASONING = re.compile(r"(reasoning|thinking|thought)(s|_details|_blocks|_text|_summary|_trace)$")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    weights: list[float]  # one per message
    numbers: list[int]  # each message's number in the data, from 1; 0 for the row's `system` field
    tools: list[Any] | None
    variables: dict[str, Any]  # all template variables
    own_variables: dict[str, Any]  # the variables from the row's `chat_template_kwargs`
    unused_system: bool  # the row has a `system` field, but its messages begin with a different one

    def describe(self, index: int) -> str:
        number, role = self.numbers[index], self.messages[index]["role"]
        return f"message {number} ({role})" if number else "the system message"


def is_empty(message: Message) -> bool:
    return not (message["content"].strip() or "tool_calls" in message or "reasoning_content" in message)


def chat_of(
    fields: Mapping[str, Any], prompt: Sequence[Any], trained: Sequence[Any], variables: Mapping[str, Any]
) -> Chat:
    """Build a chat. The answers in `prompt` are only context, and those in `trained` are trained on."""
    if len(prompt) + len(trained) > MAX_MESSAGES:
        raise ValueError(f"it is over the limit of {MAX_MESSAGES:,} messages a chat")
    messages: list[Message] = []
    weights: list[float] = []
    numbers: list[int] = []
    for index, written in enumerate([*prompt, *trained]):
        try:
            message, weight, speaker = _message(written)
        except ValueError as error:
            raise ValueError(f"message {index + 1}: {error}") from None
        weight = weight if index >= len(prompt) else 0.0
        if messages and message["role"] == messages[-1]["role"] == "assistant":
            if is_empty(message):
                continue
            if speaker == "tool_call" and is_empty(messages[-1]):
                del messages[-1], weights[-1], numbers[-1]
            elif speaker == "tool_call" and weight == weights[-1] and _is_only_calls(message):
                # The `tool_call` role has one message per call, but consecutive calls are one answer.
                messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
                continue
        messages.append(message)
        weights.append(weight)
        numbers.append(index + 1)
    system = as_text(fields.get("system", ""), "`system`")
    if system.strip() and messages and messages[0]["role"] != "system":
        messages, weights = [{"role": "system", "content": system}, *messages], [1.0, *weights]
        numbers.insert(0, 0)
    unused = bool(system.strip() and messages) and system.strip() not in messages[0]["content"]
    tools = [_function(tool, "a tool") for tool in as_list(fields.get("tools"), "`tools`") or ()]
    own = _variables(fields.get("chat_template_kwargs"))
    functions = [{"type": "function", "function": tool} for tool, _ in tools] or None
    return Chat(messages, weights, numbers, functions, {**variables, **own}, own, unused)


def _is_only_calls(message: Message) -> bool:
    return message.keys() == {"role", "content", "tool_calls"} and not message["content"]


def _variables(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        value = parse_json(value, "`chat_template_kwargs`") if value.strip() else None
    if not isinstance(value, dict | None):
        raise ValueError(f"`chat_template_kwargs` must be an object, not {value!r:.40}")
    return {name: item for name, item in (value or {}).items() if item is not None}


def alpaca_messages(fields: Mapping[str, Any]) -> list[dict[str, str]]:
    turns = as_list(fields.get("history"), "`history`") or []
    if not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise ValueError("`history` must be a list of pairs: [instruction, output]")
    parts = (as_text(fields.get(key, ""), f"`{key}`") for key in ("instruction", "input"))
    last = "\n\n".join(part for part in parts if part.strip()), as_text(fields["output"], "`output`")
    return [
        {"role": role, "content": content}
        for turn in (*turns, last)
        for role, content in zip(("user", "assistant"), turn, strict=True)
    ]


def messages_in(value: Any) -> Any:
    """Return `value` as a list of messages if it is one message, or messages in JSON. Otherwise return it as is."""
    if isinstance(value, dict) and value.keys() & {"role", "from"}:
        return [value]
    if isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
        with suppress(ValueError):
            listed = parse_json(value, "it")
            if all(isinstance(item, dict) and item.keys() & {"role", "from"} for item in listed):
                return listed
    return value


def normalised(written: Any) -> Message:
    """Return a message in one spelling and without other keys, so that two from the data can be compared."""
    return {key: value for key, value in _message(written)[0].items() if key in FORMAT_KEYS}


def refuse_media(keys: Mapping[str, Any]) -> None:
    for key in _MEDIA:
        if keys.get(key):
            raise ValueError(f"it has `{key}`, and only text can be trained on")


def _lower(written: Any, what: str) -> dict[str, Any]:
    """Return an object, parsed first if it is JSON text, with lower-case keys and without nulls."""
    if isinstance(written, str) and written.lstrip().startswith("{"):
        written = parse_json(written, what)
    if not isinstance(written, dict):
        raise ValueError(f"{what} must be an object, not {written!r:.40}")
    return {key.strip().lower(): value for key, value in written.items() if value is not None}


def _message(written: Any) -> tuple[Message, float, str]:
    """Return the normalised message, its weight, and its role as the data spells it."""
    keys = _lower(written, "it")
    refuse_media(keys)
    for key in _NEAR_MISSES:
        if key in keys:
            raise ValueError(f"the key `{key}` would be ignored. Use `weight`, which is 0 for an answer not to learn")
    for key in ("tool_responses", "tool_results", "function_calls", "functions", "tools"):
        if keys.get(key):
            raise ValueError(
                f"the key `{key}` would be ignored. Use `tool_calls`, the role tool, and the row's `tools`"
            )
    speaker = keys.get("role", keys.get("from"))
    if not isinstance(speaker, str):
        raise ValueError(f"it needs a `role` or a `from`, and has {some(f'{key!r:.40}' for key in keys) or 'no keys'}")
    if not (role := _ROLES.get(speaker := speaker.strip().lower())):
        raise ValueError(f"the role {speaker!r:.40} is unknown. The roles are system, user, assistant and tool")
    content, calls = _one_of(keys, _CONTENTS), _one_of(keys, ("tool_calls", "function_call"))
    if speaker in _CALLERS and _is_blank(calls):
        content, calls = "", content
    if content is None and calls is None and role != "assistant":
        raise ValueError("it has no `content` or `value`")
    others = {key: value for key, value in keys.items() if key not in (*_READ, *REASONING_KEYS)}
    if content is None and calls is None and others:
        raise ValueError(f"it has no `content` or `value`, but {some(f'{key!r:.40}' for key in sorted(others))}")

    parts = _parts(content, role)
    message: Message = {"role": role, "content": "".join(parts["text"])}
    message |= {key: as_text(keys[key], f"`{key}`") for key in _PASSED_ON if keys.get(key, "") != ""}
    named = {key: as_text(keys[key], f"`{key}`") for key in REASONING_KEYS if key in keys}
    given = {text for text in (*named.values(), "\n\n".join(parts["reasoning"])) if text.strip()}
    if len(given) > 1:
        raise ValueError("it has two different texts as its reasoning. Keep one, as `reasoning_content`")
    for key, value in () if given else others.items():
        if _LIKE_REASONING.search(key) and isinstance(value, str | list | dict) and not _is_blank(value):
            raise ValueError(
                f"the key {key!r:.40} would be ignored. Give its text as `reasoning_content`, or remove it"
            )
    for reasoning in given:
        message |= dict.fromkeys((*REASONING_KEYS[:3], *named), reasoning)
    if calls := [*_calls(calls), *(call for part in parts["call"] for call in _calls(part))]:
        message["tool_calls"] = calls
    weight = keys.get("weight", keys.get("loss_weight"))
    weight = as_weight(float(weight) if isinstance(weight, bool) else weight, "`weight`")
    if role == "assistant" and (is_empty(message) or is_bad(keys.get("label"), "label")):
        weight = 0.0
    return others | message, weight, speaker


def _one_of(keys: Mapping[str, Any], names: Sequence[str]) -> Any:
    """Return the value under any of several synonymous keys. Logs often write them all and fill only one."""
    given = [name for name in names if name in keys]
    filled = [name for name in given if not _is_blank(keys[name])]
    for name in filled[1:]:
        if keys[name] != keys[filled[0]]:
            raise ValueError(f"it has both `{filled[0]}` and `{name}`, and they differ. Keep one")
    return keys[(filled or given)[0]] if given else None


def _is_blank(value: Any) -> bool:
    return value in (None, [], {}) or (isinstance(value, str) and not value.strip())


def _parts(value: Any, role: str) -> dict[str, list[Any]]:
    """Sort a message's content into text, reasoning and tool calls."""
    found: dict[str, list[Any]] = {kind: [] for kind in _PARTS.values()}
    parts = [] if value is None else value if isinstance(value, list) else [value]
    typed = all(isinstance(part, dict) and "type" in part for part in parts)
    if role == "tool" and isinstance(value, dict | list) and not (parts and typed and isinstance(value, list)):
        parts = [json.dumps(value, ensure_ascii=False, default=str)]
    for part in parts:
        if not isinstance(part, dict):
            found["text"].append(as_text(part, "`content`"))
            continue
        name = part.get("type") or next((key for key in part if part[key] is not None), None)
        kind = _PARTS.get(name) if isinstance(name, str) else None
        if kind is None or (kind != "text" and role != "assistant"):
            raise ValueError(f"it has a part of type {name!r:.40}, and only text can be trained on")
        inner = next((part[key] for key in ("text", "value", name, "content") if part.get(key) is not None), None)
        found[kind].append((inner or part) if kind == "call" else as_text(inner, "a part's `text` or `value`"))
    return found


def _calls(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, str):
        value = parse_json(value, "`tool_calls`") if value.strip() else None
    calls = []
    for written in [] if value is None else value if isinstance(value, list) else [value]:
        function, outer = _function(written, "a tool call")
        arguments = next((function[key] for key in _ARGUMENTS if key in function), None)
        if arguments is None and (others := sorted(function.keys() - {"name", "id", "type", "index"})):
            raise ValueError(f"a tool call has no `arguments`, but {some(f'{key!r:.40}' for key in others)}")
        # Templates encode the arguments themselves, so a string would be encoded twice.
        while isinstance(arguments, str):
            arguments = parse_json(arguments, "a tool call's `arguments`") if arguments.strip() else {}
        if not isinstance(arguments, dict | None):
            raise ValueError(f"a tool call's `arguments` must be an object, not {arguments!r:.40}")
        call = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
        calls.append(call | ({"id": outer["id"]} if outer.get("id") else {}))
    return calls


def _function(written: Any, what: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the function object of a tool or a call, and its wrapper, which may be the same object."""
    outer = _lower(written, what)
    function = _lower(outer["function"], what) if "function" in outer else outer
    if not isinstance(function.get("name"), str):
        raise ValueError(f"{what} needs a `name`")
    try:
        json.dumps(function)
    except TypeError as error:  # Parquet has dates and bytes, which a template would print with their type's name
        raise ValueError(f"{what} must hold only what JSON can: {error}") from None
    return function, outer
