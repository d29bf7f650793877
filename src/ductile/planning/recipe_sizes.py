"""The sizes of a recipe's job, from as little as its model's config."""

import torch

from ductile.data.source import LEAST_AUTO_LENGTH
from ductile.errors import InputError
from ductile.estimates.sizes import Sizes
from ductile.models.build import build_on_meta
from ductile.models.description import Description, find_model
from ductile.models.limits import context_length
from ductile.models.score_head import ScoreHead
from ductile.models.source.overrides import with_config
from ductile.objectives.objective import Objective
from ductile.recipe.keys import Recipe
from ductile.training import machine
from ductile.training.fitting.measure import measure, sequences_of
from ductile.training.inputs.head import with_score_head
from ductile.training.inputs.tokenizer import with_recipe_tokens
from ductile.training.prepare import choose_objective, preview_data


def sizes_of_recipe(recipe: Recipe, device: torch.device) -> tuple[Sizes, str]:
    """Return the sizes for rows of `data.max_length`; and if that had to be assumed, the reason."""
    if recipe.precision == "auto":  # The job may be for other hardware than this.
        precision = machine.default_precision(device) if device.type == "cpu" else "bf16"
        recipe = recipe.model_copy(update={"precision": precision})
    objective = choose_objective(recipe, None)
    description = with_config(Description.read(recipe.model, find_model(recipe.model)), recipe.config)
    length, assumed = _row_length(recipe, description, objective)
    description = _with_head(with_recipe_tokens(description, recipe), recipe, objective)
    shape = sequences_of(recipe, objective, recipe.batch.step_rows), length
    return measure(recipe, description, objective, objective.frozen, device, shape), assumed


def _row_length(recipe: Recipe, description: Description, objective: Objective) -> tuple[int, str]:
    """Return `data.max_length` and "". If it is `auto` and the data is unreadable, return its minimum and the error."""
    if recipe.data.max_length != "auto":
        return recipe.data.max_length, ""
    module = build_on_meta(description.config(), torch.float32)
    try:
        data = preview_data(recipe, objective)[1]
    except InputError as error:
        return min(LEAST_AUTO_LENGTH, context_length(module) or LEAST_AUTO_LENGTH), str(error)
    return int(data.recipe.data.max_length), ""


def _with_head(description: Description, recipe: Recipe, objective: Objective) -> Description:
    """If the labels cannot be read, two outputs are assumed. A score head is a tiny part of a model."""
    try:
        return with_score_head(description, recipe, objective)
    except InputError:
        return ScoreHead(tuple(objective.labels or ("0", "1")), "regression", 0).attached_to(description)
