"""What one rank holds of a sharded model: its pieces of the parameters, and the module's buffers."""

import threading
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ductile.errors import InputError, StateError, require_same
from ductile.internals import is_persistent, own_buffers, own_parameters
from ductile.layout.owners import Ownership
from ductile.nn.projection import adapters_of, trained_in_full
from ductile.parallel.buckets.frozen_hash import buffer_terms, frozen_terms
from ductile.parallel.groups import RankGroups
from ductile.parallel.unit import Unit
from ductile.state.adapter_record import Base, identity_of
from ductile.state.placement import STORAGE_DTYPES, require_same_names
from ductile.state.storage_record import StorageHeader


class ShardedState:
    """The data of a `ShardedModel`, as the window, the optimizer and checkpoints use it. It is not public API."""

    def __init__(
        self, module: nn.Module, groups: RankGroups, units: Sequence[Unit], ownership: Ownership, architecture: str
    ) -> None:
        self.module, self.groups, self.units = module, groups, units
        self.buckets = [bucket for unit in units for bucket in unit.buckets]
        placements = {p.name: p for bucket in self.buckets for p in bucket.placements}
        pieces = {name: piece for bucket in self.buckets for name, piece in bucket.pieces(bucket.stored).items()}
        self.placements = {name: placements[name] for name, _ in module.named_parameters()}
        self.pieces = {name: pieces[name] for name in self.placements}
        self.sharded_over = {p.name: bucket.group for bucket in self.buckets for p in bucket.placements}
        """The group over which each parameter, or this owner's part of it, is sharded."""
        self.floating = tuple(p for p in self.placements.values() if p.dtype in STORAGE_DTYPES)
        """The placements of the parameters that can have gradients and optimizer state. Quantised ones cannot."""
        self.header = StorageHeader(architecture, len(units) - 1, ownership, (*self.placements.values(),))
        self.adapter_scales = {name: adapter.scale for name, adapter in adapters_of(module)}
        if self.adapter_scales:
            self.adapter_scales |= dict.fromkeys(trained_in_full(module), 1.0)
        self.link = next((bucket.link for bucket in self.buckets), None)
        """Set if this is a GPU rank that keeps state in host memory."""
        self.home = torch.device("cpu") if self.link else groups.all.device
        """Where the sums and the optimizer's state are."""
        self.being_saved: threading.Event | None = None
        """Set by a background save that writes host tensors without a copy, once it has read them."""
        self._has_weights = False
        self._frozen_terms: int | None = None
        self._buffer_terms: dict[str, int] = {}

    def saved_buffers(self) -> dict[str, Tensor]:
        """The buffers that belong in a checkpoint. Every rank holds them whole."""
        return {
            f"{prefix}.{name}".lstrip("."): buffer
            for prefix, member in self.module.named_modules()
            for name, buffer in own_buffers(member).items()
            if buffer is not None and is_persistent(member, name)
        }

    def without_padding(self, pieces: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Detached views of tensors that are laid out like these parameters' pieces."""
        return {name: piece.detach()[: len(self.placements[name].piece.span)] for name, piece in pieces.items()}

    def wait_for_save(self) -> None:
        """Called before the pieces or the optimizer's state change."""
        if self.being_saved:
            self.being_saved.wait()

    @torch.no_grad()
    def overwrite(self, pieces: dict[str, Tensor], buffers: Mapping[str, Tensor] | None) -> None:
        """Copy in checked values. `buffers` is None if the pieces are only adapters.

        This empties `pieces`, so that each tensor can be freed once it is copied.
        """
        self.wait_for_save()
        if self.link:
            self.link.settle()
        for name in list(pieces):
            length = len(self.placements[name].piece.span)
            self.pieces[name][:length].copy_(pieces.pop(name)[:length])
        if buffers is not None:
            for name, buffer in self.saved_buffers().items():
                buffer.copy_(buffers[name])
            self.mark_loaded()

    def mark_loaded(self) -> None:
        """Note that all weights and buffers have just been given their values."""
        self._has_weights, self._frozen_terms = True, None
        self._buffer_terms = buffer_terms(self.saved_buffers()) if self.adapter_scales else {}

    def hash_base(self) -> Base:
        """Collective. Identify the frozen model under the adapters. Its weights are hashed only the first time."""
        with self.groups.all.together():
            self.require_weights()
            Base("", self.adapter_scales).check(self.placements.values())
            for name, term in buffer_terms(self.saved_buffers()).items():
                if term != self._buffer_terms.get(name):
                    raise StateError(f"the buffer {name} has changed, so the adapters alone would lose it. Save it all")
        if self._frozen_terms is None:
            self._frozen_terms = frozen_terms(self.buckets, self.groups.replica)
        return self.hashed_base()

    def hashed_base(self) -> Base:
        """The result of an earlier `hash_base`, without communication."""
        assert self._frozen_terms is not None, "the frozen weights have not been hashed"
        return Base(identity_of([self._frozen_terms, *self._buffer_terms.values()]), dict(self.adapter_scales))

    def require_weights(self) -> None:
        if not self._has_weights:
            raise InputError("the model was built on the meta device: pass `weights` to shard(), or load a checkpoint")

    def require_buffer_shapes(self, what: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse saved buffers whose names or shapes are not the module's. `what` names their source."""
        buffers = self.saved_buffers()
        require_same_names(what, shapes, buffers)
        for name, shape in shapes.items():
            require_same(name, "the shape", shape, tuple(buffers[name].shape))

    def require_same_parameters(self) -> None:
        """Refuse a module whose parameters were added, removed, replaced, frozen or unfrozen after sharding."""
        known = {(site.module, site.attribute): (unit, site) for unit in self.units for site in unit.sites}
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
