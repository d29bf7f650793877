"""Writes docs/recipe-keys.md from the recipe's schema. Run it after changing a key: `python scripts/recipe_keys.py`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ductile.recipe.data_keys import SourceKeys
from ductile.recipe.keys import Recipe

PAGE = Path(__file__).parent.parent / "docs/recipe-keys.md"

_INTRODUCTION = """\
# Recipe keys

<!-- Written by scripts/recipe_keys.py. To change a line, change the key's docstring in the schema. -->

A recipe is a YAML file of these keys, of up to 256 KiB. [Training with the command](recipe.md) shows how to use one.
"""
_SOURCE = "An entry of `data.train` or `data.eval` that is more than a path."


def page() -> str:
    source = f"\n## A source\n\n{_SOURCE}\n\n{_table(SourceKeys, '')}"
    return _INTRODUCTION + "".join(_sections(Recipe, "", "")) + source


def _sections(kind: type[BaseModel], path: str, description: str) -> Iterator[str]:
    yield f"\n## `{path}`\n\n" if path else "\n"
    if description:
        yield f"{description[0].upper()}{' '.join(description[1:].split())}.\n\n"
    prefix = f"{path}." if path else ""
    yield _table(kind, prefix)
    for name, field in kind.model_fields.items():
        if section := _section_of(field):
            yield from _sections(section, prefix + name, field.description or "")


def _section_of(field: FieldInfo) -> type[BaseModel] | None:
    members = get_args(field.annotation) or [field.annotation]
    return next((member for member in members if isinstance(member, type) and issubclass(member, BaseModel)), None)


def _table(kind: type[BaseModel], prefix: str) -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in kind.model_fields.items():
        if _section_of(field):
            continue
        if not field.description:
            raise ValueError(f"{prefix}{name} has no docstring")
        words = ", ".join(f"`{word}`" for word in _words(field.annotation))
        meaning = " ".join(field.description.split()) + (f". Choices: {words}" if words.count(",") else "")
        lines.append(f"| `{prefix}{name}` | {_default(field)} | {meaning} |")
    return "\n".join(lines) + "\n"


def _words(annotation: Any) -> list[Any]:
    """The values of a key that takes only certain words."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    members = [member for member in get_args(annotation) if member is not type(None)]
    return _words(members[0]) if len(members) == 1 else []


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return f"`{json.dumps(value).replace(chr(34), '')}`"


if __name__ == "__main__":
    PAGE.write_text(page())
