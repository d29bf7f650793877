"""Which shape a record has, which of its columns holds which field, and the checks of the fields' values.

A column is a key as the file spells it. A field is what the column means, such as `messages`. A shape is a kind of
record, such as a chat, and is recognised by its fields.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ductile.data.json_values import WrittenFloat, parse_json
from ductile.data.source import MAX_ROW_CHARACTERS, TOO_LARGE, RowKind, Shape, Source
from ductile.errors import InputError, some

# The column names that each field accepts, in order of preference.
_TEXT_FIELDS: dict[str, tuple[str, ...]] = {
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
_CONTEXT = (
    "weight",
    "messages",
    "tools",
    "system",
    "prompt",
    "instruction",
    "input",
    "history",
    "chat_template_kwargs",
)
_PAIR_FIELDS = {field: _TEXT_FIELDS[field] for field in _CONTEXT} | {
    "chosen": ("chosen", "chosen_response", "response_chosen", "preferred"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "dispreferred"),
    "prompt_ids": ("prompt_ids", "prompt_input_ids"),
    "chosen_ids": ("chosen_ids", "chosen_input_ids"),
    "rejected_ids": ("rejected_ids", "rejected_input_ids"),
    "margin": ("margin",),
}
_LABELLED_FIELDS = {field: names for field, names in _TEXT_FIELDS.items() if field != "labels"} | {
    "label": ("label", "labels")
}
_FIELDS_OF_KIND = {
    "text": _TEXT_FIELDS,
    "pairs": _PAIR_FIELDS,
    "classes": _LABELLED_FIELDS,
    "numbers": _LABELLED_FIELDS,
}
FIELDS = _TEXT_FIELDS | _PAIR_FIELDS | _LABELLED_FIELDS
# The fields that each shape requires. A row that matches several shapes takes the first.
_SHAPES: tuple[tuple[Shape, tuple[str, ...]], ...] = (
    ("tokens", ("input_ids",)),
    ("text", ("text",)),
    ("messages", ("messages",)),
    ("prompt_completion", ("prompt", "completion")),
    ("alpaca", ("instruction", "output")),
    ("alpaca", ("input", "output")),
)
_PAIR_SHAPES: tuple[tuple[Shape, tuple[str, ...]], ...] = (
    ("tokens", ("chosen_ids", "rejected_ids")),
    ("pair", ("chosen", "rejected")),
)
_FIELDS_OF = {
    "tokens": tuple(FIELDS),  # any other field is the text that the tokens came from, and needs no warning
    "text": ("text",),
    "messages": ("messages", "tools", "system", "chat_template_kwargs"),
    "prompt_completion": ("prompt", "completion"),
    "prompt_chat": ("prompt", "completion", "tools", "system", "chat_template_kwargs"),
    "alpaca": ("instruction", "input", "output", "history", "tools", "system", "chat_template_kwargs"),
}
_MODIFIERS = ("labels", "weight", "token_weights", "label", "margin")
_NEAR_MISSES = ("weights", "token_weight", "loss_mask", "completion_mask", "assistant_masks")
_MAX_FP32 = float(np.finfo(np.float32).max)


def names_a_shape(names: Sequence[str], source: Source) -> bool:
    """Whether these column names include all the fields of some shape, as a table's header must."""
    given = set(map(normalise_name, names))
    present = {field for field in FIELDS if given.intersection(_names_of(field, source.columns))}
    if source.kind != "text" and objective_advice(names, source.kind):
        return True  # so that its first row gets the message that says so
    return any(present.issuperset(needed) for _, needed in _allowed(source))


def objective_advice(names: Sequence[str], kind: RowKind) -> str:
    """Return a sentence that names the objectives for rows with these columns, or nothing if `kind` is such rows'."""
    given = set(map(normalise_name, names))
    present = {field for field, accepted in FIELDS.items() if given.intersection(accepted)}
    if any(present.issuperset(needed) for _, needed in _PAIR_SHAPES):
        return "" if kind == "pairs" else ". These are preference pairs, for objective.name: dpo or reward"
    if not any(present.issuperset(needed) for _, needed in _SHAPES):
        return ""
    if "label" in given:
        return ". These are labelled rows, for objective.name: classify or regress" if kind == "pairs" else ""
    return "" if kind == "text" else ". Rows without a label are for objective.name: causal or distill"


def shape_of(row: Mapping[str, Any], source: Source) -> tuple[list[Shape], dict[str, Any]]:
    """Return the shapes that a row matches, the chosen one first, and its values by field. An empty row has none."""
    # Concatenated files have each other's columns, left empty. So a column with a value is preferred.
    filled = columns_read(tuple(key for key, value in row.items() if is_filled(value)), source)
    columns = columns_read(tuple(row), source) | filled
    # pandas writes a missing value as NaN. A weight of NaN is a mistake, so it is kept and rejected later.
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
            f"Map its columns with the source's `columns`{objective_advice([*row], source.kind)}"
        )
    return shapes, fields


def fields_of(shape: Shape, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return only the fields that `shape` reads."""
    read = ("input_ids", "labels", "token_weights") if shape == "tokens" else _FIELDS_OF[shape]
    return {field: fields[field] for field in read if field in fields}


def ignored_columns(row: Mapping[str, Any], shape: str, source: Source) -> list[str]:
    """Return the non-empty columns that this shape ignores, but that another shape would read."""
    columns = columns_read(tuple(key for key, value in row.items() if is_filled(value)), source)
    used = {columns.get(field) for field in (*_FIELDS_OF[shape], *_MODIFIERS)}
    return [column for column in dict.fromkeys(columns.values()) if column not in used]


def is_filled(value: Any) -> bool:
    """Whether a value is present: not None, NaN or a blank string."""
    blank = isinstance(value, str) and (not value or value.isspace())
    return not (value is None or blank or (type(value) is float and value != value))


def columns_read(keys: tuple[str, ...], source: Source) -> dict[str, str]:
    """Return the column that each field is read from."""
    return _columns(keys, tuple(source.columns.items()), source.kind)


def _allowed(source: Source) -> list[tuple[Shape, tuple[str, ...]]]:
    """Return the shapes that the source allows. Mapping a shape's field in `columns` selects that shape."""
    shapes = _PAIR_SHAPES if source.kind == "pairs" else _SHAPES
    if not (allowed := [(shape, needed) for shape, needed in shapes if source.shape in ("auto", shape)]):
        known = ", ".join(dict(shapes))
        raise InputError(f"the shape of {source.path} is {source.shape}, and this objective reads the shapes {known}")
    asked = {shape for shape, needed in allowed if source.columns.keys() & set(needed)}
    return [(shape, needed) for shape, needed in allowed if shape in asked or not asked]


def normalise_name(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def _names_of(field: str, mapped: Mapping[str, str]) -> Sequence[str]:
    if field in mapped:
        return [normalise_name(mapped[field])]
    return [name for name in FIELDS[field] if name not in map(normalise_name, mapped.values())]


@functools.lru_cache(maxsize=256)
def _columns(keys: tuple[str, ...], mapping: tuple[tuple[str, str], ...], kind: RowKind) -> dict[str, str]:
    mapped, columns = dict(mapping), {}
    for field in sorted(mapped.keys() - _FIELDS_OF_KIND[kind].keys()):
        raise InputError(f"`columns` maps the field `{field}`, which this objective does not read. See objective.name")
    for field in _FIELDS_OF_KIND[kind]:
        names = _names_of(field, mapped)
        found = [key for name in names for key in keys if normalise_name(key) == name]
        if not found:
            continue
        rivals = [key for key in found if normalise_name(key) == normalise_name(found[0])]
        exact = mapped.get(field, normalise_name(found[0]))
        if len(rivals) > 1 and (exact not in rivals or field in _MODIFIERS):
            raise ValueError(f"both `{rivals[0]}` and `{rivals[1]}` could be the `{field}`. Remove one")
        columns[field] = exact if exact in rivals else rivals[0]
    for key in keys:
        # Unknown keys are allowed, but these were meant to change the loss and would silently have no effect.
        if normalise_name(key) in _NEAR_MISSES and key not in columns.values():
            name = "token_weights" if kind == "text" else "weight"
            raise ValueError(f"the key `{key}` would be ignored. Rename it to `{name}`, or remove it")
    return columns


def as_text(value: Any, what: str) -> str:
    """Return a value as text. A number is accepted as written, because tools that guess types turn "42" into 42."""
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARACTERS:
            raise ValueError(TOO_LARGE)
        return check_surrogates(value, what)
    if isinstance(value, WrittenFloat):
        return value.spelling
    if type(value) is int:
        return str(value)
    raise ValueError(f"{what} must be a string, not {value!r:.40}")


def check_surrogates(text: str, what: str) -> str:
    """Return `text`, or raise ValueError if it has a lone surrogate, which a tokenizer cannot encode."""
    try:
        text.isascii() or text.encode()
    except UnicodeError:
        raise ValueError(f"{what} holds half of a surrogate pair") from None
    return text


def as_list(value: Any, what: str) -> list[Any] | None:
    """Return a value as a list or None. A string is parsed as JSON, which is how a CSV cell holds a list."""
    if isinstance(value, str):
        value = parse_json(value, what) if value.strip() else None
    if value is not None and not isinstance(value, list):
        raise ValueError(f"{what} must be a list, not {value!r:.40}")
    return value


def as_weight(value: Any, what: str) -> float:
    """Return a value as a loss weight that fits in fp32. A missing value is 1."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return 1.0
    if not 0 <= (number := _number(value, what)) <= _MAX_FP32:
        raise ValueError(f"{what} must be finite and not negative, not {value!r:.40}")
    return float(number)


def as_number(value: Any, what: str) -> float:
    """Return a value as a number that fits in fp32."""
    if not abs(number := _number(value, what)) <= _MAX_FP32:
        raise ValueError(f"{what} must be a finite number, not {value!r:.40}")
    return float(number)


def _number(value: Any, what: str) -> int | float:
    number = value
    if isinstance(value, str):
        try:
            number = float(value)
        except ValueError:
            raise ValueError(f"{what} must be a number with a decimal point, such as 0.5, not {value!r:.40}") from None
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise ValueError(f"{what} must be a number, not {value!r:.40}")
    return number
