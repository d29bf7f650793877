"""Editing an export's configs so that it chats as it was trained: with one template, and stopping after an answer."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ductile.checkpoint.diff import ABOUT
from ductile.errors import InputError
from ductile.models.description import Description, edit_json, refusing
from ductile.models.score_head import ScoreHead
from ductile.models.tokens.configs import TOKENIZER_CONFIG, set_for_tokenizer, stop_at

_TEMPLATE = "chat_template.jinja"


def for_chats(description: Description, extra: Mapping[str, Any]) -> tuple[Description, bool]:
    """The files to export, given a checkpoint's `extra`, and whether a stop token was added for generation."""
    files = dict(description.files)
    with refusing(f"the tokenizer and the configs of {description.origin} cannot be used"):
        if _TEMPLATE in files:  # transformers prefers this file, but llama.cpp would prefer an older template
            files.pop("chat_template.json", None)
            edit_json(files, TOKENIZER_CONFIG, lambda fields: fields.pop("chat_template", None))
        about = extra.get(ABOUT)
        ends = _trained_ends(description, about) if isinstance(about, dict) else []
        added = False
        if ends:
            tokenizer = description.tokenizer()
            added = stop_at(files, description, tokenizer.convert_tokens_to_ids(ends))
            if tokenizer.eos_token not in ends:
                _replace_eos(files, tokenizer.eos_token, ends[0])
    return Description(description.origin, files), added


def with_padding_token(description: Description) -> Description:
    """Give a classifier's tokenizer the padding token that the model skips, so that it can score batches."""
    if (head := ScoreHead.of(description)) is None:
        return description
    files = dict(description.files)
    with suppress(InputError):
        if (tokenizer := description.tokenizer()).pad_token_id != head.pad_token_id:
            set_for_tokenizer(files, pad_token=tokenizer.convert_ids_to_tokens(head.pad_token_id))
    return Description(description.origin, files)


def _trained_ends(description: Description, about: Mapping[str, Any]) -> list[str]:
    """The tokens that ended an answer in training."""
    if (ends := about.get("answer_ends")) is not None:
        return list(ends)
    # An older checkpoint does not say whether its rows were chats. They were if its recipe set a chat template.
    if not about.get("recipe", {}).get("data", {}).get("chat_template"):
        return []
    tokenizer, chat = (
        description.tokenizer(),
        [{"role": "user", "content": "?"}, {"role": "assistant", "content": "~7~"}],
    )
    with suppress(Exception):  # a template may raise anything
        after = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("~7~")[2].lstrip()
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        return sorted(filter(after.startswith, added), key=len)[-1:]
    return []


def _replace_eos(files: dict[str, bytes], old: str | None, new: str) -> None:
    def pinned(template: str) -> str:
        """A template that writes `eos_token` must go on writing what it did in training."""
        return f"{{% set eos_token = {json.dumps(old or '')} %}}\n{template}" if "eos_token" in template else template

    def in_tokenizer_config(fields: dict[str, Any]) -> None:
        if isinstance(template := fields.get("chat_template"), str):
            fields["chat_template"] = pinned(template)
        for named in template if isinstance(template, list) else ():
            named["template"] = pinned(named["template"])

    set_for_tokenizer(files, eos_token=new)
    edit_json(files, TOKENIZER_CONFIG, in_tokenizer_config)
    files |= {name: pinned(data.decode()).encode() for name, data in files.items() if name.endswith(".jinja")}
