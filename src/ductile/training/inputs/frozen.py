"""An objective's second model: opening and checking it before the ranks communicate, and then sharding it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ductile.errors import InputError, some
from ductile.estimates.cost import Cost, cost_of
from ductile.estimates.levels import Levels
from ductile.files.dtypes import PRECISIONS
from ductile.layout.copy import Fill
from ductile.layout.owners import Ownership
from ductile.models.context.probe import require_sliceable
from ductile.models.description import Description, find_model
from ductile.models.limits import position_limit
from ductile.models.lora.adapt import Plan
from ductile.models.open import with_weights
from ductile.models.probe import require_packable
from ductile.models.score_head import ScoreHead, build_model
from ductile.models.source.overrides import with_config
from ductile.models.tokens.vocabulary import NewTokens
from ductile.objectives.language_model import FrozenModel
from ductile.objectives.objective import Frozen, Objective
from ductile.parallel.buckets.frozen_hash import buffer_terms, frozen_terms
from ductile.parallel.experts.discovery import count_experts, find_experts
from ductile.parallel.model import ShardedModel
from ductile.parallel.shard import shard
from ductile.parallel.tensor.split import plan_split
from ductile.parallel.unit import default_units
from ductile.recipe.adapters import plan_adapters
from ductile.recipe.keys import Recipe
from ductile.recipe.ownership import resolve_owners
from ductile.state.adapter_record import identity_of
from ductile.training.inputs.tokenizer import with_recipe_tokens


@dataclass(frozen=True, eq=False)
class SecondModel:
    name: str
    module: Any  # on the meta device
    weights: Fill
    ownership: Ownership
    cost: Cost
    notices: tuple[str, ...]


def is_the_base(objective: Objective, recipe: Recipe) -> bool:
    """Whether the trained model with its adapters off is the frozen one, so that no second copy is needed."""
    lora = recipe.lora
    return objective.frozen == Frozen() and lora is not None and not (lora.adapter or lora.train or objective.scores)


def build_second(frozen: Frozen, recipe: Recipe, head: ScoreHead | None = None) -> tuple[Description, Any, Plan | None]:
    """Return the second model on the meta device, and the plan that gives it quantised weights or adapters."""
    name = frozen.model or recipe.model
    description = with_config(Description.read(name, find_model(name)), {} if frozen.model else recipe.config)
    description = with_recipe_tokens(description, recipe)
    description = head.attached_to(description) if head else description
    module = build_model(description, PRECISIONS[recipe.precision], recipe.seed)
    if frozen == Frozen():
        return description, module, plan_adapters(recipe, description, module)
    return (
        description,
        module,
        Plan(module, None, frozen.quantize) if frozen.quantize or description.quantization() else None,
    )


def open_second(
    frozen: Frozen,
    recipe: Recipe,
    first: Description,
    experts: Mapping[int, int],
    ownership: Ownership,
    ranks: int,
    longest: int,
) -> SecondModel:
    """`experts` and `ownership` are the trained model's, and `longest` is the length of the longest sequence."""
    description, module, plan = build_second(frozen, recipe, None if frozen.model else ScoreHead.of(first))
    name = description.origin
    _require_same_tokens(first, description)
    if (limit := position_limit(module)) and limit < longest:
        raise InputError(f"a row has {longest} tokens, and {name} has {limit} positions. Lower data.max_length")
    if recipe.data.pack:
        require_packable(module)
    plan_split(module, default_units(module), recipe.layout.tensor)
    require_sliceable(module, recipe.layout.context)
    counts = {n: count_experts(routing) for n, routing in find_experts([module, *default_units(module)]).items()}
    if counts != experts:
        layout = recipe.layout.model_copy(update={"expert": ownership.degree if counts else 1, "owners": None})
        ownership = resolve_owners(layout, ranks, counts, {})
    cost = cost_of(module)
    random_seed = recipe.seed if recipe.init == "random" and not frozen.model else None
    dtype = PRECISIONS[recipe.precision]
    opened = with_weights(module, description, name, dtype, random_seed, plan, recipe.seed, for_export=False)
    module.requires_grad_(False)
    notices = opened.notices if frozen.model else ()
    if frozen.model and (new := NewTokens.of(description)) and new.ids:
        tokens = some(map(str, description.tokenizer().convert_ids_to_tokens(list(new.ids))))
        notices += (f"{name} has never learned {tokens}, so it will find them unlikely wherever they stand.",)
    return SecondModel(name, module, opened.weights, ownership, cost, notices)


def shard_second(second: SecondModel, recipe: Recipe, first: ShardedModel) -> tuple[FrozenModel, str]:
    """Collective. Return the second model, laid out like the first, and a hash of its weights."""
    sharded = shard(
        second.module,
        first.group,
        weights=second.weights,
        offload=Levels.of(recipe).offload,
        prefetch=recipe.prefetch,
        keep_gathered=recipe.keep_gathered,
        exact=recipe.exact,
        owners=second.ownership,
        replicas=int(recipe.layout.replicas),
        tensor_degree=recipe.layout.tensor,
        context_degree=recipe.layout.context,
    )
    sharded.rounds.weights_are_fixed = True
    weights = frozen_terms(sharded.state.buckets, sharded.state.groups.replica)
    return FrozenModel(sharded), identity_of([weights, *buffer_terms(sharded.saved_buffers()).values()])


def _require_same_tokens(first: Description, second: Description) -> None:
    """Added tokens may differ, since a tuned model often renames the reserved ones of its base. New ones may not."""
    sizes = [one.config().get_text_config().vocab_size for one in (first, second)]
    tokenizers = []
    with suppress(InputError):
        tokenizers = [first.tokenizer(), second.tokenizer()]
    if not tokenizers:
        problem = f"their vocabularies have {sizes[0]:,} and {sizes[1]:,} tokens" if sizes[0] != sizes[1] else None
    elif (needed := min(len(tokenizers[0]), sizes[0])) > sizes[1]:
        problem = f"the data may hold {needed:,} different tokens, and {second.origin} knows {sizes[1]:,}"
    else:
        added, theirs = (
            {*tokenizers[0].added_tokens_decoder, *tokenizers[1].added_tokens_decoder},
            tokenizers[1].get_vocab(),
        )
        added -= {id_ for one in (first, second) if (new := NewTokens.of(one)) for id_ in new.ids}
        odd = [
            (id_, token)
            for token, id_ in tokenizers[0].get_vocab().items()
            if id_ not in added and theirs.get(token) != id_
        ]
        problem = f"the token {min(odd)[1]!r:.40} has another id in each" if odd else None
    if problem:
        raise InputError(f"{first.origin} and {second.origin} must share a tokenizer, but {problem}")
