"""An export's model card. It names no path and no data, since it may be published."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import yaml

from ductile.checkpoint.diff import ABOUT

CARD, BASE_CARD = "README.md", "README.base.md"

_INHERITED = ("license", "license_name", "license_link", "language")
_HUB_NAME = re.compile(r"((\w[\w.-]*/)?\w[\w.-]*)(@.*)?", re.ASCII)


def model_card(
    extra: Mapping[str, Any], model: str | None, base_card: bytes | None, *, adapter: bool, random: bool
) -> bytes:
    """`extra` is the checkpoint's, and `model` the absolute path or the Hub name that the run began with."""
    recipe = recipe_of(extra)
    hub_name = found[1] if not random and (found := _HUB_NAME.fullmatch(model or "")) else None
    front: dict[str, Any] = {"library_name": "peft" if adapter else "transformers", "tags": ["ductile"]}
    front |= {} if random else _inherited(base_card)
    front |= {"base_model": hub_name} if hub_name else {}

    base = f"[{hub_name}](https://huggingface.co/{hub_name})" if hub_name else "a pretrained model"
    title = "A LoRA adapter" if adapter else "A model" if random else "A fine-tuned model"
    origin = "from random weights" if random else f"from {base}"
    lines = [f"# {title}", "", f"It was trained with Ductile, {origin}.", ""]
    if facts := _facts(extra, recipe):
        lines += ["| Setting | Value |", "|---|---|", *(f"| {name} | {value} |" for name, value in facts.items()), ""]
    if base_card:
        lines += [f"The card of the original model is [{BASE_CARD}]({BASE_CARD}).", ""]
    return "\n".join(["---", yaml.safe_dump(front, allow_unicode=True) + "---", "", *lines]).encode()


def recipe_of(extra: Mapping[str, Any]) -> Mapping[str, Any]:
    """The recipe that a checkpoint of `ductile train` records. A user's own loop may have stored anything."""
    return _section(_section(extra, ABOUT), "recipe")


def _section(fields: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return section if isinstance(section := fields.get(key), dict) else {}


def _facts(extra: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, object]:
    if not recipe:
        return {}
    facts = {
        "Objective": _section(extra, ABOUT).get("objective") or _section(recipe, "objective").get("name", "causal"),
        "Optimizer steps": _section(extra, "position").get("step"),
        "Rows in a step": _section(recipe, "batch").get("step_rows"),
        "Longest row": _section(recipe, "data").get("max_length"),
        "Optimizer": _section(recipe, "optimizer").get("name"),
        "Peak learning rate": _section(recipe, "optimizer").get("lr"),
        "Precision": recipe.get("precision"),
    }
    return {name: value for name, value in facts.items() if value is not None}


def _inherited(card: bytes | None) -> dict[str, Any]:
    """Fields of a card's front matter that hold a text or a list of texts."""
    with suppress(yaml.YAMLError, ValueError, AttributeError, RecursionError):
        if found := re.match(r"\s*---\r?\n(.*?)\r?\n---", (card or b"").decode("utf-8-sig"), re.DOTALL):
            fields = yaml.load(found[1], yaml.BaseLoader)  # Every value stays text: Norwegian is `no`.
            return {
                key: value for key in _INHERITED if (value := fields.get(key)) and all(type(v) is str for v in value)
            }
    return {}
