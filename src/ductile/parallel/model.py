"""A module whose parameters are spread over the ranks."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ductile.errors import InputError, StateError, nearest, require_same
from ductile.internals import is_persistent, own_buffers, own_parameters, tree_any_only, tree_map_only
from ductile.layout.copy import copy_overlap
from ductile.layout.owners import Ownership
from ductile.layout.piece import Box, Span
from ductile.nn.projection import adapters_of
from ductile.parallel.buffer_marks import BufferMarks
from ductile.parallel.calls import Calls
from ductile.parallel.frozen_hash import buffer_terms, frozen_terms
from ductile.parallel.groups import RankGroups
from ductile.parallel.replicas.reducer import Replicas
from ductile.parallel.round import Round
from ductile.parallel.unit import COPY_REFUSAL, Unit
from ductile.state.adapter_record import AdapterRecord, Base, identity_of
from ductile.state.placement import STORAGE_DTYPES, Placement, require_same_names, require_same_placements
from ductile.state.storage_record import Inventory, StorageHeader, StorageRecord


class ShardedModel:
    """What `ductile.shard` returns. Call it as you called the module.

    Each call is one round, and is collective: a rank with nothing to run calls `Window.idle()` in its place, or
    `idle()` when the others run under `torch.no_grad()`.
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
        recompute: bool,
        prefetch: bool,
        keep_gathered: bool,
        exact: bool,
        kernels: Mapping[str, str | None],
    ) -> None:
        self.module = module
        self.group, self.grid = groups.all, groups.grid
        self._replica = groups.replica
        self.exact = exact
        self.kernels = kernels
        """Each GPU kernel that was tried at start-up, with the reason why it is not used, or None if it is."""
        self.ownership = ownership
        self._architecture = architecture
        self._units = list(units.values())
        self._input_dtype, self._prefetch, self._keep = input_dtype, prefetch, keep_gathered
        self._buckets = [bucket for unit in self._units for bucket in unit.buckets]
        self._round: Round | None = None
        self._calls = Calls.join(self, self.group)
        self._between_windows = True
        self._has_weights = False
        self._scales = {name: adapter.scale for name, adapter in adapters_of(module)}
        self._frozen_terms: int | None = None
        self._buffer_terms: dict[str, int] = {}
        self._buffer_marks: BufferMarks | None = None

        found = {p.name: p for bucket in self._buckets for p in bucket.placements}
        self.placements: Mapping[str, Placement] = {name: found[name] for name, _ in module.named_parameters()}
        """This rank's placement of each parameter. A tied parameter appears once, under its first name."""
        held = {name: piece for bucket in self._buckets for name, piece in bucket.pieces(bucket.flat).items()}
        self.pieces: Mapping[str, Tensor] = {name: held[name] for name in self.placements}
        """This rank's flat piece of each parameter."""
        self._groups = {p.name: bucket.group for bucket in self._buckets for p in bucket.placements}
        # Records describe floating parameters only; others, such as packed words, have no gradients or state.
        self._floating = tuple(p for p in self.placements.values() if p.dtype in STORAGE_DTYPES)
        self._replicas = Replicas(self, self.group, self.grid) if self.grid.replicas > 1 else None

        for index, (member, unit) in enumerate(units.items()):
            member.register_forward_pre_hook(functools.partial(self._before, index), prepend=True)
            member.register_forward_hook(functools.partial(_detach_from_storage, unit))
            if recompute and index:
                member.forward = self._recomputed(member.forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, self._cast_input, (args, kwargs))
        with self.forward_pass():
            return self.module(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise InputError(COPY_REFUSAL)

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """One round's forward, for code that does more than call the module: the root unit is gathered throughout."""
        round_ = self._begin(training=torch.is_grad_enabled())
        self._buffer_marks = BufferMarks(self.saved_buffers()) if self.exact else None
        try:
            refusal = None
            try:
                with self._calls.inside(self):
                    round_.enter(0)
                    yield
            except InputError as error:
                refusal = error
            round_.finish_forward()
            if refusal or not round_.training:
                with self._calls.together():  # In a training round, the others' side of this vote is their next call.
                    if refusal:
                        raise refusal
        except BaseException:
            self._end()
            raise
        if not round_.training:
            self._end()

    def idle(self) -> None:
        """Take part in a round that the other ranks run under `torch.no_grad()`."""
        with torch.no_grad(), self.forward_pass():
            pass

    def inventory(self) -> Inventory:
        """Which names belong to owners' experts, and which do not. It gathers nothing."""
        return Inventory.of(len(self._units) - 1, self.ownership, self.placements.values())

    def record(self, device: torch.device | str | None = None) -> StorageRecord:
        """A copy of this rank's pieces and buffers, by default on their own device."""
        self._require_weights()
        return StorageRecord(self._header(), self.pieces, self.saved_buffers()).to(device or self.group.device)

    def adapter_record(self, device: torch.device | str | None = None) -> AdapterRecord:
        """Collective. A copy of this rank's adapters, with the identity of their base. Nothing else may be trained."""
        record = AdapterRecord(self._header(), self._base(), {name: self.pieces[name] for name in self._scales})
        return record.to(device or self.group.device)

    def load(self, record: StorageRecord | AdapterRecord) -> None:
        """Collective. Restore a record of the same model and layout. All is checked before anything is written."""
        with self.group.together(type(record).__name__) as vote:
            record.check()
        vote.agreed("the kind of record to load")
        base = self._base() if isinstance(record, AdapterRecord) else None
        with self.group.together():
            record.header.require_same_model(self._header())
            if isinstance(record, AdapterRecord) and base:
                record.base.require_same_adapters(base)
            require_same_placements(record.header.placements, self.placements.values())
            if isinstance(record, StorageRecord):
                self._check_buffers("the record", {name: tuple(b.shape) for name, b in record.buffers.items()})
            elif base:
                record.base.require_identity(base.identity)
        self._adopt(dict(record.pieces), record.buffers if isinstance(record, StorageRecord) else None)

    def _base(self) -> Base:
        """Collective. The frozen weights are hashed once."""
        with self.group.together():
            self._require_weights()
            Base("", self._scales).check(self.placements.values())
            for name, term in buffer_terms(self.saved_buffers()).items():
                if term != self._buffer_terms.get(name):
                    raise StateError(f"the buffer {name} has changed, so the adapters alone would lose it. Save it all")
        if self._frozen_terms is None:
            self._frozen_terms = frozen_terms(self._buckets, self._replica)
        return Base(identity_of([self._frozen_terms, *self._buffer_terms.values()]), dict(self._scales))

    def _header(self) -> StorageHeader:
        return StorageHeader(self._architecture, len(self._units) - 1, self.ownership, (*self.placements.values(),))

    def _check_buffers(self, what: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        buffers = self.saved_buffers()
        require_same_names(what, shapes, buffers)
        for name, shape in shapes.items():
            require_same(name, "the shape", shape, tuple(buffers[name].shape))

    @torch.no_grad()
    def _adopt(self, pieces: dict[str, Tensor], buffers: Mapping[str, Tensor] | None) -> None:
        """Empties `pieces`, so that each can be freed once it is copied. Adapters alone come with no buffers."""
        self._drop_kept(lasting=True)
        for name in list(pieces):
            length = len(self.placements[name].piece.span)
            self.pieces[name][:length].copy_(pieces.pop(name)[:length])
        if buffers is not None:
            for name, buffer in self.saved_buffers().items():
                buffer.copy_(buffers[name])
            self._note_weights()

    def _note_weights(self) -> None:
        self._has_weights, self._frozen_terms = True, None
        self._buffer_terms = buffer_terms(self.saved_buffers()) if self._scales else {}

    def full_tensor(self, name: str, piece: Tensor | None = None) -> Tensor:
        """Collective. The whole of a parameter, or of a piece that is laid out like it, such as its gradient."""
        with self.group.together(name) as vote:
            if name not in self.placements:
                raise InputError(f"the model has no parameter {name}.{nearest(name, self.placements)}")
            piece = self.pieces[name] if piece is None else piece
            self.placements[name].require_fits("piece", piece, piece.dtype)
        vote.agreed("which tensor to gather")
        shape, layer, ranks = self.placements[name].piece.shape, self.placements[name].layer, self._replica.world
        layouts = [self.ownership.piece(shape, layer, rank, ranks) for rank in range(ranks)]
        mine = piece.new_zeros(max(1, *(layout.slots for layout in layouts)), device=self.group.device)
        mine[: len(piece)] = piece
        whole = mine.new_empty(shape)
        for layout, held in zip(layouts, self._replica.all_gather(mine).wait(), strict=True):
            copy_overlap(layout.span, held, Span.of(Box.whole(shape)), whole.view(-1))
        return whole

    def saved_buffers(self) -> dict[str, Tensor]:
        """The buffers that belong in a checkpoint. Every rank holds them whole."""
        return {
            f"{prefix}.{name}".lstrip("."): buffer
            for prefix, member in self.module.named_modules()
            for name, buffer in own_buffers(member).items()
            if buffer is not None and is_persistent(member, name)
        }

    def _require_weights(self) -> None:
        if not self._has_weights:
            raise InputError("the model was built on the meta device: pass `weights` to shard(), or load a checkpoint")

    def _begin(self, *, training: bool) -> Round:
        self._require_weights()
        if self._round is not None:
            self._calls.refuse(
                "the model was called twice in one round. Give each call's loss to Window.backward before the next, "
                "and run calls that are not trained first, under torch.no_grad()"
            )
        self._calls.agree(self, "a forward pass that is trained" if training else "a forward pass without gradients")
        self._buffer_marks = None
        if self._keep and (lasting := [bucket for bucket in self._buckets if bucket.lasts]):
            # A write to a piece between windows, or a round that failed on one rank, must reach all ranks.
            stale = self._between_windows and any(bucket.is_stale() for bucket in lasting)
            states = self._replica.gather([sum(bucket.kept for bucket in lasting), stale])
            if any(state != [states[0][0], False] for state in states):
                self._drop_kept(lasting=True)
            self._between_windows &= not training
        self._round = Round(self._units, self._replica, training=training, prefetch=self._prefetch, keep=self._keep)
        return self._round

    def _end(self) -> None:
        if self._round is not None:
            self._round.close()
        self._round = None

    def _drop_kept(self, *, lasting: bool = False) -> None:
        """On every rank, whenever the pieces may be about to change."""
        self._between_windows = True
        for bucket in self._buckets:
            if bucket.kept and (lasting or not bucket.lasts):
                bucket.kept = False
                if self._round is None:  # or the open round still needs them, and frees them itself
                    bucket.release()

    def _require_unchanged(self) -> None:
        known = {(site.module, site.attribute): (unit, site) for unit in self._units for site in unit.sites}
        for prefix, member in self.module.named_modules():
            for attribute, parameter in own_parameters(member).items():
                unit, site = known.pop((member, attribute), (None, None))
                name = f"{prefix}.{attribute}".lstrip(".")
                if unit is None or site is None:
                    if parameter is not None:
                        raise InputError(f"the model has changed since it was sharded: {name} was added")
                elif parameter is not unit.expected(site):
                    raise InputError(f"the model has changed since it was sharded: {name} was replaced")
                elif site.placeholder.requires_grad != self.placements[site.name].trainable:
                    raise InputError(f"the model has changed since it was sharded: {name} was frozen or unfrozen")
        for _, site in known.values():
            raise InputError(f"the model has changed since it was sharded: {site.name} was removed")

    def _require_same_buffers(self) -> None:
        if self._buffer_marks and (name := self._buffer_marks.first_changed(self.saved_buffers)):
            raise InputError(
                f"the forward pass changed the buffer {name}, which would then depend on the microbatches that "
                "each rank ran. Put its module in eval mode, or shard with exact=False"
            )

    def _cast_input(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._input_dtype) if self._input_dtype and tensor.is_floating_point() else tensor

    def _before(self, index: int, *_: object) -> None:
        if self._round is None:
            raise InputError("call the model that shard() returned, not the module inside it")
        if index:
            self._round.enter(index)

    def _recomputed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            # The anchor tells `checkpoint` whose random state to keep, even if every input is a keyword.
            anchor = torch.empty(0, device=self.group.device)
            return checkpoint(lambda _: forward(*args, **kwargs), anchor, use_reentrant=False, early_stop=False)

        return run


def _detach_from_storage(unit: Unit, module: nn.Module, inputs: Sequence[Any], output: Any) -> Any:
    """Copy any output that is a view of the unit's weights, since their memory is about to be freed."""

    def is_view(tensor: Tensor) -> bool:
        return any(bucket.holds(tensor) for bucket in unit.buckets)

    if tree_any_only(Tensor, is_view, output):
        return tree_map_only(Tensor, lambda tensor: tensor.clone() if is_view(tensor) else tensor, output)
    return None
