"""An export's model card. It names no path and no data, since it may be published."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import yaml

from ductile.checkpoint.diff import ABOUT
from ductile.models.source.companions import BASE_CARD

BASE_CONFIG = "base_config.json"  # Under its usual name, transformers would take an adapter's folder for a model's.
BASE_CONFIG_ADVICE = (
    "The adapter was trained with an overridden config. Load its base model with "
    f"`config=AutoConfig.from_pretrained(PATH)`, where PATH is the adapter's {BASE_CONFIG}."
)

_TAG = "ductile"
_INHERITED = ("license", "license_name", "license_link", "language")
_HUB_NAME = re.compile(r"((\w[\w.-]*/)?\w[\w.-]*)(@.*)?", re.ASCII)


def model_card(
    extra: Mapping[str, Any], model: str | None, files: Mapping[str, bytes], *, adapter: bool, random: bool
) -> bytes:
    """`extra` is the checkpoint's, and `model` the absolute path or the Hub name that the run began with."""
    recipe, base_card = recipe_of(extra), files.get(BASE_CARD)
    hub_name = found[1] if not random and (found := _HUB_NAME.fullmatch(model or "")) else None
    front: dict[str, Any] = {"library_name": "peft" if adapter else "transformers", "tags": [_TAG]}
    front |= {} if random else _front_matter(base_card, _INHERITED)
    front |= {"base_model": hub_name} if hub_name else {}

    base = f"[{hub_name}](https://huggingface.co/{hub_name})" if hub_name else "a pretrained model"
    title = "A LoRA adapter" if adapter else "A model" if random else "A fine-tuned model"
    origin = "from random weights" if random else f"from {base}"
    lines = [f"# {title}", "", f"It was trained with Ductile, {origin}.", ""]
    if facts := _facts(extra, recipe):
        lines += ["| Setting | Value |", "|---|---|", *(f"| {name} | {value} |" for name, value in facts.items()), ""]
    if BASE_CONFIG in files:
        lines += [BASE_CONFIG_ADVICE, ""]
    if base_card:
        lines += [f"The card of the original model is [{BASE_CARD}]({BASE_CARD}).", ""]
    return "\n".join(["---", yaml.safe_dump(front, allow_unicode=True) + "---", "", *lines]).encode()


def is_our_card(card: bytes) -> bool:
    return _TAG in _front_matter(card, ["tags"]).get("tags", ())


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


def _front_matter(card: bytes | None, keys: Iterable[str]) -> dict[str, Any]:
    """Fields of a card's front matter that hold a text or a list of texts."""
    with suppress(yaml.YAMLError, ValueError, AttributeError, RecursionError):
        if found := re.match(r"\s*---\r?\n(.*?)\r?\n---", (card or b"").decode("utf-8-sig"), re.DOTALL):
            fields = yaml.load(found[1], yaml.BaseLoader)  # Every value stays text: Norwegian is `no`.
            return {key: value for key in keys if (value := fields.get(key)) and all(type(v) is str for v in value)}
    return {}
