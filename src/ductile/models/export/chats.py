"""Editing an export's configs so that it chats as it was trained: with one template, and stopping after an answer."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ductile.checkpoint.diff import ABOUT
from ductile.errors import InputError
from ductile.models.description import CONFIG, Description, edit_json, refusing
from ductile.models.score_head import ScoreHead

GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_CONFIG, _SPECIAL_TOKENS, _TEMPLATE = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def stop_ids(description: Description) -> list[int]:
    """The token ids at which `generate` stops. It reads the model's config only if there is no generation config."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        fields = json.loads(description.files.get(GENERATION_CONFIG) or description.files[CONFIG])
        return _listed(fields.get("eos_token_id", fields.get("text_config", {}).get("eos_token_id")))
    return []


def for_chats(description: Description, extra: Mapping[str, Any]) -> tuple[Description, bool]:
    """The files to export, given a checkpoint's `extra`, and whether a stop token was added for generation."""
    files = dict(description.files)
    with refusing(f"the tokenizer and the configs of {description.origin} cannot be used"):
        if _TEMPLATE in files:  # transformers prefers this file, but llama.cpp would prefer an older template
            files.pop("chat_template.json", None)
            edit_json(files, _TOKENIZER_CONFIG, lambda fields: fields.pop("chat_template", None))
        about = extra.get(ABOUT)
        ends = _trained_ends(description, about) if isinstance(about, dict) else []
        stops = stop_ids(description)
        new = []
        if ends:
            tokenizer = description.tokenizer()
            ids = tokenizer.convert_tokens_to_ids(ends)
            if new := [token for token in ids if token not in stops]:
                files.setdefault(GENERATION_CONFIG, _generation_config(description))
                edit_json(files, GENERATION_CONFIG, lambda fields: fields.update(eos_token_id=[*new, *stops]))
            edit_json(files, CONFIG, lambda fields: _stop_in_config(fields, ids))
            if tokenizer.eos_token not in ends:
                _replace_eos(files, tokenizer.eos_token, ends[0])
    return Description(description.origin, files), bool(new)


def with_padding_token(description: Description) -> Description:
    """Give a classifier's tokenizer the padding token that the model skips, so that it can score batches."""
    if (head := ScoreHead.of(description)) is None:
        return description
    files = dict(description.files)
    with suppress(InputError):
        if (tokenizer := description.tokenizer()).pad_token_id != head.pad_token_id:
            token = tokenizer.convert_ids_to_tokens(head.pad_token_id)
            files.setdefault(_TOKENIZER_CONFIG, b"{}")
            for name in (_TOKENIZER_CONFIG, _SPECIAL_TOKENS):
                edit_json(files, name, lambda fields: fields.update(pad_token=token))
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


def _generation_config(description: Description) -> bytes:
    config = description.config().get_text_config()
    fields = {key: getattr(config, key, None) for key in ("bos_token_id", "pad_token_id")}
    return json.dumps({key: value for key, value in fields.items() if value is not None}).encode()


def _stop_in_config(fields: dict[str, Any], ids: Sequence[int]) -> None:
    for part in filter(None, (fields, fields.get("text_config"))):
        before = part.get("eos_token_id")
        if new := [token for token in ids if token not in _listed(before)]:
            stops = [*new, *before] if isinstance(before, list) else list(ids)
            part["eos_token_id"] = stops if stops[1:] else stops[0]


def _replace_eos(files: dict[str, bytes], old: str | None, new: str) -> None:
    def pinned(template: str) -> str:
        """A template that writes `eos_token` must go on writing what it did in training."""
        return f"{{% set eos_token = {json.dumps(old or '')} %}}\n{template}" if "eos_token" in template else template

    def in_tokenizer_config(fields: dict[str, Any]) -> None:
        fields["eos_token"] = new
        if isinstance(template := fields.get("chat_template"), str):
            fields["chat_template"] = pinned(template)
        for named in template if isinstance(template, list) else ():
            named["template"] = pinned(named["template"])

    files.setdefault(_TOKENIZER_CONFIG, b"{}")
    edit_json(files, _TOKENIZER_CONFIG, in_tokenizer_config)
    edit_json(files, _SPECIAL_TOKENS, lambda fields: fields.update(eos_token=new))
    files |= {name: pinned(data.decode()).encode() for name, data in files.items() if name.endswith(".jinja")}


def _listed(ids: Any) -> list[int]:
    return [one for one in (ids if isinstance(ids, list) else [ids]) if type(one) is int and one >= 0]
