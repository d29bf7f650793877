"""The recipe's `tokens` keys."""

import json
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from ductile.recipe.values import Section, Text, one_or_more


def _no_id(token: str) -> str:
    if token.isdecimal():
        raise ValueError("should be the token's text, such as <|im_end|>, and not its id")
    return token


Tokens = Annotated[tuple[Text, ...], BeforeValidator(one_or_more)]
Token = Annotated[Text, AfterValidator(_no_id)]


class TokenKeys(Section):
    add: Tokens = ()
    """tokens to add to the tokenizer and the embeddings: see [New tokens](tokens.md)"""
    eos: Token | None = None
    """the tokenizer's end token, at which generation then stops too. It is added if it is new"""
    pad: Token | None = None
    """the padding token of the tokenizer and of generation. It is added if it is new"""
    as_text: Tokens = ()
    """parts of `data.chat_template` that look like special tokens, and are meant to be tokenised as plain text"""


def line_to_add(tokens: Iterable[str]) -> str:
    """Return the line of a recipe that adds these tokens."""
    return f"tokens: {{add: {json.dumps(list(dict.fromkeys(tokens)), ensure_ascii=False)}}}"
