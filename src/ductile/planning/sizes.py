"""Measuring a recipe's model on the meta device, for the sizes that do not depend on the layout."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ductile.files.dtypes import PRECISIONS
from ductile.models.build import build_on_meta
from ductile.models.description import Description, find_model
from ductile.models.matrices import find_matrices
from ductile.nn.experts import routing_of
from ductile.nn.loss import chunk_rows
from ductile.parallel.experts.discovery import count_experts, find_experts
from ductile.parallel.tensor import plan_split, valid_degrees
from ductile.parallel.unit import default_units
from ductile.planning.activations import CpuActivations, GpuActivations, SavedActivations
from ductile.planning.packings import expected_packings
from ductile.recipe.adapters import plan_adapters
from ductile.recipe.keys import Recipe
from ductile.recipe.roles import choose_roles
from ductile.training import machine
from ductile.training.inputs.tokenizer import with_recipe_tokens
from ductile.training.job import freeze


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
    head: float  # the bytes of a chunk of logits
    module: Any


def measure(recipe: Recipe, device: torch.device) -> Sizes:
    if recipe.precision == "auto":  # The job may be for other hardware than this.
        recipe = recipe.model_copy(
            update={"precision": "bf16" if device.type != "cpu" else machine.default_precision(device)}
        )
    description, dtype = Description.read(recipe.model, find_model(recipe.model)), PRECISIONS[recipe.precision]
    description = with_recipe_tokens(description, recipe)
    module = build_on_meta(description.config(), dtype)
    parameters, matrices = sum(p.numel() for p in module.parameters()), [*find_matrices(module).values()]
    if plan := plan_adapters(recipe, description, module):
        stored = expected_packings(description.quantization(), matrices) if recipe.init == "pretrained" else {}
        plan.adaptation = replace(plan.adaptation, packings=plan.adaptation.packings | stored)
        plan.install()
    freeze(module, recipe.freeze)

    units, config = default_units(module), module.config.get_text_config()
    degrees = valid_degrees(module, units)
    split = plan_split(module, units, degrees[-1])
    roles, names = choose_roles(module, recipe.optimizer), {p: name for name, p in module.named_parameters()}
    routings = find_experts([module, *units])
    owned = {p for member in module.modules() if routing_of(member) for p in member.parameters()}
    choices = next(
        (n for key in ("num_experts_per_tok", "top_k_experts", "moe_k") if (n := getattr(config, key, 0))), 1
    )
    width, streams = config.hidden_size * dtype.itemsize, getattr(config, "hc_mult", 1)
    activations = (CpuActivations if device.type == "cpu" else GpuActivations)(
        module, matrices, split, dtype, recipe.data
    )
    tokens = recipe.batch.micro_rows * int(recipe.data.max_length)

    def size_of(p: torch.Tensor) -> Bytes:
        n, computed = p.numel(), p.numel() * p.itemsize
        if not p.requires_grad:
            return Bytes(0 if recipe.lora else computed, computed, gathered=computed)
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
        min(chunk_rows(tokens, config.hidden_size, device), tokens) * config.vocab_size * dtype.itemsize,
        module,
    )
