"""The prompts of `logging.samples`, as tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ductile.data.chat.messages import chat_of
from ductile.data.chat.template import Template
from ductile.errors import InputError
from ductile.models.description import Description
from ductile.models.score_head import ScoreHead
from ductile.models.tokens.configs import stop_ids
from ductile.recipe.keys import Recipe


@dataclass(frozen=True, eq=False)
class Prompts:
    shown: list[str]  # each prompt, or its last message
    ids: list[list[int]]
    stop_ids: list[int]
    tokenizer: Any


def read_prompts(recipe: Recipe, description: Description, answer_ends: Sequence[str]) -> Prompts | None:
    """`answer_ends` are the tokens that end the answers of the training data. It has some if it holds chats."""
    if recipe.logging.samples is None:
        return None
    if ScoreHead.of(description):
        raise InputError("logging.samples needs a model that predicts tokens, and this objective gives it a score head")
    try:
        tokenizer = description.tokenizer()
    except InputError as error:
        raise InputError(f"logging.samples needs the model's tokenizer: {error}") from None
    template, shown, ids = Template(tokenizer, stop_ids(description)), [], []
    for number, prompt in enumerate(recipe.logging.samples.prompts, 1):
        try:
            if isinstance(prompt, str) and not (answer_ends and tokenizer.chat_template):
                shown.append(prompt)
                ids.append(tokenizer(prompt)["input_ids"])
            else:
                messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
                chat = chat_of({}, messages, [], recipe.data.template_variables)
                text = template.render(chat.messages, None, chat.variables, add_prompt=True)
                shown.append(chat.messages[-1]["content"])
                ids.append(tokenizer(text, add_special_tokens=False)["input_ids"])
            if not ids[-1]:
                raise ValueError("it has no tokens")
        except ValueError as error:
            raise InputError(f"logging.samples, prompt {number}: {error}") from None
    stops = tokenizer.convert_tokens_to_ids([*template.stops, *answer_ends])
    return Prompts(shown, ids, sorted(set(stops) - {None}), tokenizer)
