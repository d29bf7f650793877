"""A rank's pieces of a model, as plain data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ductile.errors import InputError, StateError, require_same
from ductile.files.durable import PathLike
from ductile.layout.owners import Ownership
from ductile.state.placement import Placement, by_name, expert_counts
from ductile.state.record_file import RECORD_VERSION, load_record, require_known_version, save_record


@dataclass(frozen=True)
class Inventory:
    """A model's sorted parameter names, aliases included, split by whether they are experts with an owner.

    The `parameters` fields list floating-point parameters, and the `state` fields add packed quantised weights.
    Routers, shared experts and layers without expert parallelism have no owner.
    """

    layers: int
    ownership: Ownership
    owned_parameters: tuple[str, ...]
    owned_state: tuple[str, ...]
    other_parameters: tuple[str, ...]
    other_state: tuple[str, ...]

    @staticmethod
    def of(layers: int, ownership: Ownership, placements: Iterable[Placement]) -> "Inventory":
        listed = list(placements)

        def names(owned: bool, packed_too: bool) -> tuple[str, ...]:
            chosen = (p for p in listed if p.is_owned(ownership) == owned and (packed_too or p.dtype.is_floating_point))
            return tuple(sorted(name for p in chosen for name in (p.name, *p.aliases)))

        return Inventory(
            layers, ownership, names(True, False), names(True, True), names(False, False), names(False, True)
        )


@dataclass(frozen=True)
class StorageHeader:
    architecture: str
    layers: int
    ownership: Ownership
    placements: tuple[Placement, ...]
    version: int = RECORD_VERSION

    def check(self) -> dict[str, Placement]:
        """Validate the header, and return its placements by name."""
        require_known_version(self.version)
        if not self.architecture:
            raise StateError("a storage record needs an architecture id")
        placements = by_name(self.placements, packed_too=True)
        self._check_ownership()
        self._check_pieces()
        return placements

    def _check_ownership(self) -> None:
        """Check the ownership, also for layers that the record lacks because it was moved with targets."""
        ownership = self.ownership
        for layer in (layer for layer in ownership.layers if not 0 <= layer < self.layers):
            raise StateError(f"the ownership has a layer {layer}, and the model has {self.layers} layers")
        if not ownership.layers and ownership.degree != 1:
            raise StateError(f"the model has no experts, so its expert degree cannot be {ownership.degree}")
        counts = {layer: edges[-1] if edges else 1 for layer, edges in ownership.layers.items()}
        try:
            ownership.check(counts | expert_counts(self.placements), max(ownership.degree, 1))
        except InputError as error:
            raise StateError(str(error)) from None

    def _check_pieces(self) -> None:
        """Check that the expert pieces are those that the ownership assigns to one owner."""
        ownership, degree = self.ownership, self.ownership.degree
        owned = [p for p in self.placements if p.is_owned(ownership)]
        places = {(p.piece.rank, p.piece.world) for p in self.placements if not p.is_owned(ownership)}
        if len(places) == 1 and expert_counts(self.placements).keys() == ownership.layers.keys():
            rank, world = places.pop()  # The record is a rank's whole storage, so its unowned pieces give the rank.
            if world % degree:
                raise StateError(f"the record is of {world} ranks, which cannot have an expert degree of {degree}")
            for p in owned:
                wanted = ownership.piece(p.piece.shape, p.layer, rank, world)
                require_same(p.name, "its piece and the one that the ownership gives this rank", p.piece, wanted)
            return
        owners: Iterable[int] = range(degree)
        for p in owned:
            shape, rank, world = p.piece.shape, p.piece.rank, p.piece.world
            owners = [o for o in owners if ownership.piece(shape, p.layer, o * world + rank, degree * world) == p.piece]
            if not owners:
                raise StateError(f"{p.name}: the record's experts are not those of one owner of its ownership")

    def require_same_model(self, other: "StorageHeader") -> None:
        require_same("the model", "the architecture", self.architecture, other.architecture)
        require_same("the model", "the number of layers", self.layers, other.layers)
        require_same("the model", "the ownership", self.ownership, other.ownership)


@dataclass(frozen=True, eq=False)
class StorageRecord:
    """One rank's flat piece of each parameter, floating or packed, and the whole of each persistent buffer."""

    header: StorageHeader
    pieces: Mapping[str, Tensor]
    buffers: Mapping[str, Tensor]

    def check(self) -> None:
        placements = self.header.check()
        if unmatched := sorted(placements.keys() ^ self.pieces.keys()):
            raise StateError(f"{unmatched[0]} needs both a placement and a piece")
        for name, piece in self.pieces.items():
            placements[name].require_fits("piece", piece, placements[name].dtype)

    def to(self, device: torch.device | str) -> "StorageRecord":
        """A copy on that device."""
        pieces, buffers = (
            {n: t.to(device, copy=True) for n, t in held.items()} for held in (self.pieces, self.buffers)
        )
        return StorageRecord(self.header, pieces, buffers)

    def save(self, path: PathLike) -> None:
        self.check()
        kinds = {"weights": self.pieces, "buffers": self.buffers}
        tensors = {f"{kind}/{name}": tensor for kind, held in kinds.items() for name, tensor in held.items()}
        save_record(path, "storage", self.header, tensors)

    @staticmethod
    def load(path: PathLike) -> "StorageRecord":
        header, tensors = load_record(path, "storage", StorageHeader)
        pieces, buffers = (
            {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
            for prefix in ("weights/", "buffers/")
        )
        record = StorageRecord(header, pieces, buffers)
        record.check()
        return record
