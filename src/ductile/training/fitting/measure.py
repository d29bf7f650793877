"""The sizes of a recipe's models. They are built anew on the meta device, since measuring changes them."""

from dataclasses import replace

import torch

from ductile.estimates.sizes import Sizes, sizes_of
from ductile.files.dtypes import PRECISIONS
from ductile.models.description import Description
from ductile.models.score_head import build_model
from ductile.objectives.objective import Frozen, Objective
from ductile.recipe.adapters import plan_adapters
from ductile.recipe.keys import Recipe
from ductile.recipe.roles import freeze
from ductile.training.inputs.frozen import build_second, is_the_base


def measure(
    recipe: Recipe,
    description: Description,
    objective: Objective,
    frozen: Frozen | None,  # the objective's, at the revision to use
    device: torch.device,
    shape: tuple[int, int],  # the sequences and the length of a microbatch
) -> Sizes:
    module = build_model(description, PRECISIONS[recipe.precision])
    quantization = description.quantization() if recipe.init == "pretrained" else {}
    plan = plan_adapters(recipe, description, module)
    freeze(module, recipe.freeze)
    sizes = sizes_of(module, plan, quantization, recipe, device, shape)
    if frozen is None or is_the_base(objective, recipe):
        return replace(sizes, base_pass=frozen is not None)
    description, module, plan = build_second(frozen, recipe)
    quantization = description.quantization() if frozen.model else quantization
    return replace(sizes, second=sizes_of(module, plan, quantization, recipe, device, shape, trained=False))


def sequences_of(recipe: Recipe, objective: Objective, rows: int) -> int:
    """How many sequences a microbatch has, if the data has that many rows. A pair has two."""
    return min(recipe.batch.micro_rows, recipe.batch.step_rows, rows) * (2 if objective.rows == "pairs" else 1)
