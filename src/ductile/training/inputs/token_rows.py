"""Choosing the tokens whose rows a LoRA run trains, at its first start."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ductile.data.chat.template import written_by
from ductile.data.rows import Row
from ductile.errors import InputError, some
from ductile.layout.copy import Fill
from ductile.models.description import Description
from ductile.models.lora.adapt import Plan
from ductile.models.tokens.configs import stop_ids
from ductile.models.tokens.unlearned import never_learned, with_blanks_drawn
from ductile.models.tokens.vocabulary import NewTokens, is_one_token
from ductile.recipe.keys import Recipe
from ductile.training.inputs.tokenizer import template_text

_ROWS_SEEN = 10_000  # A token that is in none of so many evenly spaced rows is too rare to be learned.
_SPARE_ROWS = 16


def choose_token_rows(
    plan: Plan, recipe: Recipe, description: Description, folder: Path, rows: Sequence[Row], *, compared: bool
) -> None:
    """Make the plan train the new tokens and `lora.tokens`. `folder` holds the model as it was published.

    A model that is `compared` with a frozen one must start exactly as its base.
    """
    assert recipe.lora
    listed = () if recipe.lora.tokens == "auto" else recipe.lora.tokens
    try:
        tokenizer = description.tokenizer()
    except InputError as error:
        if listed:
            raise InputError(f"lora.tokens needs the model's tokenizer: {error}") from None
        return
    size, new = description.config().get_text_config().vocab_size, NewTokens.of(description)
    for token in listed:
        if not is_one_token(tokenizer, token) or tokenizer.convert_tokens_to_ids(token) >= size:
            raise InputError(f"lora.tokens: {token!r:.60} is no token of {recipe.model}. A new one goes in tokens.add")
    chosen = {*(new.ids if new else ()), *tokenizer.convert_tokens_to_ids([*recipe.tokens.add, *listed])}
    reserved = {id_: t.content for id_, t in tokenizer.added_tokens_decoder.items() if t.content.strip() and id_ < size}
    used = set()
    if recipe.lora.tokens == "auto" and reserved:
        used = _tokens_in(rows, size) & reserved.keys() - chosen
    if used and recipe.data.chat_template:
        chosen |= used & _foreign(Description.read(recipe.model, folder), tokenizer)
    others = sorted({*reserved, *range(len(tokenizer), size)[:_SPARE_ROWS]})

    def choose(weights: Fill) -> set[int]:
        return chosen | never_learned(plan.tables, weights, used - chosen, others)

    plan.choose_tokens = choose
    if used and not (compared or recipe.lora.adapter):
        plan.first_rows = functools.partial(with_blanks_drawn, used)


def describe_token_rows(plan: Plan, description: Description) -> Iterator[str]:
    if ids := plan.adaptation.tokens:
        names = list(map(str, ids))
        with suppress(InputError):
            tokens = description.tokenizer().convert_ids_to_tokens(list(ids))
            names = [token or name for token, name in zip(tokens, names, strict=True)]
        yield f"Trained rows of {' and '.join(table.path for table in plan.tables)}: {some(names, 10)}"


def _tokens_in(rows: Sequence[Row], size: int) -> set[int]:
    seen, count = np.zeros(size, bool), min(len(rows), _ROWS_SEEN)
    for number in range(count):
        seen[rows[len(rows) * number // count].input_ids] = True
    return set(np.flatnonzero(seen).tolist())


def _foreign(published: Description, tokenizer: Any) -> set[int]:
    """Return the added tokens that the recipe's template writes, and that the published model has no use for."""
    ours, theirs = written_by(tokenizer), template_text(published)
    added = tokenizer.added_tokens_decoder.items()
    written = {id_ for id_, token in added if token.content in ours and token.content not in theirs}
    return written - {tokenizer.bos_token_id, *stop_ids(published)}
