"""What a job asks of its ranks' memory."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ductile.data.order import Order
from ductile.estimates.sizes import Sizes
from ductile.models.configs import setting
from ductile.models.description import Description
from ductile.objectives.choose import objective_of
from ductile.objectives.objective import Frozen, Objective
from ductile.parallel.unit import default_units
from ductile.training.fitting.measure import measure, sequences_of
from ductile.training.inputs.mixture import RecipeData


@dataclass(frozen=True)
class Demand:
    on_cpu: bool
    measure: Callable[[], Sizes]  # at the job's longest row
    upper_bound: float  # which takes no time to work out, and spares a small job the estimate
    sure_length: int  # no refusal rests on longer rows. It is 0 if nothing is left to train


def demand_of(
    data: RecipeData,
    description: Description,
    module: Any,
    objective: Objective,
    frozen: Frozen | None,  # the objective's, at the revision to use
    device: torch.device,
    order: Order,
    steps_left: int,
) -> Demand:
    recipe, longest = data.recipe, max(part.longest for part in data.train)
    sequences = sequences_of(recipe, objective, order.rows)
    bound = math.inf if frozen and frozen.model else _upper_bound(module, sequences, longest)
    sizes = functools.partial(measure, recipe, description, objective, frozen, device, (sequences, longest))
    if type(objective) is not type(objective_of(recipe.objective)):  # A user's own may run any part of a microbatch.
        sure = 1
    elif steps_left >= order.steps_an_epoch and not order.shares:
        sure = longest
    else:  # The longest row may never come.
        median = min(part.corpus.summary.length_at(0.5) for part in data.train)
        sure = median // 2 if objective.rows == "pairs" else median
    if recipe.recompute != "auto":
        sure //= 2  # Every layer's activations may then count, and an odd model's are known only roughly.
    return Demand(device.type == "cpu", sizes, bound, max(sure, 1) if steps_left > 0 else 0)


def _upper_bound(module: Any, sequences: int, length: int) -> float:
    """Far more bytes than a rank needs for this model and a frozen copy, with nothing recomputed or sharded."""
    shapes = [parameter.shape for parameter in module.parameters()]
    widths = sum(shape[:-2].numel() * sum(shape[-2:]) for shape in shapes)
    scores = setting(module.config.get_text_config(), "num_attention_heads") * len(default_units(module)) * length
    return 64 * sum(shape.numel() for shape in shapes) + 16 * sequences * length * (widths + scores)
