"""Finding a module's units and parameters, and this rank's piece of each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ductile.errors import InputError
from ductile.internals import own_children, own_parameters
from ductile.layout.owners import Ownership
from ductile.nn.experts import Routing
from ductile.nn.projection import adapters_of
from ductile.parallel.unit import Placeholder, Site
from ductile.state.placement import STORAGE_DTYPES, Placement


@dataclass(frozen=True, eq=False)
class FoundParameter:
    """A parameter that is yet to be sharded, with the index of its unit and the attributes that hold it."""

    value: nn.Parameter
    placement: Placement
    compute_dtype: torch.dtype
    unit: int
    holders: list[tuple[nn.Module, str]]


def name_units(module: nn.Module, units: Sequence[nn.Module]) -> dict[nn.Module, str]:
    """The root and the checked units, in order, with their names."""
    names = {member: name for name, member in module.named_modules()}
    members = {module: "the root"}
    for unit in units:
        if unit not in names:
            raise InputError(f"a unit of the class {type(unit).__name__} is not part of the module")
        if unit in members:
            raise InputError(f"{members[unit]} is a unit twice")
        members[unit] = names[unit]
    for unit in units:
        for inner in unit.modules():
            if inner is not unit and inner in members:
                raise InputError(f"the unit {names[inner]} lies inside the unit {names[unit]}")
    return members


def find_parameters(
    module: nn.Module,
    members: Sequence[nn.Module],
    routings: Mapping[int, Routing],
    ownership: Ownership,
    place: tuple[int, int],  # this rank in its replica, and that replica's size
    compute_dtype: torch.dtype | None,
    storage_dtype: torch.dtype | None,
) -> list[FoundParameter]:
    indices = {member: index for index, member in enumerate(members)}
    uses: dict[nn.Parameter, list[tuple[str, int, nn.Module, str]]] = defaultdict(list)

    def visit(member: nn.Module, prefix: str, unit: int) -> None:
        unit = indices.get(member, unit)
        for attribute, value in own_parameters(member).items():
            if isinstance(value, Placeholder):
                raise InputError(f"{prefix}{attribute} is already sharded")
            if value is not None:
                uses[value].append((prefix + attribute, unit, member, attribute))
        for name, child in own_children(member).items():
            if child is not None:
                visit(child, f"{prefix}{name}.", unit)

    visit(module, "", 0)
    if compute_dtype is not None and not compute_dtype.is_floating_point:
        raise InputError(f"compute_dtype must be a floating dtype, not {compute_dtype}")
    layers = {value: layer for layer, routing in routings.items() for value in routing.module.parameters()}
    own_dtype = {name for name, adapter in adapters_of(module) if adapter.dtype}
    for prefix, member in module.named_modules():
        if getattr(member, "keeps_dtype", False):
            own_dtype.update(name for name, _ in member.named_parameters(prefix))
    parameters = []
    for value, used in uses.items():
        name, *aliases = (use[0] for use in used)
        stored = (storage_dtype or value.dtype) if value.requires_grad else value.dtype
        if value.requires_grad and stored not in STORAGE_DTYPES:
            raise InputError(f"{name}: storage must be fp32, fp16 or bf16, not {stored}. Set storage_dtype")
        layer = layers.get(value)
        piece = ownership.piece(tuple(value.shape), layer, *place)
        placement = Placement(name, piece, stored, value.requires_grad, tuple(aliases), layer)
        # Keeps the bits: a parameter that units share belongs to the root, so its gradient is exchanged once a round.
        unit = used[0][1] if len({use[1] for use in used}) == 1 else 0
        if layer is not None and not unit:
            raise InputError(f"{name} holds experts, and is tied to {aliases[0]} in another unit")
        computed = (
            (compute_dtype or value.dtype) if value.is_floating_point() and name not in own_dtype else value.dtype
        )
        parameters.append(FoundParameter(value, placement, computed, unit, list(dict.fromkeys(u[2:] for u in used))))
    return parameters


def sites_of(parameter: FoundParameter) -> list[Site]:
    placement = parameter.placement
    shell = torch.empty(placement.piece.shape, dtype=parameter.compute_dtype, device="meta")
    placeholder = Placeholder(shell, placement.trainable)
    placeholder.label = placement.name
    return [Site(holder, attribute, placement.name, placeholder) for holder, attribute in parameter.holders]
