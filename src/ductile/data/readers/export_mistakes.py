"""Detects common export mistakes with pandas and Excel, which would be trained on as text or give a confusing error."""

import re
from collections.abc import Mapping
from typing import Any

from ductile.data.json_values import parse_json

_ADVICE = 'Save the table with to_json(orient="records", lines=True) or to_parquet'

# `to_csv` writes a list as Python or NumPy prints it. Such a list is rejected, not parsed, because NumPy omits the
# commas and the middle of a long array.
_MESSAGES = re.compile(r"\s*\[\s*\{(?='\w+': )(?>.*?'(?:role|from)': ').*\}\s*\]\s*", re.DOTALL)
_JSON_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|from)"')
_LIST = re.compile(r"\s*\[[\s\[{(]*('|array\(|np\.|-?[\d.]+\s+-?\d)")
_LIST_FIELDS: tuple[str, ...] = ("messages", "tools", "history", "input_ids", "labels", "token_weights")
_LIST_FIELDS += ("prompt_ids", "chosen_ids", "rejected_ids", "label")
_TEXT_OR_MESSAGES = ("prompt", "completion", "chosen", "rejected")


def refuse_whole_table(row: Mapping[str, Any]) -> None:
    """Reject a row that is a whole table, which is what `to_json` writes by default."""
    nested = row and all(isinstance(cell, dict) and cell for cell in row.values())
    numbered = nested and all(key.isdigit() or next(iter(cell)).isdigit() for key, cell in row.items())
    if numbered or ("data" in row and row.keys() - {"data", "index"} in ({"columns"}, {"schema"})):
        raise ValueError(f"it is a whole table, as pandas' to_json writes one by default. {_ADVICE}")


def refuse_printed_lists(fields: Mapping[str, Any], in_table: bool) -> None:
    """Reject a field that holds a list as Python prints it.

    Outside a table such text may be intended, so only the fields that can hold a list are checked there.
    """
    for field, value in fields.items():
        if not isinstance(value, str) or not (in_table or field in (*_TEXT_OR_MESSAGES, *_LIST_FIELDS)):
            continue
        if _LIST.match(value) if field in _LIST_FIELDS else _MESSAGES.fullmatch(value):
            raise ValueError(
                f"`{field}` is a list as Python prints it, which is not JSON. pandas' to_csv does that. {_ADVICE}"
            )
        if in_table and field in _TEXT_OR_MESSAGES and _JSON_MESSAGES.match(value):
            parse_json(value, f"`{field}` begins as a list of messages, which Excel cuts at 32,767 characters. It")
