"""Overriding a config's RoPE settings, which have an older spelling and a newer one.

Copying an override into the file would not do: beside `rope_parameters`, a `rope_scaling` makes transformers forget the
model's `rope_theta`, and a `rope_theta` is ignored.
"""

from collections.abc import Mapping
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from ductile.errors import InputError, nearest

ROPE = "rope_parameters"
ROPE_KEYS = (ROPE, "rope_scaling", "rope_theta", "partial_rotary_factor")

_OF_ANY_TYPE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_TRAINED_LENGTH = "original_max_position_embeddings"


def changed_rope(config: Any, current: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Return the `rope_parameters` that `current` become with one of the `ROPE_KEYS` set."""
    label = f"config.{key}"
    given = value if key in (ROPE, "rope_scaling") else {key: value}
    if not _by_layer_type(current):
        return _changed(config, current, given, label)
    if not isinstance(given, dict) or not given.keys() <= current.keys():
        raise InputError(
            f"{label}: this model's RoPE differs by layer type, so give its settings under "
            + " or ".join(f"config.{ROPE}.{kind}" for kind in current)
        )
    return {
        **current,
        **{kind: _changed(config, current[kind] or {}, given[kind], f"{label}.{kind}") for kind in given},
    }


def rope_fields(fields: Mapping[str, Any], rope: Mapping[str, Any]) -> dict[str, Any]:
    """The keys to set in a config.json. One in the older spelling stays in it, for the programs that read it."""
    copies = {key: rope[key] for key in _OF_ANY_TYPE if key in fields and key in rope}
    if ROPE in fields or "rope_theta" not in copies:
        return {ROPE: rope, **copies, **({"rope_scaling": None} if "rope_scaling" in fields else {})}
    scaling = {key: value for key, value in rope.items() if key not in copies}
    return {"rope_scaling": None if scaling == {"rope_type": "default"} else scaling, **copies}


def _by_layer_type(rope: Mapping[str, Any]) -> bool:
    return any(isinstance(value, dict) for value in rope.values())


def _changed(config: Any, current: Mapping[str, Any], given: Any, label: str) -> dict[str, Any]:
    if not isinstance(given, dict | None):
        raise InputError(f"{label} must hold keys and values, such as {{rope_type: yarn, factor: 4}}")
    given = (
        {"rope_type": "default"} if given is None else {"rope_type" if k == "type" else k: v for k, v in given.items()}
    )
    known = {*RopeParameters.__annotations__, *_OF_ANY_TYPE, *current}
    for key in sorted(given.keys() - known):
        raise InputError(f"unknown key {label}.{key}.{nearest(key, known)}")
    before = current.get("rope_type", "default")
    kind, kinds = str(given.get("rope_type", before)), {"default", before, *ROPE_INIT_FUNCTIONS}
    if kind not in kinds:
        raise InputError(f"{label}: the rope_type is one of {', '.join(sorted(kinds))}, not {kind!r:.40}")
    if kind == "default" and (unused := sorted(given.keys() - {"rope_type", *_OF_ANY_TYPE, *current})):
        raise InputError(f"{label}.{unused[0]} has no effect without a rope_type, such as yarn or linear")

    rope = {key: value for key, value in current.items() if kind == before or key in _OF_ANY_TYPE}
    rope |= {k: float(v) if type(v) is int and k != _TRAINED_LENGTH else v for k, v in given.items()}
    rope |= {"rope_type": kind} | ({"type": kind} if "type" in current else {})
    if kind in ("yarn", "llama3", "longrope"):  # transformers would take max_position_embeddings as it is overridden.
        rope.setdefault(_TRAINED_LENGTH, getattr(config, _TRAINED_LENGTH, None) or config.max_position_embeddings)
    return rope
