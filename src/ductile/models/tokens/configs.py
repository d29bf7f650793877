"""Reading and setting which tokens a model's configs name as the end and the padding."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ductile.models.description import CONFIG, Description, edit_json

GENERATION_CONFIG, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"


def stop_ids(description: Description) -> list[int]:
    """The token ids at which `generate` stops. It reads the model's config only if there is no generation config."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        fields = json.loads(description.files.get(GENERATION_CONFIG) or description.files[CONFIG])
        return _listed(fields.get("eos_token_id", fields.get("text_config", {}).get("eos_token_id")))
    return []


def stop_at(files: dict[str, bytes], description: Description, ids: Sequence[int]) -> bool:
    """Make the configs in `files` stop at these tokens too, and return whether generation did not before."""
    if new := [token for token in ids if token not in stop_ids(description)]:
        set_for_generation(files, description, eos_token_id=[*new, *stop_ids(description)])
    edit_json(files, CONFIG, lambda fields: _stop_in_config(fields, ids))
    return bool(new)


def set_for_generation(files: dict[str, bytes], description: Description, **values: object) -> None:
    """Set fields of the generation config. A new one starts with the tokens of the model's config."""
    if GENERATION_CONFIG not in files:
        config = description.config().get_text_config()
        fields = {key: getattr(config, key, None) for key in ("bos_token_id", "pad_token_id", "eos_token_id")}
        files[GENERATION_CONFIG] = json.dumps({key: id_ for key, id_ in fields.items() if id_ is not None}).encode()
    edit_json(files, GENERATION_CONFIG, lambda fields: fields.update(values))


def set_for_tokenizer(files: dict[str, bytes], **tokens: str) -> None:
    """Give tokens a role in the tokenizer, such as `pad_token`."""
    files.setdefault(TOKENIZER_CONFIG, b"{}")
    for name in (TOKENIZER_CONFIG, "special_tokens_map.json"):
        edit_json(files, name, lambda fields: fields.update(tokens))


def _stop_in_config(fields: dict[str, Any], ids: Sequence[int]) -> None:
    for part in filter(None, (fields, fields.get("text_config"))):
        before = part.get("eos_token_id")
        if new := [token for token in ids if token not in _listed(before)]:
            stops = [*new, *before] if isinstance(before, list) else list(ids)
            part["eos_token_id"] = stops if stops[1:] else stops[0]


def _listed(ids: Any) -> list[int]:
    return [one for one in (ids if isinstance(ids, list) else [ids]) if type(one) is int and one >= 0]
