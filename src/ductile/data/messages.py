"""Every way of writing a chat, as the messages that transformers' chat templates take."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ductile.data.fields import as_list, as_text, as_weight
from ductile.data.jsonl import parse_json
from ductile.errors import some

MAX_MESSAGES = 10_000

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "thinking", "reasoning")
_NEAR_MISSES = ("train", "trainable", "training", "loss", "loss_mask", "mask", "masked", "loss_weight")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    weights: list[float]  # of each message
    tools: list[Any] | None


def chat_of(fields: Mapping[str, Any], prompt: Sequence[Any], trained: Sequence[Any]) -> Chat:
    """The answers in `prompt` are context, and those in `trained` are to be learned."""
    if len(prompt) + len(trained) > MAX_MESSAGES:
        raise ValueError(f"it is over the limit of {MAX_MESSAGES:,} messages a chat")
    messages: list[dict[str, Any]] = []
    weights = []
    for index, written in enumerate([*prompt, *trained]):
        try:
            message, weight = _message(written)
        except ValueError as error:
            raise ValueError(f"message {index + 1}: {error}") from None
        empty = not (message["content"].strip() or "tool_calls" in message)
        if empty and messages and message["role"] == messages[-1]["role"] == "assistant":
            continue  # It has no text to be found by, and would be taken for the end of the answer before it.
        messages.append(message)
        weights.append(weight if index >= len(prompt) else 0.0)
    system = as_text(fields.get("system", ""), "`system`")
    if system.strip() and messages and messages[0]["role"] != "system":
        messages, weights = [{"role": "system", "content": system}, *messages], [1.0, *weights]
    tools = [_function(tool, "a tool") for tool in as_list(fields.get("tools"), "`tools`") or ()]
    return Chat(messages, weights, [{"type": "function", "function": tool} for tool, _ in tools] or None)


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
    """A table's cell may hold a list of messages as JSON. Any other value is given back."""
    if isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
        with suppress(ValueError):
            listed = parse_json(value, "it")
            if all(isinstance(item, dict) and item.keys() & {"role", "from"} for item in listed):
                return listed
    return value


def refuse_media(keys: Mapping[str, Any]) -> None:
    for key in _MEDIA:
        if keys.get(key):
            raise ValueError(f"it has `{key}`, and only text can be trained on")


def _lower(written: Any, what: str) -> dict[str, Any]:
    if isinstance(written, str) and written.lstrip().startswith("{"):
        written = parse_json(written, what)
    if not isinstance(written, dict):
        raise ValueError(f"{what} must be an object, not {written!r:.40}")
    return {key.strip().lower(): value for key, value in written.items() if value is not None}


def _message(written: Any) -> tuple[dict[str, Any], float]:
    keys = _lower(written, "it")
    refuse_media(keys)
    for key in _NEAR_MISSES:
        if key in keys:
            raise ValueError(f"the key `{key}` would be ignored. Use `weight`, which is 0 for an answer not to learn")
    speaker = keys.get("role", keys.get("from"))
    if not isinstance(speaker, str):
        raise ValueError(f"it needs a `role` or a `from`, and has {some(f'{key!r:.40}' for key in keys) or 'no keys'}")
    if not (role := _ROLES.get(speaker := speaker.strip().lower())):
        raise ValueError(f"the role {speaker!r:.40} is unknown. The roles are system, user, assistant and tool")
    content = keys.get("content", keys.get("value", keys.get("text")))
    calls = keys.get("tool_calls", keys.get("function_call"))
    if speaker == "function_call" and calls is None:
        content, calls = "", content
    if content is None and calls is None and role != "assistant":
        raise ValueError("it has no `content` or `value`")
    if content is None and calls is None and (others := keys.keys() - {"role", "from", "weight", *_PASSED_ON}):
        raise ValueError(f"it has no `content` or `value`, but {some(f'{key!r:.40}' for key in sorted(others))}")

    message: dict[str, Any] = {"role": role, "content": _content(content, role)}
    message |= {key: as_text(keys[key], f"`{key}`") for key in _PASSED_ON if keys.get(key, "") != ""}
    if calls := _calls(calls):
        message["tool_calls"] = calls
    weight = keys.get("weight")
    weight = as_weight(float(weight) if isinstance(weight, bool) else weight, "`weight`")
    empty_answer = role == "assistant" and not (message["content"].strip() or calls)
    return message, 0.0 if empty_answer else weight


def _content(value: Any, role: str) -> str:
    if value is None:
        return ""
    parts = value if isinstance(value, list) else [value]
    typed = all(isinstance(part, dict) and "type" in part for part in parts)
    if role == "tool" and isinstance(value, dict | list) and not (typed and isinstance(value, list)):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "".join(map(_part, parts))


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return as_text(part, "`content`")
    kind = part.get("type") or next((key for key in part if part[key] is not None), None)
    if kind not in ("text", "input_text", "output_text"):
        raise ValueError(f"it has a part of type {kind!r:.40}, and only text can be trained on")
    return as_text(part.get("text"), "a part's `text`")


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
    """The object with the name, and the one around it, which may be the same."""
    outer = _lower(written, what)
    function = _lower(outer["function"], what) if "function" in outer else outer
    if not isinstance(function.get("name"), str):
        raise ValueError(f"{what} needs a `name`")
    try:
        json.dumps(function)
    except TypeError as error:  # Parquet has dates and bytes, for which a template would write their type's name
        raise ValueError(f"{what} must hold only what JSON can: {error}") from None
    return function, outer
