"""Turning a module into a `ShardedModel`."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, get_args

import torch
import xxhash
from torch import nn

from ductile.errors import InputError
from ductile.internals import own_buffers, own_parameters
from ductile.layout.copy import Fill, copy_from_whole
from ductile.layout.grid import Grid
from ductile.layout.owners import Owners, Ownership, choose_owners
from ductile.layout.piece import Piece
from ductile.layout.work import rank_boundaries
from ductile.nn.collectives import TensorRanks
from ductile.nn.projection import adapters_of, projections_of
from ductile.parallel.buckets.bucket import Bucket
from ductile.parallel.buckets.keeping import agree_on_keeping
from ductile.parallel.buckets.owner_bucket import OwnerBucket
from ductile.parallel.buckets.tensor_buckets import SlicedBucket, WholeBucket
from ductile.parallel.context.ranks import check_calls, require_sliceable_module
from ductile.parallel.experts.discovery import count_experts, find_experts
from ductile.parallel.experts.dispatch import Dispatch
from ductile.parallel.groups import RankGroups
from ductile.parallel.kernel_setup import GRID, facts_to_share, set_up_kernels
from ductile.parallel.model import ShardedModel
from ductile.parallel.offload.link import HostLink
from ductile.parallel.parameters import FoundParameter, find_parameters, name_units, sites_of
from ductile.parallel.recompute.units import require_level
from ductile.parallel.tensor.layers import install_split, visit_by_shares
from ductile.parallel.tensor.split import TensorSplit, plan_split
from ductile.parallel.unit import Unit, default_units
from ductile.state.levels import Offload, Recompute
from ductile.transport.group import Group


def shard(
    module: nn.Module,
    group: Group | None = None,
    *,
    units: Sequence[nn.Module] | None = None,
    compute_dtype: torch.dtype | None = None,
    storage_dtype: torch.dtype | None = None,
    weights: Fill | None = None,
    recompute: Recompute = False,
    offload: Offload = "none",
    prefetch: bool = True,
    keep_gathered: bool | Literal["auto"] = False,
    exact: bool = True,
    expert_degree: int = 1,
    owners: Owners | Ownership = None,
    architecture: str | None = None,
    replicas: int = 1,
    tensor_degree: int = 1,
    tensor_plan: Mapping[str, str] | None = None,
    context_degree: int = 1,
) -> ShardedModel:
    """Collective. Shard a module's parameters over the ranks, and take them out of the module.

    Args:
        module: Rank 0's values are used. On the meta device, the values come from `weights` or from a later `load`.
        group: The ranks to shard over. By default, all of them.
        units: The submodules to all-gather one at a time, in the order that they run; by default the largest stack of
            layers. Ranks may skip any. Other parameters, and any that units share, are gathered for the whole round.
        compute_dtype: The dtype that floating parameters and inputs are cast to when used. By default a parameter
            keeps its own dtype, as it always does inside a module whose `keeps_dtype` is true.
        storage_dtype: The dtype that trainable parameters are stored in. By default, their own dtype.
        weights: `weights(name, span, out)` fills this rank's part of each parameter. See `random_weights`.
        recompute: Use activation checkpointing: drop each unit's activations, and compute them again in backward.
            "selective" keeps the results of matmuls and attention. "offload" is True, and each unit's input also waits
            in host memory.
        offload: What a GPU rank keeps in host memory: "optimizer" for the masters, the optimizer's state and the sums,
            or "all" for the weights too. It changes no bit, and on a CPU it does nothing.
        prefetch: All-gather the next unit while this one runs.
        keep_gathered: All-gather each unit once a window instead of twice a round. Every rank then holds all the
            weights, in the compute dtype, until the window ends. On a CPU, frozen weights stay for as long as they are
            unchanged. With "auto" it is on if the weights take at most a tenth of each rank's memory, and
            nothing is offloaded.
        exact: If false, the backend sums gradients in an order of its own, and the bits depend on the layout.
        expert_degree: How many owners share each layer's `Experts`. It must divide the shard ranks, which are
            ranks / (`replicas` x `tensor_degree`).
        owners: `expert_degree` + 1 boundaries, such as [0, 5, 5, 8]; a map from a unit's number to such a list or to
            "local"; or a whole `Ownership`. By default experts are split evenly.
        architecture: The id that storage records carry. By default, the name of the module's class.
        replicas: How many copies of the state there are, each on consecutive ranks. Their gradients are
            all-reduced once a window.
        tensor_degree: How many consecutive ranks share a microbatch, and split its wide layers.
        tensor_plan: A map from patterns of module names to transformers' styles, such as colwise and rowwise. By
            default, a transformers model's layers and vocabulary are split as far as they can be.
        context_degree: How many shard ranks share a microbatch of a transformers model, each with a slice of its
            tokens. Run the model through `CausalLoss` or `LanguageModel`, which take the slices.
    """
    group = group or Group()
    with group.together() as vote:
        members = name_units(module, default_units(module) if units is None else units)
        grid = Grid(group.world, replicas, tensor_degree, context_degree)
        require_sliceable_module(module, grid)
        split = plan_split(module, list(members)[1:], tensor_degree, tensor_plan)
        routings = find_experts(list(members))
        counts = {layer: count_experts(routing) for layer, routing in routings.items()}
        ownership = (
            owners if isinstance(owners, Ownership) else choose_owners(counts, grid.shard_ranks, expert_degree, owners)
        )
        ownership.check(counts, grid.shard_ranks)
        place = grid.rank_in_replica(group.rank), grid.replica_ranks
        parameters = find_parameters(module, list(members), routings, ownership, place, compute_dtype, storage_dtype)
        for p in parameters:
            if (
                (p.value in split.dims or p.value in split.partial)
                and len(p.holders) > 1
                and p.value not in split.tables
            ):
                raise InputError(f"{p.placement.name} is tied, so the tensor plan cannot split it")
        for name, buffer in module.named_buffers():
            if buffer.is_meta:
                raise InputError(f"the buffer {name} is on the meta device. Buffers are not sharded: fill it in")
        if keep_gathered not in (True, False, "auto"):
            raise InputError(f'keep_gathered must be True, False or "auto", not {keep_gathered!r}')
        if offload not in get_args(Offload):
            raise InputError(f'offload must be "none", "optimizer" or "all", not {offload!r}')
        if architecture == "":
            raise InputError("the architecture id must not be empty")
        schema = [
            (replace(p.placement, piece=Piece(p.placement.piece.shape)), p.compute_dtype, p.unit, p.value.is_meta)
            for p in parameters
        ]
        require_level(recompute)
        # Ranks must agree on recomputing a unit if that repeats collectives inside it.
        in_step = bool(routings) or grid.microbatch_ranks > 1
        settings = ownership, weights is None, in_step and recompute, prefetch, keep_gathered, exact
        styles = [(name, split.styles[m]) for name, m in module.named_modules() if m in split.styles]
        vote.value = {
            "replicas": replicas,
            "tensor_degree": tensor_degree,
            "context_degree": context_degree,
            "expert_degree": ownership.degree,
            "offload": offload,
            **(facts_to_share(group.device) if exact else {}),
            "the model's parameters or how to shard them": xxhash.xxh3_64_hexdigest(
                repr((schema, settings, styles)).encode()
            ),
        }
    vote.agreed_on_each()

    groups = RankGroups(group, grid, ownership)
    link = None if offload == "none" or group.device.type == "cpu" else HostLink(group.device)
    built = {}
    by_kind: list[dict[object, list[FoundParameter]]] = [defaultdict(list) for _ in members]
    for p in parameters:
        kind = p.placement.dtype, p.compute_dtype, p.placement.trainable, p.placement.layer
        by_kind[p.unit][kind, p.value in split.dims, p.value in split.partial].append(p)
    for layer, ((member, name), kinds) in enumerate(zip(members.items(), by_kind, strict=True), -1):
        buckets = [_bucket(same, groups, split, exact) for same in kinds.values()]
        if link:
            for bucket in buckets:
                bucket.offload(link, weights=offload == "all")
        held = [p for same in kinds.values() for p in same]
        dispatch = None
        if routing := routings.get(layer):
            local = {value: local_name for local_name, value in routing.module.named_parameters()}
            dispatch = Dispatch(
                layer,
                routing,
                {p.placement.name: local[p.value] for p in held if p.value in local},
                [bucket for bucket in buckets if bucket.of_experts],
                rank_boundaries(ownership.layers[layer] or (0, counts[layer]), groups.peers(layer).world),
                groups.peers(layer),
                dtype=compute_dtype or _own_dtype(routing.module),
                recompute=recompute,
                exact=exact,
            )
        built[member] = Unit(name, buckets, [site for p in held for site in sites_of(p)], dispatch)
    pieces = {n: piece for unit in built.values() for b in unit.buckets for n, piece in b.pieces(b.stored).items()}

    if weights is not None:
        with group.together():
            for p in parameters:
                weights(p.placement.name, p.placement.piece.span, pieces[p.placement.name])
    else:
        for p in parameters:
            if not p.value.is_meta:
                whole = group.broadcast(p.value.detach().to(group.device).contiguous())
                copy_from_whole(whole, p.placement.piece.span, pieces[p.placement.name])

    if keep_gathered == "auto":
        keep_gathered = not link and agree_on_keeping((b for unit in built.values() for b in unit.buckets), group)

    # Every check has passed, so the module may be changed from here on.
    if grid.microbatch_ranks > 1:
        vars(module)[GRID] = grid
    kernels = set_up_kernels(module, group, compute_dtype, exact)
    install_split(module, split, tensor_ranks := TensorRanks(groups.tensor))
    for site in (site for unit in built.values() for site in unit.sites):
        own_parameters(site.module)[site.attribute] = site.placeholder
    check_calls(module, groups.context)
    for layer, unit in enumerate(built.values(), -1):
        if unit.dispatch:
            visit = unit.dispatch.visit
            routings[layer].visit = (
                visit if tensor_degree == 1 else functools.partial(visit_by_shares, tensor_ranks, visit)
            )
    for member in module.modules():
        for name, on_host in own_buffers(member).items():
            own_buffers(member)[name] = None if on_host is None else on_host.to(group.device)
    model = ShardedModel(
        module,
        groups,
        built,
        ownership,
        architecture=architecture or type(module).__name__,
        input_dtype=compute_dtype,
        recompute=recompute,
        prefetch=prefetch,
        keep_gathered=keep_gathered,
        exact=exact,
        kernels=kernels,
        tensor_split=split.summary(),
    )
    for buffer in model.saved_buffers().values():
        buffer.copy_(group.broadcast(buffer.contiguous()))
    if weights is not None or not any(p.value.is_meta for p in parameters):
        model.state.mark_loaded()
    return model


def _bucket(same: Sequence[FoundParameter], groups: RankGroups, split: TensorSplit, exact: bool) -> Bucket:
    """Collective. The bucket for parameters of one unit that are alike."""
    placements, first = [p.placement for p in same], same[0]
    dtype, layer = first.compute_dtype, first.placement.layer
    if groups.runs_by_expert(layer):
        return OwnerBucket(placements, dtype, groups.sharded_over(layer), exact)
    if groups.tensor.world == 1 or layer is not None:
        return Bucket.plain(placements, dtype, groups.sharded_over(layer), exact)
    if first.value in split.dims:
        return SlicedBucket(placements, dtype, groups, exact, [split.slicing_of(p.value) for p in same])
    return WholeBucket(placements, dtype, groups, exact, partial=first.value in split.partial)


def _own_dtype(experts: nn.Module) -> torch.dtype:
    """The dtype in which these experts compute if no compute dtype is given."""
    adapters = dict(adapters_of(experts))
    floating = [p.dtype for name, p in experts.named_parameters() if p.is_floating_point() and name not in adapters]
    return [*floating, *(projection.dtype for projection in projections_of(experts).values()), torch.float32][0]
