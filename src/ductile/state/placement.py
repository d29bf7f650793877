"""What a rank holds of each parameter."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ductile.errors import StateError, require_same, some
from ductile.files.dtypes import PRECISIONS
from ductile.layout.owners import Ownership
from ductile.layout.piece import Piece
from ductile.state.schema import DType

STORAGE_DTYPES = tuple(PRECISIONS.values())


@dataclass(frozen=True)
class Placement:
    """A parameter's stable name, this rank's piece of it, and the dtype that it is stored in."""

    name: str
    piece: Piece
    dtype: DType = torch.float32
    trainable: bool = True
    aliases: tuple[str, ...] = ()  # the other names of a tied parameter
    layer: int | None = None  # for expert weights, the layer whose experts the first dim indexes

    def is_owned(self, ownership: Ownership) -> bool:
        return ownership.layers.get(self.layer) is not None if self.layer is not None else False

    def moved(self, rank: int, world: int) -> "Placement":
        return replace(self, piece=replace(self.piece, rank=rank, world=world))

    def require_same_parameter(self, other: "Placement") -> None:
        """Raise StateError if the two differ in anything but their layout."""
        require_same(self.name, "the logical shape", self.piece.shape, other.piece.shape)
        require_same(self.name, "the storage dtype", self.dtype, other.dtype)
        require_same(self.name, "trainability", self.trainable, other.trainable)
        require_same(self.name, "the list of tied names", self.aliases, other.aliases)
        require_same(self.name, "the layer whose experts it holds", self.layer, other.layer)

    def require_fits(self, what: str, tensor: Tensor, dtype: torch.dtype) -> None:
        require_same(self.name, f"the shape of its {what} and of its piece", tuple(tensor.shape), (self.piece.slots,))
        require_same(self.name, f"the dtype of its {what} and the one required", tensor.dtype, dtype)


def expert_counts(placements: Iterable[Placement]) -> dict[int, int]:
    """Each layer's number of experts."""
    counts: dict[int, int] = {}
    for placement in placements:
        if placement.layer is not None:
            count = placement.piece.shape[0] if placement.piece.shape else 0
            first = counts.setdefault(placement.layer, count)
            require_same(placement.name, "the number of experts in its layer and in it", first, count)
    return counts


def by_name(placements: Iterable[Placement], *, packed_too: bool = False) -> dict[str, Placement]:
    """Index a record's placements. `packed_too` allows frozen quantised weights, which only storage records hold."""
    named = {}
    for placement in placements:
        if placement.name in named:
            raise StateError(f"{placement.name} is listed twice in one record")
        if placement.dtype not in STORAGE_DTYPES and (placement.trainable or not packed_too):
            raise StateError(f"{placement.name}: storage must be fp32, fp16 or bf16, not {placement.dtype}")
        named[placement.name] = placement
    return named


def require_same_names(what: str, saved: Iterable[str], live: Iterable[str]) -> None:
    saved, live = set(saved), set(live)
    if lacking := sorted(live - saved):
        raise StateError(f"{what} lacks {some(lacking)}, which the model has")
    if extra := sorted(saved - live):
        raise StateError(f"{what} has {some(extra)}, which the model lacks")


def require_same_placements(saved: Iterable[Placement], live: Iterable[Placement]) -> None:
    theirs, ours = by_name(saved, packed_too=True), by_name(live, packed_too=True)
    require_same_names("the record", theirs, ours)
    for name, placement in theirs.items():
        placement.require_same_parameter(ours[name])
        require_same(name, "the piece", placement.piece, ours[name].piece)
