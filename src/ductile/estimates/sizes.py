"""Measuring a model on the meta device, for the sizes that do not depend on the layout."""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from ductile.errors import InputError
from ductile.estimates.activations import CpuActivations, GpuActivations, LayerActivations
from ductile.estimates.cost import Cost, cost_of
from ductile.estimates.packings import expected_packings
from ductile.files.dtypes import PRECISIONS
from ductile.models.configs import CHOICES, setting
from ductile.models.layers.replace import use_our_kernels
from ductile.models.lora.adapt import Plan
from ductile.models.matrices import Matrix, find_matrices
from ductile.models.meta import meta_model
from ductile.nn.experts import routing_of
from ductile.nn.projection import projections_of
from ductile.parallel.experts.discovery import count_experts, find_experts
from ductile.parallel.tensor.split import TensorSplit, plan_split
from ductile.parallel.unit import default_units
from ductile.recipe.keys import Recipe
from ductile.recipe.roles import choose_roles

_PROBED_LAYERS = 4


@dataclass(frozen=True)
class Bytes:
    """The bytes that a set of parameters takes in each of its forms, before sharding."""

    saved: float = 0.0  # weights and optimizer state in a checkpoint
    held: float = 0.0  # the same in memory, with the frozen weights
    sums: float = 0.0  # accumulated fp32 gradients
    gathered: float = 0.0  # all-gathered weights, in the compute dtype
    trained: float = 0.0  # the part of those that is trained, and so also the gradients as they are computed
    gradients: float = 0.0  # gradients in the dtype in which they are sent
    muon: float = 0.0  # the matrices that Muon's update exchanges

    def __add__(self, other: "Bytes") -> "Bytes":
        return Bytes(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, factor: float) -> "Bytes":
        return Bytes(*(value * factor for value in vars(self).values()))

    @property
    def frozen(self) -> float:
        return self.gathered - self.trained


@dataclass(frozen=True)
class UnitSizes:
    whole: Bytes  # parameters that every tensor-parallel rank all-gathers in full
    sliced: Bytes  # parameters that tensor parallelism splits
    experts: Bytes
    decoded: float  # the bytes of its largest quantised weight, once that is dequantised
    activations: LayerActivations
    all_reduces: int  # tensor-parallel all-reduces of activations in one pass

    @property
    def everything(self) -> Bytes:
        return self.whole + self.sliced + self.experts


@dataclass(frozen=True)
class HeadSizes:
    outputs: int  # the vocabulary, or the scores
    trained: bool
    tied: bool
    sliced: bool  # by tensor parallelism


@dataclass(frozen=True)
class Units:
    """A model's units, as one tensor degree splits them."""

    root: UnitSizes
    layers: dict[UnitSizes, list[int]]  # each kind of layer, with the numbers of those that are of it
    head: HeadSizes

    @property
    def everything(self) -> Bytes:
        return sum((unit.everything * len(numbers) for unit, numbers in self.layers.items()), self.root.everything)


@dataclass(frozen=True)
class Sizes:
    recipe: Recipe
    device: torch.device
    module: Any
    parameters: int
    cost: Cost
    units: Callable[[int], Units]  # at a tensor degree. It refuses one that does not suit the model
    experts: dict[int, int]
    hidden: int  # the values in one token's hidden state
    streams: int  # of a hyper-connected model's residual
    choices: int  # experts per token
    trained: bool
    sequences: int  # in a microbatch. A pair has two
    length: int
    base_pass: bool = False  # each round also runs the model with its adapters off
    second: "Sizes | None" = None  # the objective's frozen model, if that is another copy

    @property
    def itemsize(self) -> int:
        return PRECISIONS[self.recipe.precision].itemsize

    @property
    def width(self) -> int:
        """The bytes of one token's hidden state."""
        return self.hidden * self.itemsize

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @functools.cached_property
    def shallow(self) -> Any:
        """A model of only the first layers, for probes whose time grows with the depth."""
        config = copy.deepcopy(self.module.config)
        text = vars(config.get_text_config())
        if (depth := text.get("num_hidden_layers", 0)) <= _PROBED_LAYERS:
            return self.module
        by_layer = {key: value for key, value in text.items() if isinstance(value, list) and len(value) == depth}
        text.update({key: value[:_PROBED_LAYERS] for key, value in by_layer.items()}, num_hidden_layers=_PROBED_LAYERS)
        if "num_kv_shared_layers" in text:  # Those are the last layers, which take their keys from earlier ones.
            text["num_kv_shared_layers"] = 0
        with suppress(InputError):
            return meta_model(config, torch.float32, architecture=type(self.module))
        return self.module

    @property
    def models(self) -> list["Sizes"]:
        return [self, self.second] if self.second else [self]

    def with_length(self, length: int) -> "Sizes":
        return replace(self, length=length, second=self.second and self.second.with_length(length))


def sizes_of(
    module: Any,
    plan: Plan | None,
    quantization: Mapping[str, Any],
    recipe: Recipe,
    device: torch.device,
    shape: tuple[int, int],
    *,
    trained: bool = True,
) -> Sizes:
    """Return the sizes for microbatches of this (sequences, length). The module gets its adapters and kernels."""
    parameters, matrices = sum(p.numel() for p in module.parameters()), [*find_matrices(module).values()]
    cost, dtype = cost_of(module, adapted=plan is not None), PRECISIONS[recipe.precision]
    if plan:
        plan.assume(expected_packings(quantization, matrices))
        plan.install()
    if not trained:
        module.requires_grad_(False)
    if device.type != "cpu":  # to see which layers they replace
        use_our_kernels(module, torch.device("meta"), dtype, exact=True)
    config, routings = module.config.get_text_config(), find_experts([module, *default_units(module)])
    return Sizes(
        recipe,
        device,
        module,
        parameters,
        cost if trained else cost.forward_only(),
        functools.cache(_Measurer(module, matrices, recipe, device, shape[1], trained).units),
        {layer: count_experts(routing) for layer, routing in routings.items()},
        config.hidden_size,
        getattr(config, "hc_mult", 1),
        setting(config, *CHOICES) or 1,
        trained,
        *shape,
    )


def _head_of(module: Any, split: TensorSplit) -> HeadSizes:
    if (head := module.get_output_embeddings()) is None:
        return HeadSizes(module.config.num_labels, False, False, False)
    weight = next(head.parameters())
    tied = any(weight is other for other in module.get_input_embeddings().parameters())
    return HeadSizes(module.config.get_text_config().vocab_size, weight.requires_grad, tied, head in split.styles)


class _Measurer:
    def __init__(
        self, module: Any, matrices: list[Matrix], recipe: Recipe, device: torch.device, length: int, trained: bool
    ) -> None:
        self._module, self._matrices, self._recipe, self._trained = module, matrices, recipe, trained
        self._activations = CpuActivations if device.type == "cpu" else GpuActivations
        self._data, self._dtype = recipe.data.model_copy(update={"max_length": length}), PRECISIONS[recipe.precision]
        roles = choose_roles(module, recipe.optimizer) if trained else {}
        self._muon = {p for name, p in module.named_parameters() if name in roles and roles[name].kind == "muon"}
        self._owned = {p for member in module.modules() if routing_of(member) for p in member.parameters()}

    def units(self, tensor: int) -> Units:
        module, units = self._module, default_units(self._module)
        split = plan_split(module, units, tensor)
        activations = self._activations(module, self._matrices, split, self._dtype, self._data)
        layers: dict[UnitSizes, list[int]] = {}
        for number, unit in enumerate(units):
            members = {*unit.modules()}
            sizes = self._unit([*unit.parameters()], members, split, activations.of(members))
            layers.setdefault(sizes, []).append(number)
        inside = {p for unit in units for p in unit.parameters()}
        root = self._unit([p for p in module.parameters() if p not in inside], set(), split, LayerActivations())
        return Units(root, layers, _head_of(module, split))

    def _unit(
        self, parameters: list[torch.Tensor], members: set[Any], split: TensorSplit, activations: LayerActivations
    ) -> UnitSizes:
        kinds = {kind: Bytes() for kind in ("whole", "sliced", "experts")}
        for p in parameters:
            kinds["experts" if p in self._owned else "sliced" if p in split.dims else "whole"] += self._bytes(p)
        packed = [math.prod(p.shape) for member in members for p in projections_of(member).values() if p.packing]
        decoded = max(packed, default=0) * self._dtype.itemsize
        sums = sum(split.styles.get(member, "").startswith("rowwise") for member in members)
        return UnitSizes(kinds["whole"], kinds["sliced"], kinds["experts"], decoded, activations, sums)

    def _bytes(self, p: torch.Tensor) -> Bytes:
        recipe, n, computed = self._recipe, p.numel(), p.numel() * p.itemsize
        if not p.requires_grad:
            return Bytes(computed if self._trained and not recipe.lora else 0, computed, gathered=computed)
        muon, stored = p in self._muon, 4 * n if recipe.optimizer.masters else computed
        state = stored * (2 if muon else 3 + recipe.optimizer.amsgrad)
        return Bytes(state, state, 4 * n, computed, computed, computed if recipe.exact else 4 * n, computed * muon)
