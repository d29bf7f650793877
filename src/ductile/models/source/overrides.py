"""Overriding keys of a model's config.json. The edited file is what training, checkpoints and exports then use."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ductile.errors import InputError, nearest
from ductile.models.description import CONFIG, QUANTIZATION_KEYS, Description, refusing
from ductile.models.source.rope import ROPE, ROPE_KEYS, changed_rope, rope_fields

OVERRIDES = "config_overrides.json"
"""Holds the overrides and what they replaced, so that a resume can change them without the model's folder."""

_FIXED = ("model_type", "architectures", "auto_map", "dtype", "torch_dtype", *QUANTIZATION_KEYS)

Where = tuple[str, ...]  # the keys that lead to a value in config.json


def with_config(description: Description, overrides: Mapping[str, Any]) -> Description:
    """Return the description with these overrides in the place of any earlier ones."""
    with refusing(f"the {OVERRIDES} of {description.origin} cannot be used"):
        saved = json.loads(description.files.get(OVERRIDES, b'{"overrides": {}, "replaced": []}'))
        if saved["overrides"] == overrides:
            return description
        description.config()
        fields = json.loads(description.files[CONFIG])
        for where, *value in reversed(saved["replaced"]):
            _put(fields, where, *value)
    files = {name: data for name, data in description.files.items() if name != OVERRIDES}
    published = replace(description, files=files | {CONFIG: _encoded(fields)})
    if not overrides:
        return published

    config = published.config()
    wanted: dict[Where, Any] = {}
    for where, part, key, value in _resolved(config, fields, overrides, ()):
        current = wanted.get((*where, ROPE), getattr(part, ROPE, None))
        if key in ROPE_KEYS and current:
            wanted[*where, ROPE] = changed_rope(part, current, key, value)
        else:
            wanted[*where, key] = _merged(getattr(part, key, None), value)
    replaced = []
    for (*inside, key), value in wanted.items():
        held = _at(fields, inside)
        for name, new in rope_fields(held, value).items() if key == ROPE and value else [(key, value)]:
            replaced.append([[*inside, name], *([held[name]] if name in held else [])])
            held[name] = new
    record = _encoded({"overrides": overrides, "replaced": replaced})
    changed = replace(description, files=files | {CONFIG: _encoded(fields), OVERRIDES: record})
    _require_taken(changed, wanted)
    return changed


def _resolved(
    config: Any, fields: Mapping[str, Any], overrides: Mapping[str, Any], where: Where
) -> Iterator[tuple[Where, Any, str, Any]]:
    """Yield each override with its place in the file, the config that reads it there, and its key in that config.

    A key of a multimodal model's language model needs no `text_config` before it.
    """
    text = config.get_text_config()
    parts = [(where, config, fields)]
    if text is not config:  # An older config has the language model's keys at its top.
        inner = fields.get("text_config")
        parts.append(((*where, "text_config"), text, inner) if isinstance(inner, dict) else (where, text, fields))
    for key, value in overrides.items():
        label = ".".join(("config", *where, key))
        if key in _FIXED:
            hint = ". Use `precision`, or --dtype at export" if "dtype" in key else ""
            raise InputError(f"{label} cannot be overridden{hint}")
        if key in config.sub_configs and isinstance(fields.get(key), dict):
            if not isinstance(value, dict):
                raise InputError(f"{label} must hold keys and values")
            yield from _resolved(getattr(config, key), fields[key], value, (*where, key))
        elif having := {place: part for place, part, held in parts if key in _keys(part, held)}:
            yield from ((place, part, part.attribute_map.get(key, key), value) for place, part in having.items())
        else:
            known = sorted({name for _, part, held in parts for name in _keys(part, held)})
            hint = nearest(key, known) or f" Its keys are {', '.join(known)}."
            raise InputError(f"unknown key {label}: a {config.model_type} model's config has none such.{hint}")


def _keys(config: Any, fields: Mapping[str, Any]) -> set[str]:
    keys = {key for key in (*config.to_dict(), *config.attribute_map, *fields) if not key.startswith("_")}
    if getattr(config, ROPE, None):
        return keys | {*ROPE_KEYS}
    return keys if config.get_text_config() is config else keys - {*ROPE_KEYS}


def _merged(old: Any, new: Any) -> Any:
    """A map changes only the keys that it has, and a number takes the type of the one that it replaces."""
    if isinstance(old, dict) and isinstance(new, dict):
        old = {str(key): value for key, value in old.items()}
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    if type(old) in (int, float) and type(new) in (int, float) and type(old)(new) == new:
        return type(old)(new)
    return new


def _require_taken(description: Description, wanted: Mapping[Where, Any]) -> None:
    """A config class may refuse a value, or quietly compute its own."""
    try:
        config = description.config()
    except InputError as error:
        raise InputError(f"with the recipe's `config`, {error}") from None
    for (*where, key), value in wanted.items():
        part = config
        for name in where:
            part = getattr(part, name)
        found = getattr(part if hasattr(part, key) else part.get_text_config(), key, value)
        if not _holds(json.loads(json.dumps(found, default=str)), value):
            raise InputError(
                f"config.{key} has no effect: transformers makes it {found!r:.200} for this {config.model_type} "
                "model. It may follow from another key"
            )


def _holds(found: Any, value: Any) -> bool:
    if isinstance(found, dict) and isinstance(value, dict):
        return all(_holds(found.get(key), inner) for key, inner in value.items())
    return bool(found == value)


def _at(fields: dict[str, Any], where: list[str]) -> dict[str, Any]:
    for key in where:
        fields = fields[key]
    return fields


def _put(fields: dict[str, Any], where: list[str], *value: Any) -> None:
    """Without a value, this removes the key."""
    if value:
        _at(fields, where[:-1])[where[-1]] = value[0]
    else:
        _at(fields, where[:-1]).pop(where[-1], None)


def _encoded(fields: Mapping[str, Any]) -> bytes:
    return json.dumps(fields, indent=2, ensure_ascii=False).encode() + b"\n"
