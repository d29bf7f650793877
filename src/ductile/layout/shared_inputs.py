"""What the ranks of one microbatch must agree on before they run it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from ductile.errors import InputError
from ductile.layout.grid import Grid


class Inputs(NamedTuple):
    """What a rank is about to run in a round. It travels as a JSON list.

    Tensor ranks must always have the same. Context ranks must if any of them runs a slice, and may otherwise differ.
    """

    description: str
    sliced: bool = False

    @staticmethod
    def of_shapes(values: Iterable[object]) -> "Inputs":
        """Describe the tensors among the values without reading them, which would be a host sync."""
        return Inputs(f"tensors of the shapes {[tuple(v.shape) for v in values if isinstance(v, Tensor)]}")

    @staticmethod
    def of_tokens(ids: Tensor, *others: Tensor | None, sliced: bool) -> "Inputs":
        """Describe host tensors by their values. With a split loss, ranks get equal losses even from other tokens."""
        digest = xxhash.xxh3_64()
        for tensor in (tensor for tensor in (ids, *others) if tensor is not None):
            digest.update(tensor.detach().flatten().contiguous().view(torch.uint8).numpy().data)
        return Inputs(f"a microbatch of the shape {tuple(ids.shape)} with the hash {digest.hexdigest()}", sliced)


IDLE = Inputs("nothing")
UNKNOWN = Inputs("a forward pass")


def require_shared(by_rank: Sequence[Inputs], grid: Grid) -> None:
    """Refuse inputs with which some ranks of a microbatch would wait for the others, or mix two microbatches."""
    for ranks in grid.microbatch_groups():
        sliced = any(by_rank[rank].sliced for rank in ranks)
        for rank in ranks:
            kind, other = ("tensor", rank - place) if (place := grid.tensor_rank(rank)) else ("context", ranks[0])
            if (place or sliced) and by_rank[rank] != by_rank[other]:
                raise InputError(
                    f"{kind} ranks {other} and {rank} share a microbatch, but were given different ones: "
                    f"{by_rank[other].description}, and {by_rank[rank].description}. A round has "
                    "`model.grid.data_ranks` microbatches, and each rank runs the one at index `window.turn`"
                )
