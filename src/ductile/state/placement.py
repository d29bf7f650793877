"""What a rank holds of each parameter."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ductile.errors import StateError, require_same, some
from ductile.files.dtypes import PRECISIONS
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

    def moved(self, rank: int, world: int) -> "Placement":
        return replace(self, piece=replace(self.piece, rank=rank, world=world))

    def require_same_parameter(self, other: "Placement") -> None:
        """Refuse any difference that no move between layouts explains."""
        require_same(self.name, "the logical shape", self.piece.shape, other.piece.shape)
        require_same(self.name, "the storage dtype", self.dtype, other.dtype)
        require_same(self.name, "trainability", self.trainable, other.trainable)
        require_same(self.name, "the list of tied names", self.aliases, other.aliases)

    def require_fits(self, what: str, tensor: Tensor, dtype: torch.dtype) -> None:
        require_same(self.name, f"the shape of its {what} and of its piece", tuple(tensor.shape), (self.piece.slots,))
        require_same(self.name, f"the dtype of its {what} and the one required", tensor.dtype, dtype)


def by_name(placements: Iterable[Placement]) -> dict[str, Placement]:
    """Index the placements of a record, which are of floating parameters, each once."""
    named = {}
    for placement in placements:
        if placement.name in named:
            raise StateError(f"{placement.name} is listed twice in one record")
        if placement.dtype not in STORAGE_DTYPES:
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
    theirs, ours = by_name(saved), by_name(live)
    require_same_names("the record", theirs, ours)
    for name, placement in theirs.items():
        placement.require_same_parameter(ours[name])
        require_same(name, "the piece", placement.piece, ours[name].piece)
