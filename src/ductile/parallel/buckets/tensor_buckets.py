"""Buckets under tensor parallelism.

Every parameter is still flat-sharded over all the ranks of its replica, so the optimizer, Muon and checkpoints never
see the tensor degree. The degree decides only what a rank gathers, and which ranks send gradients to a piece.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ductile.errors import InputError
from ductile.layout.grid import Grid
from ductile.layout.overlap import Strided
from ductile.layout.piece import Piece
from ductile.layout.slices import Slicing
from ductile.parallel.buckets.bucket import Bucket
from ductile.parallel.buckets.transports import Addend
from ductile.parallel.groups import RankGroups
from ductile.state.placement import Placement
from ductile.transport.group import Group, Pending

_Views = list[tuple[int, Strided]]  # (parameter index, view) pairs


class WholeBucket(Bucket):
    """Parameters that every tensor rank uses whole.

    Tensor ranks get equal gradients, so a piece receives only those of the ranks that have its own tensor rank. If the
    gradients are `partial`, they are first summed over the tensor ranks.
    """

    def __init__(
        self, placements: Sequence[Placement], dtype: torch.dtype, groups: RankGroups, exact: bool, partial: bool
    ) -> None:
        super().__init__(placements, dtype, groups.replica, exact)
        self._tensor, self._shard, self._partial = groups.tensor, groups.shard, partial
        self._compared = partial
        self.unequal: list[str] = []  # the parameters whose gradients differ between the tensor ranks

    def start_exchange(self, gradients: Sequence[Tensor | None]) -> Pending:
        outgoing, tensor = self.transport.pack(gradients), self._tensor
        if not self._compared and any(gradient is not None for gradient in gradients):
            self._compare(gradients)
        if self._partial:
            outgoing = tensor.sum_in_order(outgoing.view(-1)).view(outgoing.shape)
        return self.transport.send(outgoing[tensor.rank :: tensor.world].contiguous(), self._shard)

    def addends(self, received: Tensor, active: Sequence[bool]) -> list[Addend]:
        return super().addends(received, active[self._tensor.rank :: self._tensor.world])

    def _compare(self, gradients: Sequence[Tensor | None]) -> None:
        """Compare the tensor ranks' gradient norms, once.

        A plan that overlooks a parameter between a column-wise and a row-wise layer would train it wrongly.
        """
        wide = torch.promote_types(self.compute_dtype, torch.float32)
        mine = [0.0 if g is None else torch.linalg.vector_norm(g.to_dense(), dtype=wide).item() for g in gradients]
        for placement, norms in zip(self.placements, zip(*self._tensor.gather(mine), strict=True), strict=True):
            if max(norms) > 1.001 * min(norms):
                self.unequal.append(placement.name)
        self._compared = True


def require_equal_gradients(buckets: Iterable[Bucket], group: Group) -> None:
    """Collective. Refuse a plan under which the tensor ranks got different gradients for an unsliced parameter."""
    with group.together():
        for name in (name for bucket in buckets if isinstance(bucket, WholeBucket) for name in bucket.unequal):
            raise InputError(
                f"the tensor ranks got different gradients for {name}, so it works on slices, and the tensor plan "
                "must list its module as replicated_with_grad_allreduce. Or use a tensor degree of 1"
            )


class SlicedBucket(Bucket):
    """Parameters of which each tensor rank gathers one slice.

    Each rank sends every other the part of its pieces that lies in that rank's slices. Gradients go back the same way.
    """

    def __init__(
        self,
        placements: Sequence[Placement],
        dtype: torch.dtype,
        groups: RankGroups,
        exact: bool,
        slicings: Sequence[Slicing],
    ) -> None:
        pieces, grid = tuple(placement.piece for placement in placements), groups.grid
        shapes = [s.shape_of(p.shape, groups.tensor.rank, grid.tensor) for p, s in zip(pieces, slicings, strict=True)]
        super().__init__(placements, dtype, groups.replica, exact, shapes=shapes)
        self._grid = grid
        self._held, self._needed = _routes(pieces, tuple(slicings), grid)
        self._given = [_size(self._held[grid.tensor_rank(rank)]) for rank in range(grid.replica_ranks)]
        self._taken = [_size(views) for views in self._needed]

    def start_gather(self) -> Pending:
        parts = _parts([*self.pieces(self.flat).values()], [view for views in self._held for view in views])
        outgoing = _packed(parts, self.flat.new_empty(0, dtype=self.compute_dtype))
        return self.group.all_to_all(outgoing.repeat(self._grid.shard_ranks), self._given, self._taken)

    def _unpack(self, gathered: Tensor) -> None:
        # Writing through `data` keeps autograd from taking the refill for an in-place change.
        parts = _parts([weight.data.view(-1) for weight in self.weights], [v for views in self._needed for v in views])
        for part, values in zip(parts, gathered.split([part.numel() for part in parts]), strict=True):
            part.copy_(values.view(part.shape))

    def start_exchange(self, gradients: Sequence[Tensor | None]) -> Pending:
        nothing = self.flat.new_empty(0, dtype=self.compute_dtype)
        flats = [
            nothing.new_zeros(weight.numel()) if gradient is None else gradient.to_dense().contiguous().view(-1)
            for gradient, weight in zip(gradients, self.weights, strict=True)
        ]
        outgoing = _packed(_parts(flats, [view for views in self._needed for view in views]), nothing)
        return self.group.all_to_all(outgoing, self._taken, self._given)

    def addends(self, received: Tensor, active: Sequence[bool]) -> list[Addend]:
        # Keeps the bits: an element lies in one slice, so it gets one addition for each microbatch, in order.
        addends = []
        for rank, values in enumerate(received.split(self._given)):
            if active[rank]:
                views = self._held[self._grid.tensor_rank(rank)]
                parts = values.split([math.prod(view.size) for _, view in views])
                for (index, view), part in zip(views, parts, strict=True):
                    region = replace(view, offset=self.columns[index].start + view.offset)
                    addends.append(Addend(region, [part.view(view.size)]))
        return addends


@functools.lru_cache(maxsize=64)  # A model's layers usually have the same shapes.
def _routes(pieces: tuple[Piece, ...], slicings: tuple[Slicing, ...], grid: Grid) -> tuple[list[_Views], list[_Views]]:
    """Views of this rank's pieces, by the tensor rank that needs them; and views of its slices, by their holder."""

    def shared(holder: int, tensor_rank: int, side: int) -> _Views:
        return [
            (index, views[side])
            for index, (piece, slicing) in enumerate(zip(pieces, slicings, strict=True))
            for views in slicing.overlaps(piece.span_of(holder), piece.shape, tensor_rank, grid.tensor)
        ]

    rank, world = pieces[0].rank, pieces[0].world
    held = [shared(rank, tensor_rank, 0) for tensor_rank in range(grid.tensor)]
    return held, [shared(holder, grid.tensor_rank(rank), 1) for holder in range(world)]


def _size(views: _Views) -> int:
    return sum(math.prod(view.size) for _, view in views)


def _parts(flats: Sequence[Tensor], views: _Views) -> list[Tensor]:
    return [view.of(flats[index]) for index, view in views]


def _packed(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    sizes = [part.numel() for part in parts]
    out = like.new_empty(sum(sizes))
    for part, place in zip(parts, out.split(sizes), strict=True):
        place.view(part.shape).copy_(part)
    return out
