"""The many ways to write a preference pair, as one prompt and two answers."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ductile.data.chat.messages import Message, alpaca_messages, messages_in, normalised
from ductile.data.fields import as_list, as_text, is_filled, normalise_name
from ductile.data.json_values import parse_json
from ductile.data.rows import Row, token_ids

Part = str | list[Any]
"""A text, or a list of messages."""
Note = Callable[[str], None]

_SIDES = ("chosen", "rejected")
_CONTEXT = ("system", "tools", "input", "history")  # these need a chat template
_LIKE_A_PROMPT = ("query", "text", "problem", "task", "post", "request", "user", "human", "prompts", "inputs")
_ONE_MESSAGE = re.compile(r'\s*\{\s*"(role|from|content|value)"')
_LEAST_REPEAT = 8  # characters or tokens. Both answers may begin with a shorter prompt by chance.
_NO_PROMPT = "a pair has no prompt: it gives none, and its answers share no beginning"
_NOT_HELD = "the prompt is not read: `chosen` and `rejected` are whole conversations, which ask something else"
_REPEATED = "both answers begin with their prompt, so it is read twice. Leave it out of them"


def read_pair(fields: Mapping[str, Any], row: Mapping[str, Any], note: Note) -> tuple[Part, Part, Part]:
    """Return the prompt, the chosen answer and the rejected one. The answers may be empty."""
    chosen, rejected = (_part(fields[side], side) for side in _SIDES)
    prompt = _given_prompt(fields, chosen, note)
    if isinstance(chosen, str) and isinstance(rejected, str):
        if prompt is None:
            return _split_texts(fields, row, chosen, rejected, note)
        if isinstance(prompt, str) and _both_repeat(prompt, chosen, rejected):
            note(_REPEATED)
        return _asking(prompt), chosen, rejected
    chosen, rejected = _as_messages(chosen, rejected, "rejected"), _as_messages(rejected, chosen, "chosen")
    first, second = _compared(chosen, "chosen"), _compared(rejected, "rejected")
    if not (first and second):
        return "", "", ""
    shared = _shared_items(first, second)
    if _is_answer(first[0]) != _is_answer(second[0]):
        raise ValueError("one of `chosen` and `rejected` is a whole conversation, and the other only an answer")
    if not _is_answer(first[0]):
        earlier = _before_conversation(prompt, first, note)
        if not (_is_answer(first[shared]) and _is_answer(second[shared])):
            note("`chosen` and `rejected` differ before their answers, so each has a prompt of its own")
    elif prompt is None:
        if not shared:
            _refuse_unread_prompt(row, "")
            note(_NO_PROMPT)
        earlier = []
    else:
        earlier = [{"role": "user", "content": prompt}] if isinstance(prompt := _asking(prompt), str) else prompt
    return [*earlier, *chosen[:shared]], chosen[shared:], rejected[shared:]


def tokenised_sides(fields: Mapping[str, Any], row: Mapping[str, Any], vocabulary: int, note: Note) -> list[Row]:
    """Return the two sequences of a tokenised pair. No token is added or dropped."""
    prompt, chosen, rejected = (
        token_ids(as_list(fields.get(key), f"`{key}`") or [], f"`{key}`", vocabulary).tolist()
        for key in ("prompt_ids", "chosen_ids", "rejected_ids")
    )
    for side, answer in zip(_SIDES, (chosen, rejected), strict=True):
        if not answer:
            raise ValueError(f"`{side}_ids` is empty")
    for key in (key for key in row if "attention_mask" in normalise_name(key) and is_filled(row[key])):
        if any(flag != 1 for flag in as_list(row[key], f"`{key:.40}`") or ()):
            raise ValueError(f"`{key:.40}` marks padding. Remove the padding: rows may have any length")
    if not prompt:
        shared = _shared_items(chosen, rejected)
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    elif _both_repeat(prompt, chosen, rejected):
        note(_REPEATED)
    return [Row.of(prompt, chosen), Row.of(prompt, rejected)]


def _part(value: Any, field: str) -> Part:
    if isinstance(value, str) and _ONE_MESSAGE.match(value):  # as a table's cell holds ShareGPT's answers
        with suppress(ValueError):
            normalised(message := parse_json(value, field))  # Other JSON is an answer's own text.
            return [message]
    value = messages_in(value)
    return value if isinstance(value, list) else as_text(value, f"`{field}`")


def _compared(messages: Sequence[Any], field: str) -> list[Message]:
    compared: list[Message] = []
    try:
        for message in messages:
            compared.append(normalised(message))
    except ValueError as error:
        raise ValueError(f"`{field}`, message {len(compared) + 1}: {error}") from None
    return compared


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant"


def _given_prompt(fields: Mapping[str, Any], chosen: Part, note: Note) -> Part | None:
    """A `prompt` that is a string stays plain text, unless other fields need a chat template."""
    filled = {field for field, value in fields.items() if is_filled(value) and value not in ([], "[]")}
    prompt = _part(fields["prompt"], "prompt") if "prompt" in filled else None
    if "messages" in filled:
        prompt = as_list(fields["messages"], "`messages`") or []
        # Some data sets keep a copy of the whole chosen conversation there.
        answers = _compared(_as_messages(chosen, [], "chosen"), "chosen")
        prompt = prompt[:-1] if _compared(prompt, "messages")[-1:] == answers[-1:] else prompt
    if isinstance(prompt, list):
        for field in (field for field in ("input", "history") if field in filled):
            note(f"`{field}` is not read in a pair whose prompt is a list of messages")
        return prompt or None
    if prompt is not None and filled.isdisjoint(_CONTEXT):
        return prompt
    if prompt is None and filled.isdisjoint({"instruction", "input"}):
        return None
    instruction = fields.get("instruction", "") if prompt is None else prompt
    return list(alpaca_messages({**fields, "instruction": instruction, "output": ""})[:-1])


def _asking(prompt: Part) -> Part:
    if isinstance(prompt, list) and _is_answer(_compared(prompt, "prompt")[-1]):
        raise ValueError("its prompt ends with an answer, which `chosen` and `rejected` would follow. Remove that")
    return prompt


def _as_messages(part: Part, other: Part, other_field: str) -> list[Any]:
    """Return a text as an answer. If the other side is a whole conversation, it replaces that one's last message."""
    if isinstance(part, list):
        return part
    whole = isinstance(other, list) and other and not _is_answer(_compared(other, other_field)[0])
    return [*(other[:-1] if whole else ()), {"role": "assistant", "content": part}]


def _before_conversation(prompt: Part | None, conversation: list[Message], note: Note) -> list[Any]:
    """Return the messages of a prompt that come before a whole conversation. Usually it only repeats the beginning."""
    if not isinstance(prompt, list):
        if prompt and not any(prompt.strip() in message["content"] for message in conversation):
            note(_NOT_HELD)
        return []
    compared = _compared(prompt, "prompt")
    openings = conversation, conversation[conversation[0]["role"] == "system" :]
    starts = range(max(len(compared) - len(conversation), 0), len(compared))
    repeated = (at for at in starts if any(compared[at:] == one[: len(compared) - at] for one in openings))
    earlier = prompt[: next(repeated, len(prompt))]
    if earlier and (conversation[0]["role"] == "system" or compared[len(earlier) - 1]["role"] == "user"):
        note(_NOT_HELD)
        return []
    return earlier


def _split_texts(
    fields: Mapping[str, Any], row: Mapping[str, Any], chosen: str, rejected: str, note: Note
) -> tuple[str, str, str]:
    shared = _shared_words(chosen, rejected)
    for field in (field for field in _CONTEXT if is_filled(fields.get(field))):
        note(f"`{field}` is not read in a pair of plain texts without a prompt")
    _refuse_unread_prompt(row, chosen)
    if not chosen[:shared].strip() and chosen.strip() and rejected.strip():
        note(_NO_PROMPT)
    return chosen[:shared], chosen[shared:], rejected[shared:]


def _refuse_unread_prompt(row: Mapping[str, Any], chosen: str) -> None:
    for key, value in row.items():
        if normalise_name(key) in _LIKE_A_PROMPT and isinstance(value, str) and value.strip() not in chosen:
            raise ValueError(
                f"it has no `prompt`, and `{key:.40}` would be ignored. "
                f"Set the source's `columns` to `{{prompt: {key:.40}}}`, or remove the column"
            )


def _both_repeat(prompt: Sequence[Any], chosen: Sequence[Any], rejected: Sequence[Any]) -> bool:
    return len(prompt) >= _LEAST_REPEAT and chosen[: len(prompt)] == prompt == rejected[: len(prompt)]


def _shared_items(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return how many messages or tokens both begin with. Each keeps at least its last one."""
    most = min(len(first), len(second)) - 1
    return next((index for index in range(most) if first[index] != second[index]), most)


def _shared_words(first: str, second: str) -> int:
    """Return the length of the whole words that both begin with. The space after them goes with the next word."""
    shared = os.path.commonprefix([first.rstrip(), second.rstrip()])  # noqa: RUF071
    if shared[-1:].isspace():
        return len(shared.rstrip(" "))
    words = shared.rsplit(maxsplit=1)
    return len(shared.removesuffix(words[-1]).rstrip(" ")) if words else 0
