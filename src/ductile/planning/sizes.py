"""Measuring a recipe's model on the meta device, for the sizes that do not depend on the layout."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ductile.errors import InputError
from ductile.files.dtypes import PRECISIONS
from ductile.models.description import Description, find_model
from ductile.models.lora.adapt import Plan
from ductile.models.matrices import Matrix, find_matrices
from ductile.models.score_head import ScoreHead, build_model
from ductile.models.source.overrides import with_config
from ductile.nn.experts import routing_of
from ductile.nn.loss import chunk_rows
from ductile.objectives.objective import Objective
from ductile.parallel.experts.discovery import count_experts, find_experts
from ductile.parallel.tensor.split import plan_split, valid_degrees
from ductile.parallel.unit import default_units
from ductile.planning.activations import CpuActivations, GpuActivations, SavedActivations
from ductile.planning.packings import expected_packings
from ductile.recipe.adapters import plan_adapters
from ductile.recipe.keys import Recipe
from ductile.recipe.roles import choose_roles
from ductile.training import machine
from ductile.training.inputs.frozen import build_second, is_the_base
from ductile.training.inputs.head import with_score_head
from ductile.training.inputs.tokenizer import with_recipe_tokens
from ductile.training.prepare import choose_objective, freeze


@dataclass(frozen=True)
class Bytes:
    """The bytes that a set of parameters takes in each of its forms, before sharding."""

    saved: float = 0.0  # weights and optimizer state in a checkpoint
    held: float = 0.0  # the same in memory, with the frozen weights
    sums: float = 0.0  # accumulated fp32 gradients
    gathered: float = 0.0  # all-gathered weights, in the compute dtype
    gradients: float = 0.0  # gradients in the dtype in which they are sent
    muon: float = 0.0  # the matrices that Muon's update exchanges

    def __add__(self, other: "Bytes") -> "Bytes":
        return Bytes(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, factor: float) -> "Bytes":
        return Bytes(*(value * factor for value in vars(self).values()))


@dataclass(frozen=True)
class UnitSizes:
    whole: Bytes  # parameters that every tensor-parallel rank all-gathers in full
    sliced: Bytes  # parameters that tensor parallelism splits
    experts: Bytes
    layer: int | None  # the layer's index, if it has experts
    # The activation bytes per token, as in `SavedActivations`. Here `routed` covers all of a token's experts.
    shared: float
    divided: float
    routed: float
    all_reduces: int  # tensor-parallel all-reduces of activations in one pass


@dataclass(frozen=True)
class Sizes:
    recipe: Recipe
    parameters: int
    root: UnitSizes
    layers: tuple[UnitSizes, ...]
    experts: dict[int, int]
    tensor_degrees: list[int]
    width: int  # the bytes of one token's hidden state
    residual: int  # the bytes of one token's residual, over all streams of a hyper-connected model
    choices: int  # experts per token
    tokens: int  # in a microbatch. A pair has two sequences
    head: float  # the bytes of a chunk of logits, or of the scores
    module: Any
    trained: bool
    base_pass: bool = False  # each round also runs the model with its adapters off
    second: "Sizes | None" = None  # the objective's frozen model, if that is another copy
    lent: float = 0.0  # the bytes that the frozen model's pass leaves for the trained one's loss


def measure(recipe: Recipe, device: torch.device) -> Sizes:
    if recipe.precision == "auto":  # The job may be for other hardware than this.
        recipe = recipe.model_copy(
            update={"precision": "bf16" if device.type != "cpu" else machine.default_precision(device)}
        )
    objective, description = choose_objective(recipe, None), Description.read(recipe.model, find_model(recipe.model))
    description = with_recipe_tokens(with_config(description, recipe.config), recipe)
    module = build_model(_with_head(description, recipe, objective), PRECISIONS[recipe.precision])
    quantization = description.quantization() if recipe.init == "pretrained" else {}
    parameters, matrices = _apply(plan_adapters(recipe, description, module), module, quantization)
    freeze(module, recipe.freeze)
    sizes = _sizes(module, parameters, matrices, recipe, objective, device)
    if objective.frozen is None or is_the_base(objective, recipe):
        return replace(sizes, base_pass=objective.frozen is not None)

    description, module, plan = build_second(objective.frozen, recipe)
    parameters, matrices = _apply(plan, module, description.quantization() if objective.frozen.model else quantization)
    second = _sizes(module.requires_grad_(False), parameters, matrices, recipe, objective, device)
    lent = 0.0
    if recipe.objective.name == "distill":  # A copy of the teacher's head, its hidden states and a chunk of its logits.
        vocabulary = module.config.get_text_config().vocab_size
        lent = (vocabulary + sizes.tokens) * second.width + sizes.head
    degrees = [degree for degree in sizes.tensor_degrees if degree in second.tensor_degrees]
    return replace(sizes, second=second, lent=lent, tensor_degrees=degrees)


def _with_head(description: Description, recipe: Recipe, objective: Objective) -> Description:
    """If the labels cannot be read, two outputs are assumed. A score head is a tiny part of a model."""
    try:
        return with_score_head(description, recipe, objective)
    except InputError:
        return ScoreHead(tuple(objective.labels or ("0", "1")), "regression", 0).attached_to(description)


def _apply(plan: Plan | None, module: Any, quantization: Mapping[str, Any]) -> tuple[int, list[Matrix]]:
    """Give a module its adapters and quantised weights. Return its parameter count and matrices from before that."""
    parameters, matrices = sum(p.numel() for p in module.parameters()), [*find_matrices(module).values()]
    if plan:
        plan.assume(expected_packings(quantization, matrices))
        plan.install()
    return parameters, matrices


def _sizes(
    module: Any, parameters: int, matrices: list[Matrix], recipe: Recipe, objective: Objective, device: torch.device
) -> Sizes:
    dtype, trained = PRECISIONS[recipe.precision], any(p.requires_grad for p in module.parameters())
    units, config = default_units(module), module.config.get_text_config()
    degrees = valid_degrees(module, units)
    split = plan_split(module, units, degrees[-1])
    roles = choose_roles(module, recipe.optimizer) if trained else {}
    names = {p: name for name, p in module.named_parameters()}
    routings = find_experts([module, *units])
    owned = {p for member in module.modules() if routing_of(member) for p in member.parameters()}
    choices = next(
        (n for key in ("num_experts_per_tok", "top_k_experts", "moe_k") if (n := getattr(config, key, 0))), 1
    )
    width, streams = config.hidden_size * dtype.itemsize, getattr(config, "hc_mult", 1)
    activations = (CpuActivations if device.type == "cpu" else GpuActivations)(
        module, matrices, split, dtype, recipe.data
    )
    sequences = min(recipe.batch.micro_rows, recipe.batch.step_rows) * (2 if objective.rows == "pairs" else 1)
    tokens = sequences * int(recipe.data.max_length)
    logits = min(chunk_rows(tokens, config.hidden_size, device), tokens) * config.vocab_size

    def size_of(p: torch.Tensor) -> Bytes:
        n, computed = p.numel(), p.numel() * p.itemsize
        if not p.requires_grad:
            return Bytes(computed if trained and not recipe.lora else 0, computed, gathered=computed)
        muon, stored = roles[names[p]].kind == "muon", 4 * n if recipe.optimizer.masters else computed
        state = stored * (2 if muon else 3 + recipe.optimizer.amsgrad)
        return Bytes(state, state, 4 * n, computed, computed if recipe.exact else 4 * n, computed * muon)

    def unit_sizes(held: list[torch.Tensor], members: set[Any], layer: int | None) -> UnitSizes:
        kinds = {kind: Bytes() for kind in ("whole", "sliced", "experts")}
        for p in held:
            kinds["experts" if p in owned else "sliced" if p in split.dims else "whole"] += size_of(p)
        kept = activations.of(members) if members else SavedActivations()
        sums = sum(split.styles.get(member, "").startswith("rowwise") for member in members)
        return UnitSizes(
            kinds["whole"],
            kinds["sliced"],
            kinds["experts"],
            layer,
            kept.shared,
            kept.divided,
            kept.routed * choices,
            sums,
        )

    inside = {p for unit in units for p in unit.parameters()}
    return Sizes(
        recipe,
        parameters,
        unit_sizes([p for p in names if p not in inside], set(), None),
        tuple(unit_sizes([*u.parameters()], {*u.modules()}, n if n in routings else None) for n, u in enumerate(units)),
        {layer: count_experts(routing) for layer, routing in routings.items()},
        degrees,
        width,
        width * streams,
        choices,
        tokens,
        (tokens * module.config.num_labels if objective.scores else logits) * dtype.itemsize,
        module,
        trained,
    )
