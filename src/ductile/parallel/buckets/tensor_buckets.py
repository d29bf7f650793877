"""Buckets under tensor parallelism.

Every parameter is still flat-sharded over all the ranks of its replica, so the optimizer, Muon and checkpoints never
see the tensor degree. It decides only what a rank gathers, and whose gradients a piece is given.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ductile.errors import InputError
from ductile.layout.overlap import Strided, overlaps
from ductile.layout.piece import Box, Piece, Span
from ductile.parallel.buckets.bucket import Bucket
from ductile.state.placement import Placement
from ductile.transport.group import Group, Pending

_Views = list[tuple[int, Strided]]  # each with the number of its parameter


class WholeBucket(Bucket):
    """Parameters that tensor ranks use whole. Their gradients are equal, so a piece takes those of its own lane: the
    ranks with its tensor rank. Those that are `partial` are first summed over the tensor ranks."""

    def __init__(
        self,
        placements: Sequence[Placement],
        dtype: torch.dtype,
        group: Group,
        tensor: Group,
        lane: Group,
        partial: bool,
    ) -> None:
        super().__init__(placements, dtype, group)
        self._tensor, self._lane, self._partial = tensor, lane, partial
        self._compared = partial
        self.unequal: list[str] = []  # whose gradients the tensor ranks differ on

    def start_exchange(self, gradients: Sequence[Tensor | None], exact: bool) -> Pending:
        outgoing, tensor = self._outgoing(gradients, exact), self._tensor
        if not self._compared and any(gradient is not None for gradient in gradients):
            self._compare(gradients)
        if self._partial:
            outgoing = tensor.sum_in_order(outgoing.view(-1)).view(outgoing.shape)
        mine = outgoing[tensor.rank :: tensor.world].contiguous()
        return self._lane.all_to_all(mine) if exact else self._lane.reduce_scatter(mine)

    def add(self, sums: Callable[[], Tensor], arrived: Tensor, active: Sequence[bool], exact: bool) -> None:
        super().add(sums, arrived, active[self._tensor.rank :: self._tensor.world], exact)

    def _compare(self, gradients: Sequence[Tensor | None]) -> None:
        """Once. A plan that overlooks a parameter between a column and a row layer would train it wrongly."""
        mine = [
            0.0 if g is None else torch.linalg.vector_norm(g.to_dense(), dtype=torch.float32).item() for g in gradients
        ]
        for placement, norms in zip(self.placements, zip(*self._tensor.gather(mine), strict=True), strict=True):
            if max(norms) > 1.001 * min(norms):
                self.unequal.append(placement.name)
        self._compared = True


def require_equal_gradients(buckets: Iterable[Bucket], group: Group) -> None:
    """Collective."""
    with group.together():
        for name in (name for bucket in buckets if isinstance(bucket, WholeBucket) for name in bucket.unequal):
            raise InputError(
                f"the tensor ranks got different gradients for {name}, so it works on slices, and the tensor plan "
                "must list its module as replicated_with_grad_allreduce. Or use a tensor degree of 1"
            )


class SlicedBucket(Bucket):
    """Parameters of which a rank gathers one slice, along `dims`. Each piece sends each rank what they have in common,
    and gradients go back the same way."""

    def __init__(
        self, placements: Sequence[Placement], dtype: torch.dtype, group: Group, degree: int, dims: Sequence[int]
    ) -> None:
        pieces = tuple(placement.piece for placement in placements)
        mine = group.rank % degree
        super().__init__(
            placements, dtype, group, [_slice(p, d, mine, degree).size for p, d in zip(pieces, dims, strict=True)]
        )
        self._held, self._needed = _routes(pieces, tuple(dims), degree)
        self._given = [_size(self._held[rank % degree]) for rank in range(group.world)]
        self._taken = [_size(views) for views in self._needed]

    def start_gather(self) -> Pending:
        parts = _parts([*self.pieces(self.flat).values()], [view for views in self._held for view in views])
        outgoing = _packed(parts, self.flat.new_empty(0, dtype=self.compute_dtype))
        return self.group.all_to_all(outgoing.repeat(self.group.world // len(self._held)), self._given, self._taken)

    def fill(self, gathered: Tensor) -> None:
        self._storage.resize_(self._nbytes)
        # Through `data`, so that refilling does not look like a change in place.
        parts = _parts([weight.data.view(-1) for weight in self.weights], [v for views in self._needed for v in views])
        for part, values in zip(parts, gathered.split([part.numel() for part in parts]), strict=True):
            part.copy_(values.view(part.shape))

    def start_exchange(self, gradients: Sequence[Tensor | None], exact: bool) -> Pending:
        nothing = self.flat.new_empty(0, dtype=self.compute_dtype)
        flats = [
            nothing.new_zeros(weight.numel()) if gradient is None else gradient.contiguous().view(-1)
            for gradient, weight in zip(gradients, self.weights, strict=True)
        ]
        outgoing = _packed(_parts(flats, [view for views in self._needed for view in views]), nothing)
        return self.group.all_to_all(outgoing, self._taken, self._given)

    def add(self, sums: Callable[[], Tensor], arrived: Tensor, active: Sequence[bool], exact: bool) -> None:
        # Keeps the bits: an element lies in one slice, so it gets one addition for each microbatch, in order.
        for rank, values in enumerate(arrived.split(self._given)):
            if active[rank]:
                parts = _parts([*self.pieces(sums()).values()], self._held[rank % len(self._held)])
                for part, addition in zip(parts, values.split([part.numel() for part in parts]), strict=True):
                    part.add_(addition.view(part.shape))


def _slice(piece: Piece, dim: int, rank: int, degree: int) -> Box:
    start, size = [0] * len(piece.shape), list(piece.shape)
    size[dim] //= degree
    start[dim] = rank * size[dim]
    return Box(tuple(start), tuple(size))


@functools.lru_cache(maxsize=64)  # layers are alike
def _routes(pieces: tuple[Piece, ...], dims: tuple[int, ...], degree: int) -> tuple[list[_Views], list[_Views]]:
    """What this rank's pieces hold of each slice, and what its own slices need from each rank's pieces."""

    def shared(holder: int, tensor_rank: int, side: int) -> _Views:
        return [
            (index, views[side])
            for index, (piece, dim) in enumerate(zip(pieces, dims, strict=True))
            for views in overlaps(piece.span_of(holder), Span.of(_slice(piece, dim, tensor_rank, degree)))
        ]

    rank, world = pieces[0].rank, pieces[0].world
    return [shared(rank, t, 0) for t in range(degree)], [shared(holder, rank % degree, 1) for holder in range(world)]


def _size(views: _Views) -> int:
    return sum(math.prod(view.size) for _, view in views)


def _parts(flats: Sequence[Tensor], views: _Views) -> list[Tensor]:
    return [flats[index][view.offset :].as_strided(view.size, view.strides) for index, view in views]


def _packed(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    sizes = [part.numel() for part in parts]
    out = like.new_empty(sum(sizes))
    for part, place in zip(parts, out.split(sizes), strict=True):
        place.view(part.shape).copy_(part)
    return out
