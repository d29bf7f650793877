"""Converting a recipe's `lora` and `quantize` keys into a plan of which matrices to adapt and quantise."""

from typing import Any

from ductile.errors import InputError
from ductile.files.dtypes import PRECISIONS
from ductile.models.description import Description
from ductile.models.lora.adapt import Plan
from ductile.models.lora.adaptation import Lora
from ductile.models.open import Origin
from ductile.recipe.keys import Recipe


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
    dtype = PRECISIONS[lora.dtype] if lora.dtype else None
    quantize: Any = recipe.quantize
    if isinstance(quantize, dict):
        quantize = {target: None if kind == "none" else kind for target, kind in quantize.items()}
    return Plan(module, Lora(**lora.model_dump(exclude={"dtype"}), dtype=dtype), quantize)
