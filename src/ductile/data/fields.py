"""Which shape a row has, and which of its columns is which field. Also the kinds of value that fields take."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ductile.data.readers.jsonl import Decimal, parse_json
from ductile.data.source import MAX_ROW_CHARACTERS, TOO_LARGE, Shape, Source
from ductile.errors import some

# Each field's names, the most telling first.
FIELDS = {
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "token_weights": ("token_weights",),
    "attention_mask": ("attention_mask",),
    "weight": ("weight",),
    "text": ("text",),
    "messages": ("messages", "conversations", "conversation"),
    "tools": ("tools", "functions"),
    "system": ("system", "system_prompt"),
    "prompt": ("prompt",),
    "completion": ("completion",),
    "instruction": ("instruction", "question", "prompt"),
    "input": ("input", "context"),
    "output": ("output", "response", "answer"),
    "history": ("history",),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
# The fields that make a shape. A row that has several shapes takes the first.
_SHAPES: tuple[tuple[Shape, tuple[str, ...]], ...] = (
    ("tokens", ("input_ids",)),
    ("text", ("text",)),
    ("messages", ("messages",)),
    ("prompt_completion", ("prompt", "completion")),
    ("alpaca", ("instruction", "output")),
    ("alpaca", ("input", "output")),
)
_FIELDS_OF = {
    "tokens": tuple(FIELDS),  # whatever else is there is what they were made from
    "text": ("text",),
    "messages": ("messages", "tools", "system", "chat_template_kwargs"),
    "prompt_completion": ("prompt", "completion"),
    "prompt_chat": ("prompt", "completion", "tools", "system", "chat_template_kwargs"),
    "alpaca": ("instruction", "input", "output", "history", "tools", "system", "chat_template_kwargs"),
}
_MODIFIERS = ("labels", "weight", "token_weights")
_NEAR_MISSES = ("weights", "token_weight", "loss_mask", "completion_mask", "assistant_masks")
_MAX_WEIGHT = float(np.finfo(np.float32).max)


def names_a_shape(names: Sequence[str], source: Source) -> bool:
    given = set(map(spelled, names))
    present = {field for field in FIELDS if given.intersection(_names_of(field, source.columns))}
    return any(present.issuperset(needed) for _, needed in _allowed(source))


def shape_of(row: Mapping[str, Any], source: Source) -> tuple[list[Shape], dict[str, Any]]:
    """The shapes that a row could have, the chosen one first, and its values by field. No shape means an empty row."""
    # Joined files have each other's columns, left empty. One that is filled goes first.
    filled = columns_read(tuple(key for key, value in row.items() if is_filled(value)), source)
    columns = columns_read(tuple(row), source) | filled
    # pandas writes a missing value as NaN. A weight of NaN is a mistake, and stays to be refused.
    fields = {
        field: value
        for field, column in columns.items()
        if (value := row[column]) is not None and (field == "weight" or not (type(value) is float and value != value))
    }
    possible = [(shape, needed) for shape, needed in _allowed(source) if all(field in fields for field in needed)]
    shapes = [shape for shape, needed in sorted(possible, key=lambda found: not filled.keys() & set(found[1]))]
    if row and not any(all(field in columns for field in needed) for _, needed in _allowed(source)):
        wanted = "; ".join(" and ".join(f"`{field}`" for field in needed) for _, needed in _allowed(source))
        raise ValueError(
            f"a row needs one of: {wanted}. This has {some(f'{key!r:.40}' for key in row)}. "
            "Map its columns with the source's `columns`"
        )
    return shapes, fields


def fields_of(shape: Shape, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the shape reads."""
    read = ("input_ids", "labels", "token_weights") if shape == "tokens" else _FIELDS_OF[shape]
    return {field: fields[field] for field in read if field in fields}


def passed_over(row: Mapping[str, Any], shape: str, source: Source) -> list[str]:
    """The filled columns that another shape would have read, and this one does not."""
    columns = columns_read(tuple(key for key, value in row.items() if is_filled(value)), source)
    used = {columns.get(field) for field in (*_FIELDS_OF[shape], *_MODIFIERS)}
    return [column for column in dict.fromkeys(columns.values()) if column not in used]


def is_filled(value: Any) -> bool:
    blank = isinstance(value, str) and (not value or value.isspace())
    return not (value is None or blank or (type(value) is float and value != value))


def columns_read(keys: tuple[str, ...], source: Source) -> dict[str, str]:
    """The key that each field is taken from."""
    return _columns(keys, tuple(source.columns.items()))


def _allowed(source: Source) -> list[tuple[Shape, tuple[str, ...]]]:
    """To map a shape's column is to ask for that shape."""
    allowed = [(shape, needed) for shape, needed in _SHAPES if source.shape in ("auto", shape)]
    asked = {shape for shape, needed in allowed if source.columns.keys() & set(needed)}
    return [(shape, needed) for shape, needed in allowed if shape in asked or not asked]


def spelled(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def _names_of(field: str, mapped: Mapping[str, str]) -> Sequence[str]:
    if field in mapped:
        return [spelled(mapped[field])]
    return [name for name in FIELDS[field] if name not in map(spelled, mapped.values())]


@functools.lru_cache(maxsize=256)
def _columns(keys: tuple[str, ...], mapping: tuple[tuple[str, str], ...]) -> dict[str, str]:
    mapped, columns = dict(mapping), {}
    for field in FIELDS:
        names = _names_of(field, mapped)
        found = [key for name in names for key in keys if spelled(key) == name]
        if not found:
            continue
        rivals = [key for key in found if spelled(key) == spelled(found[0])]
        exact = mapped.get(field, spelled(found[0]))
        if len(rivals) > 1 and (exact not in rivals or field in _MODIFIERS):
            raise ValueError(f"both `{rivals[0]}` and `{rivals[1]}` could be the `{field}`. Remove one")
        columns[field] = exact if exact in rivals else rivals[0]
    for key in keys:
        # Other keys are the user's own business, but these were meant to change the loss, and silently would not.
        if spelled(key) in _NEAR_MISSES and key not in columns.values():
            raise ValueError(f"the key `{key}` would be ignored. Rename it to `token_weights`, or remove it")
    return columns


def as_text(value: Any, what: str) -> str:
    """A number is its digits: tools that guess types turn the answer "42" into one."""
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARACTERS:
            raise ValueError(TOO_LARGE)
        return whole_characters(value, what)
    if isinstance(value, Decimal):
        return value.spelling
    if type(value) is int:
        return str(value)
    raise ValueError(f"{what} must be a string, not {value!r:.40}")


def whole_characters(text: str, what: str) -> str:
    try:
        text.isascii() or text.encode()
    except UnicodeError:
        raise ValueError(f"{what} holds half of a surrogate pair") from None
    return text


def as_list(value: Any, what: str) -> list[Any] | None:
    """A table's cell holds a list as JSON."""
    if isinstance(value, str):
        value = parse_json(value, what) if value.strip() else None
    if value is not None and not isinstance(value, list):
        raise ValueError(f"{what} must be a list, not {value!r:.40}")
    return value


def as_weight(value: Any, what: str) -> float:
    number = value
    if value is None or (isinstance(value, str) and not value.strip()):
        return 1.0
    if isinstance(value, str):
        try:
            number = float(value)
        except ValueError:
            raise ValueError(f"{what} must be a number with a decimal point, such as 0.5, not {value!r:.40}") from None
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise ValueError(f"{what} must be a number, not {value!r:.40}")
    if not 0 <= number <= _MAX_WEIGHT or not math.isfinite(number):
        raise ValueError(f"{what} must be finite and not negative, not {value!r:.40}")
    return float(number)
