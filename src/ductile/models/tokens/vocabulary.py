"""Adding tokens to a model's tokenizer and config.

The files are edited, and not saved again by transformers, so that their bytes do not depend on its version.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import transformers

from ductile.errors import InputError
from ductile.models.description import CONFIG, Description, edit_json, refusing
from ductile.models.tokens.configs import TOKENIZER_CONFIG, set_for_generation, set_for_tokenizer, stop_at
from ductile.state.schema import from_json, to_json

NEW_TOKENS, TOKENIZER = "new_tokens.json", "tokenizer.json"

SPECIAL_LOOKING = re.compile(
    r"<[|\uff5c][^<>\s'\"{}%]{1,40}>|<[^<>\s'\"{}%]{1,40}[|\uff5c]>"  # <|im_end|>, also with one bar or with wide ones
    r"|<(?:start|begin|end)_of_\w{1,30}>|</?s>|<[be]os>|\[/?INST\]"
)
"""Matches text that is meant to be one control token. Tags such as <think> are also used as plain text."""

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class NewTokens:
    """How a model's vocabulary differs from that of its weight files. Checkpoints carry this as `new_tokens.json`."""

    ids: tuple[int, ...]  # the rows to draw, in ascending order
    old_tokens: int  # how many of the stored rows belong to the original tokenizer
    stored_rows: int  # some of which may be spare

    @staticmethod
    def of(description: Description) -> "NewTokens | None":
        with refusing(f"the {NEW_TOKENS} of {description.origin} cannot be used"):
            data = description.files.get(NEW_TOKENS)
            return None if data is None else from_json(NewTokens, json.loads(data))


def with_tokens(description: Description, add: Sequence[str], eos: str | None, pad: str | None) -> Description:
    """Return the description with these tokens. One that the tokenizer has already keeps its id and its rows."""
    wanted = list(dict.fromkeys(filter(None, (*add, eos, pad))))
    if not wanted or NEW_TOKENS in description.files:
        return description
    try:
        tokenizer = description.tokenizer()
    except InputError as error:
        raise InputError(f"`tokens` needs the model's tokenizer: {error}") from None
    files, stored_rows = dict(description.files), description.config().get_text_config().vocab_size
    with refusing(f"tokens cannot be added to the tokenizer of {description.origin}"):
        old = set(tokenizer.get_vocab().values())
        if missing := [token for token in wanted if not is_one_token(tokenizer, token)]:
            special = {token: token in (eos, pad) or bool(SPECIAL_LOOKING.fullmatch(token)) for token in missing}
            tokenizer.add_tokens([transformers.AddedToken(t, normalized=False, special=special[t]) for t in missing])
            _write_added_tokens(files, tokenizer)
        ids = dict(zip(wanted, tokenizer.convert_tokens_to_ids(wanted), strict=True))
        if (rows := max(stored_rows, max(ids.values()) + 1)) > stored_rows:
            edit_json(files, CONFIG, lambda fields: _set_size(fields, rows))
        if eos:
            set_for_tokenizer(files, eos_token=eos)
            stop_at(files, description, [ids[eos]])
        if pad:  # The model's config keeps its own: an embedding never trains the row of its padding index.
            set_for_tokenizer(files, pad_token=pad)
            set_for_generation(files, description, pad_token_id=ids[pad])
    new = sorted({*ids.values()} - old | {*range(stored_rows, rows)})
    files[NEW_TOKENS] = json.dumps(to_json(NewTokens(tuple(new), min(len(old), stored_rows), stored_rows))).encode()
    extended = replace(description, files=files)
    _verify(extended, {token: ids[token] for token in missing}, rows)
    return extended


def config_of_stored_rows(description: Description) -> bytes:
    """Return the config.json with the size of vocabulary that the model's own weight files have."""
    files = dict(description.files)
    if new := NewTokens.of(description):
        edit_json(files, CONFIG, lambda fields: _set_size(fields, new.stored_rows))
    return files[CONFIG]


def is_one_token(tokenizer: Any, text: str) -> bool:
    """Whether the tokenizer has this token, and finds it in a text."""
    id_ = tokenizer.convert_tokens_to_ids(text)
    known = id_ is not None and tokenizer.convert_ids_to_tokens(id_) == text
    return known and id_ in tokenizer.encode(text, add_special_tokens=False)


def _write_added_tokens(files: dict[str, bytes], tokenizer: Any) -> None:
    """List the tokenizer's added tokens in each file that has such a list."""
    added = {
        id_: {"content": token.content, **{flag: getattr(token, flag) for flag in _FLAGS}}
        for id_, token in sorted(tokenizer.added_tokens_decoder.items())
    }

    def in_config(fields: dict[str, Any]) -> None:
        if "added_tokens_decoder" in fields or TOKENIZER not in files:
            fields["added_tokens_decoder"] = {str(id_): token for id_, token in added.items()}

    if TOKENIZER in files:
        fields = json.loads(files[TOKENIZER])
        listed = {token["id"]: token for token in fields.get("added_tokens") or ()}
        fields["added_tokens"] = [listed.get(id_) or {"id": id_, **added[id_]} for id_ in sorted({*listed, *added})]
        files[TOKENIZER] = json.dumps(fields, ensure_ascii=False).encode()
    files.setdefault(TOKENIZER_CONFIG, b"{}")
    edit_json(files, TOKENIZER_CONFIG, in_config)
    edit_json(files, "added_tokens.json", lambda fields: fields.update({t["content"]: n for n, t in added.items()}))


def _set_size(fields: dict[str, Any], rows: int) -> None:
    text = fields.get("text_config") or fields
    text["vocab_size"] = rows
    if "vocab_size" in fields:
        fields["vocab_size"] = rows


def _verify(description: Description, ids: dict[str, int], rows: int) -> None:
    """Load the edited files as any user of an export will."""
    if description.config().get_text_config().vocab_size != rows:
        raise InputError(f"tokens cannot be added to {description.origin}: its config has no vocab_size to raise")
    tokenizer = description.tokenizer()
    for token, id_ in ids.items():
        if id_ not in tokenizer.encode(token, add_special_tokens=False):
            raise InputError(f"tokens: the tokenizer of {description.origin} cannot be given the token {token!r:.60}")
        if (text := tokenizer.decode([id_], clean_up_tokenization_spaces=False)).strip() != token.strip():
            raise InputError(f"tokens: this tokenizer would decode the new token {token!r:.60} as {text!r:.60}")
