"""A module whose parameters are sharded over the ranks."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ductile.errors import InputError, nearest
from ductile.internals import tree_any_only, tree_leaves, tree_map_only
from ductile.layout.copy import copy_overlap
from ductile.layout.owners import Ownership
from ductile.layout.piece import Box, Span
from ductile.layout.shared_inputs import IDLE, UNKNOWN, Inputs
from ductile.parallel.groups import RankGroups
from ductile.parallel.replicas.reducer import Replicas
from ductile.parallel.round_runner import RoundRunner
from ductile.parallel.sharded_state import ShardedState
from ductile.parallel.unit import COPY_REFUSAL, Unit
from ductile.state.adapter_record import AdapterRecord
from ductile.state.levels import Recompute
from ductile.state.placement import Placement, require_same_placements
from ductile.state.storage_record import Inventory, StorageRecord


class ShardedModel:
    """What `ductile.shard` returns. Call it as you called the module.

    Each call is one round, and is collective. A rank with nothing to run calls `Window.idle()` instead, or `idle()`
    when the others run under `torch.no_grad()`.

    `state`, `rounds`, `replicas` and `adopt` are for the window, the optimizer and checkpoints, and may change.
    """

    def __init__(
        self,
        module: nn.Module,
        groups: RankGroups,
        units: Mapping[nn.Module, Unit],
        ownership: Ownership,
        *,
        architecture: str,
        input_dtype: torch.dtype | None,
        recompute: Recompute,
        prefetch: bool,
        keep_gathered: bool,
        exact: bool,
        kernels: Mapping[str, str | None],
        tensor_split: str,
    ) -> None:
        self.module = module
        self.group, self.grid = groups.all, groups.grid
        self.exact = exact
        self.kernels = kernels
        """Each GPU kernel that was tried at start-up, with the reason why it is not used, or None if it is."""
        self.tensor_split = tensor_split
        """How many linear layers the tensor ranks split in each style. It is empty without tensor parallelism."""
        self.ownership = ownership
        self.state = ShardedState(module, groups, [*units.values()], ownership, architecture)
        self.rounds = RoundRunner(
            self.state, recompute=recompute, prefetch=prefetch, keep_gathered=keep_gathered, exact=exact
        )
        self.placements: Mapping[str, Placement] = self.state.placements
        """This rank's placement of each parameter. A tied parameter appears once, under its first name."""
        self.pieces: Mapping[str, Tensor] = self.state.pieces
        """This rank's flat piece of each parameter."""
        self.replicas = Replicas(self, self.group, self.grid) if self.grid.replicas > 1 else None
        self._input_dtype = input_dtype

        for index, (member, unit) in enumerate(units.items()):
            member.register_forward_pre_hook(functools.partial(self._enter_unit, index), prepend=True)
            member.register_forward_hook(functools.partial(_detach_from_storage, unit))
            if recompute and index:
                member.forward = self.rounds.recomputer.wrap(member.forward, unit.name, last=index == len(units) - 1)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, self._cast_input, (args, kwargs))
        with self.forward_pass(Inputs.of_shapes(tree_leaves((args, kwargs)))):
            return self.module(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise InputError(COPY_REFUSAL)

    def forward_pass(self, inputs: Inputs = UNKNOWN) -> AbstractContextManager[None]:
        """One round's forward pass, for code that does more than call the module. The root unit stays gathered.

        Ranks that share a microbatch first compare their `inputs`.
        """
        return self.rounds.forward_pass(inputs)

    def idle(self) -> None:
        """Take part in a round that the other ranks run under `torch.no_grad()`."""
        with torch.no_grad(), self.forward_pass(IDLE):
            pass

    def adapters_off(self) -> AbstractContextManager[None]:
        """A context in which the model is its base, without LoRA and without gradients. Every rank must enter it."""
        return self.rounds.adapters_off()

    def inventory(self) -> Inventory:
        """Which tensors are owners' experts, and which are not. It does not communicate."""
        return Inventory.of(len(self.state.units) - 1, self.ownership, self.placements.values())

    def record(self, device: torch.device | str | None = None) -> StorageRecord:
        """A copy of this rank's pieces and buffers, by default on their own device, or with offload on the CPU."""
        self.state.require_weights()
        return StorageRecord(self.state.header, self.pieces, self.saved_buffers()).to(device or self.state.home)

    def adapter_record(self, device: torch.device | str | None = None) -> AdapterRecord:
        """Collective. A copy of this rank's adapters, with the identity of their base. Nothing else may be trained."""
        adapters = {name: self.pieces[name] for name in self.state.adapter_scales}
        record = AdapterRecord(self.state.header, self.state.hash_base(), adapters)
        return record.to(device or self.state.home)

    def load(self, record: StorageRecord | AdapterRecord) -> None:
        """Collective. Restore a record of the same model and layout. Nothing changes unless every check passes."""
        with self.group.together(type(record).__name__) as vote:
            record.check()
        vote.agreed("the kind of record to load")
        base = self.state.hash_base() if isinstance(record, AdapterRecord) else None
        with self.group.together():
            record.header.require_same_model(self.state.header)
            if isinstance(record, AdapterRecord) and base:
                record.base.require_same_adapters(base)
            require_same_placements(record.header.placements, self.placements.values())
            if isinstance(record, StorageRecord):
                self.state.require_buffer_shapes(
                    "the record", {name: tuple(b.shape) for name, b in record.buffers.items()}
                )
            elif base:
                record.base.require_identity(base.identity)
        self.adopt(dict(record.pieces), record.buffers if isinstance(record, StorageRecord) else None)

    def adopt(self, pieces: dict[str, Tensor], buffers: Mapping[str, Tensor] | None) -> None:
        """The last step of `load`, for values that all ranks have already checked. See `ShardedState.overwrite`."""
        self.rounds.drop_kept_weights(frozen_too=True)
        self.state.overwrite(pieces, buffers)

    def full_tensor(self, name: str, piece: Tensor | None = None) -> Tensor:
        """Collective. All-gather a parameter, or a `piece` that is laid out like it, such as its gradient."""
        with self.group.together(name) as vote:
            if name not in self.placements:
                raise InputError(f"the model has no parameter {name}.{nearest(name, self.placements)}")
            piece = self.pieces[name] if piece is None else piece
            self.placements[name].require_fits("piece", piece, piece.dtype)
        vote.agreed("which tensor to gather")
        shape, layer, ranks = self.placements[name].piece.shape, self.placements[name].layer, self.grid.replica_ranks
        layouts = [self.ownership.piece(shape, layer, rank, ranks) for rank in range(ranks)]
        mine = piece.new_zeros(max(1, *(layout.slots for layout in layouts)), device=self.group.device)
        mine[: len(piece)] = piece
        whole = mine.new_empty(shape)
        for layout, held in zip(layouts, self.state.groups.replica.all_gather(mine).wait(), strict=True):
            copy_overlap(layout.span, held, Span.of(Box.whole(shape)), whole.view(-1))
        return whole

    def saved_buffers(self) -> dict[str, Tensor]:
        """The buffers that belong in a checkpoint. Every rank holds them whole."""
        return self.state.saved_buffers()

    def _cast_input(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._input_dtype) if self._input_dtype and tensor.is_floating_point() else tensor

    def _enter_unit(self, index: int, *_: object) -> None:
        if self.rounds.current is None:
            raise InputError("call the model that shard() returned, not the module inside it")
        if index:
            self.rounds.current.enter(index)


def _detach_from_storage(unit: Unit, module: nn.Module, inputs: Sequence[Any], output: Any) -> Any:
    """Copy any output that is a view of the unit's weights, since their memory is about to be freed."""

    def is_view(tensor: Tensor) -> bool:
        return any(bucket.holds(tensor) for bucket in unit.buckets)

    if tree_any_only(Tensor, is_view, output):
        return tree_map_only(Tensor, lambda tensor: tensor.clone() if is_view(tensor) else tensor, output)
    return None
