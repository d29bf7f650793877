"""Turning a module into a sharded model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import xxhash
from torch import nn

from ductile.errors import InputError
from ductile.layout.copy import Fill, copy_from_whole
from ductile.layout.piece import Piece
from ductile.parallel.bucket import Bucket
from ductile.parallel.model import ShardedModel
from ductile.parallel.unit import Placeholder, Site, Unit, default_units
from ductile.state.placement import STORAGE_DTYPES, Placement
from ductile.transport.group import Group


@dataclass(frozen=True, eq=False)
class _Parameter:
    value: nn.Parameter
    placement: Placement
    compute_dtype: torch.dtype
    unit: int
    holders: list[tuple[nn.Module, str]]


def shard(
    module: nn.Module,
    group: Group | None = None,
    *,
    units: Sequence[nn.Module] | None = None,
    compute_dtype: torch.dtype | None = None,
    storage_dtype: torch.dtype | None = None,
    weights: Fill | None = None,
    recompute: bool = False,
    prefetch: bool = True,
    exact: bool = True,
) -> ShardedModel:
    """Collective. Spread a module's parameters over the ranks, and take them out of the module.

    Args:
        module: Its values are rank 0's. If it is on the meta device, they come from `weights` or from a later `load`.
        group: By default, all ranks.
        units: The submodules to gather one at a time, in the order that they run; by default the largest stack of
            layers. Ranks may skip any. Other parameters, and any that units share, are gathered for the whole round.
        compute_dtype: What floating parameters and inputs are cast to when used. By default, a parameter's own dtype.
        storage_dtype: What trainable parameters are kept in. By default, their own dtype.
        weights: `weights(name, span, out)` fills this rank's part of each parameter. See `random_weights`.
        recompute: Drop each unit's activations, and compute them again in backward.
        prefetch: Gather the next unit while this one runs.
        exact: If false, the backend sums gradients in an order of its own, and the bits depend on the layout.
    """
    group = group or Group()
    with group.together() as vote:
        members = _name_units(module, default_units(module) if units is None else units)
        parameters = _find_parameters(module, list(members), group, compute_dtype, storage_dtype)
        for name, buffer in module.named_buffers():
            if buffer.is_meta:
                raise InputError(
                    f"the buffer {name} is on the meta device. Buffers are not sharded: give it its values"
                )
        schema = [(p.placement.moved(0, 1), p.compute_dtype, p.unit, p.value.is_meta) for p in parameters]
        vote.value = xxhash.xxh3_64_hexdigest(repr((schema, weights is None, prefetch, exact)).encode())
    vote.agreed("the model's parameters or how to shard them")

    built = {}
    sharing: list[dict[object, list[_Parameter]]] = [defaultdict(list) for _ in members]
    for p in parameters:
        sharing[p.unit][p.placement.dtype, p.compute_dtype, p.placement.trainable].append(p)
    for (member, name), kinds in zip(members.items(), sharing, strict=True):
        buckets = [Bucket([p.placement for p in same], same[0].compute_dtype, group) for same in kinds.values()]
        built[member] = Unit(name, buckets, [site for same in kinds.values() for p in same for site in _sites(p)])
    pieces = {name: piece for unit in built.values() for b in unit.buckets for name, piece in b.pieces(b.flat).items()}

    if weights is not None:
        with group.together():
            for p in parameters:
                weights(p.placement.name, p.placement.piece.span, pieces[p.placement.name])
    else:
        for p in parameters:
            if not p.value.is_meta:
                whole = group.broadcast(p.value.detach().to(group.device).contiguous())
                copy_from_whole(whole, p.placement.piece.span, pieces[p.placement.name])

    # Nothing can be refused any more, so the module may change.
    for site in (site for unit in built.values() for site in unit.sites):
        site.module._parameters[site.attribute] = site.placeholder
    for member in module.modules():
        for name, held in member._buffers.items():
            member._buffers[name] = None if held is None else held.to(group.device)
    model = ShardedModel(
        module, group, built, input_dtype=compute_dtype, recompute=recompute, prefetch=prefetch, exact=exact
    )
    for buffer in model._buffers().values():
        buffer.copy_(group.broadcast(buffer.contiguous()))
    model._has_weights = weights is not None or not any(p.value.is_meta for p in parameters)
    return model


def _name_units(module: nn.Module, units: Sequence[nn.Module]) -> dict[nn.Module, str]:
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


def _find_parameters(
    module: nn.Module,
    members: Sequence[nn.Module],
    group: Group,
    compute_dtype: torch.dtype | None,
    storage_dtype: torch.dtype | None,
) -> list[_Parameter]:
    indices = {member: index for index, member in enumerate(members)}
    uses: dict[nn.Parameter, list[tuple[str, int, nn.Module, str]]] = defaultdict(list)

    def visit(member: nn.Module, prefix: str, unit: int) -> None:
        unit = indices.get(member, unit)
        for attribute, value in member._parameters.items():
            if isinstance(value, Placeholder):
                raise InputError(f"{prefix}{attribute} is already sharded")
            if value is not None:
                uses[value].append((prefix + attribute, unit, member, attribute))
        for name, child in member._modules.items():
            if child is not None:
                visit(child, f"{prefix}{name}.", unit)

    visit(module, "", 0)
    if compute_dtype is not None and not compute_dtype.is_floating_point:
        raise InputError(f"compute_dtype must be a floating dtype, not {compute_dtype}")
    parameters = []
    for value, used in uses.items():
        name, *aliases = (use[0] for use in used)
        stored = (storage_dtype or value.dtype) if value.requires_grad else value.dtype
        if value.requires_grad and stored not in STORAGE_DTYPES:
            raise InputError(f"{name}: storage must be fp32, fp16 or bf16, not {stored}. Set storage_dtype")
        piece = Piece(tuple(value.shape), group.rank, group.world)
        placement = Placement(name, piece, stored, value.requires_grad, tuple(aliases))
        # Keeps the bits: a parameter that units share belongs to the root, so its gradient is exchanged once a round.
        unit = used[0][1] if len({use[1] for use in used}) == 1 else 0
        computed = (compute_dtype or value.dtype) if value.is_floating_point() else value.dtype
        parameters.append(_Parameter(value, placement, computed, unit, list(dict.fromkeys(u[2:] for u in used))))
    return parameters


def _sites(parameter: _Parameter) -> list[Site]:
    placement = parameter.placement
    shell = torch.empty(placement.piece.shape, dtype=parameter.compute_dtype, device="meta")
    placeholder = Placeholder(shell, placement.trainable)
    placeholder.label = placement.name
    return [Site(holder, attribute, placement.name, placeholder) for holder, attribute in parameter.holders]
