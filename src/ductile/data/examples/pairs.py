"""The many ways to write a preference pair, as one prompt and two answers."""

import os
from collections.abc import Mapping
from typing import Any

from ductile.data.chat.messages import alpaca_messages, is_answer, messages_in
from ductile.data.fields import as_list, as_text, is_filled
from ductile.data.rows import Row, token_ids

Part = str | list[Any]
"""A text, or a list of messages."""

_SIDES = ("chosen", "rejected")


def prompt_and_answers(fields: Mapping[str, Any]) -> tuple[Part, Part, Part]:
    """Return the prompt, the chosen answer and the rejected one. The prompt is a list if the pair is a chat."""
    chosen, rejected = (_part(fields[side], side) for side in _SIDES)
    prompt = _given_prompt(fields)
    if isinstance(chosen, list) and isinstance(rejected, list) and chosen and rejected:
        if prompt is not None and is_answer(chosen[0]):
            return prompt, chosen, rejected
        # These are whole conversations. A prompt beside them repeats their beginning, unless it is earlier messages.
        earlier = messages_in(fields.get("prompt"))
        if not isinstance(earlier, list) or earlier[-1:] in ([message] for message in chosen):
            earlier = []
        shared = _shared_messages(chosen, rejected)
        return [*earlier, *chosen[:shared]], chosen[shared:], rejected[shared:]
    if prompt is not None:
        return prompt, chosen, rejected
    if isinstance(chosen, list) or isinstance(rejected, list):
        return [], chosen, rejected
    shared = _shared_words(chosen, rejected)
    return chosen[:shared], chosen[shared:], rejected[shared:]


def tokenised_sides(fields: Mapping[str, Any], vocabulary: int) -> list[Row]:
    """Return the two sequences of a tokenised pair. No token is added or dropped."""
    prompt, *answers = (
        token_ids(as_list(fields.get(key), f"`{key}`") or [], f"`{key}`", vocabulary)
        for key in ("prompt_ids", "chosen_ids", "rejected_ids")
    )
    sides = []
    for side, answer in zip(_SIDES, answers, strict=True):
        if not len(answer):
            raise ValueError(f"`{side}_ids` is empty")
        sides.append(Row.of(prompt.tolist(), answer.tolist()))
    return sides


def _part(value: Any, field: str) -> Part:
    value = messages_in(value)
    return value if isinstance(value, list) else as_text(value, f"`{field}`")


def _given_prompt(fields: Mapping[str, Any]) -> Part | None:
    """A `prompt` that is a string stays plain text, unless other fields need a chat template."""
    filled = {field for field, value in fields.items() if is_filled(value) and value != []}
    if "messages" in filled:
        return as_list(fields["messages"], "`messages`")
    if "prompt" in filled:
        prompt = _part(fields["prompt"], "prompt")
        if isinstance(prompt, list) or filled.isdisjoint({"system", "tools", "input", "history"}):
            return prompt
    if filled.isdisjoint({"instruction", "input"}):
        return None
    return list(alpaca_messages({**fields, "output": ""})[:-1])


def _shared_messages(first: list[Any], second: list[Any]) -> int:
    """Return how many messages both begin with. Each keeps at least its last one."""
    most = min(len(first), len(second)) - 1
    return next((index for index in range(most) if first[index] != second[index]), most)


def _shared_words(first: str, second: str) -> int:
    """Return the length of the whole words that both begin with. The space after them goes with the next word."""
    shared = os.path.commonprefix([first.rstrip(), second.rstrip()])  # noqa: RUF071
    if shared[-1:].isspace():
        return len(shared.rstrip(" "))
    words = shared.rsplit(maxsplit=1)
    return len(shared.removesuffix(words[-1]).rstrip(" ")) if words else 0
