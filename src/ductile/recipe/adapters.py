"""Converting a recipe's `lora` and `quantize` keys into a plan of which matrices to adapt and quantise."""

from typing import Any

from ductile.errors import InputError
from ductile.files.dtypes import PRECISIONS
from ductile.models.description import Description
from ductile.models.lora.adapt import Plan
from ductile.models.lora.adaptation import Lora
from ductile.models.lora.peft_import import added_tokens_of
from ductile.models.open import Origin
from ductile.models.tokens.vocabulary import NewTokens
from ductile.recipe.keys import Recipe
from ductile.recipe.token_keys import line_to_add


def plan_adapters(recipe: Recipe, description: Description, module: Any) -> Plan | None:
    """Return the plan, or None without `lora`. A resumed run uses its saved targets and ignores `lora.adapter`."""
    lora = recipe.lora
    if lora is None:
        if recipe.quantize:
            raise InputError("`quantize` needs `lora`: packed weights cannot be trained")
        return None
    if recipe.freeze:
        raise InputError("`lora` already freezes the whole model. Leave `freeze` out, and choose with lora.targets")
    if recipe.moe.bias_rate:
        raise InputError("moe.bias_rate changes the base model, so it cannot go with `lora`")
    if lora.dtype == "fp16" and recipe.precision != "fp16":
        raise InputError("lora.dtype: fp16 needs precision: fp16, which scales the loss")
    if origin := Origin.of(description):
        return Plan(module, saved=origin.adaptation)
    if lora.adapter:
        _require_tokens_of(lora.adapter, description)
    dtype = PRECISIONS[lora.dtype] if lora.dtype else None
    quantize: Any = recipe.quantize
    if isinstance(quantize, dict):
        quantize = {target: None if kind == "none" else kind for target, kind in quantize.items()}
    return Plan(module, Lora(**lora.model_dump(exclude={"dtype", "tokens"}), dtype=dtype), quantize)


def _require_tokens_of(adapter: str, description: Description) -> None:
    """An adapter's rows for new tokens are right only under the same ids. It may have renamed reserved tokens."""
    if not (added := added_tokens_of(adapter)):
        return
    tokenizer, new = description.tokenizer(), NewTokens.of(description)
    first = min([len(tokenizer), *(new.ids if new else ())])
    needed = {id_: token for id_, token in sorted(added.items()) if id_ >= first}
    if any(tokenizer.convert_tokens_to_ids(token) != id_ for id_, token in needed.items()):
        raise InputError(
            f"the adapter {adapter} was trained with new tokens. Give the recipe the same ones, in this order: "
            f"{line_to_add(needed.values())}"
        )
