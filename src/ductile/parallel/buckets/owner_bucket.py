"""The bucket of an owner's experts. Each of the owner's ranks gathers only the experts that it runs.

Such a rank gets its experts' tokens from all ranks of the replica, and adds their gradients straight to the sums. If
the experts divide evenly over the owner's ranks, a rank's pieces are exactly its experts, and nothing is sent.
Otherwise it fetches the parts of their weights that it lacks, and borrows the same parts of the sums for backward.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ductile.internals import copy_all
from ductile.layout.work import shared_part, work_shape
from ductile.parallel.buckets.bucket import Bucket
from ductile.state.placement import Placement
from ductile.transport.group import Group, Pending


@dataclass(frozen=True)
class _Parts:
    """The slices that a list of tensors, one for each parameter, has in common with each rank."""

    own: Sequence[slice]  # each parameter's slice that stays on this rank
    others: Sequence[tuple[int, slice]]  # (parameter index, slice) pairs, ordered by rank
    sizes: list[int]  # the number of elements in `others`, for each rank

    @staticmethod
    def of(by_rank: Sequence[Sequence[slice]], rank: int) -> "_Parts":
        theirs = [() if peer == rank else parts for peer, parts in enumerate(by_rank)]
        others = [(index, part) for parts in theirs for index, part in enumerate(parts) if part.start < part.stop]
        return _Parts(by_rank[rank], others, [sum(part.stop - part.start for part in parts) for parts in theirs])

    def views(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[index].view(-1)[part] for index, part in self.others]

    def own_views(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.view(-1)[part] for tensor, part in zip(tensors, self.own, strict=True)]


class OwnerBucket(Bucket):
    """`weights` are the stacks of the experts that this rank runs. `group` is the owner's ranks."""

    def __init__(self, placements: Sequence[Placement], compute_dtype: torch.dtype, group: Group, exact: bool) -> None:
        pieces, rank, ranks = [placement.piece for placement in placements], group.rank, range(group.world)
        self._even = pieces[0].boxes[0].size[0] % group.world == 0
        super().__init__(
            placements, compute_dtype, group, exact, shapes=[*map(work_shape, pieces)], complete=self._even
        )
        self._in_pieces = _Parts.of([[shared_part(p, rank, runner)[0] for p in pieces] for runner in ranks], rank)
        self._in_stacks = _Parts.of([[shared_part(p, holder, rank)[1] for p in pieces] for holder in ranks], rank)

    def start_gather(self) -> Pending:
        if self._even:
            return Pending(self.flat)
        return self._send(self._in_pieces.views(self._split(self.flat)), self.compute_dtype, back=False)

    def _unpack(self, gathered: Tensor) -> None:
        if self._even:
            return super()._unpack(gathered)
        # Writing through `data` keeps autograd from taking the refill for an in-place change.
        self._fill_stacks([weight.data for weight in self.weights], self._split(self.flat), gathered)

    def fetch_stacks(self, sums: Tensor) -> list[Tensor]:
        """Collective. From sums that are laid out like `flat`, those of this rank's experts, shaped like `weights`."""
        pieces = self._split(sums)
        if self._even:
            return [piece.view(weight.shape) for piece, weight in zip(pieces, self.weights, strict=True)]
        # Keeps the bits: the running sums travel, not partial sums, so each still grows by one microbatch at a time.
        pending = self._send(self._in_pieces.views(pieces), sums.dtype, back=False)
        stacks = [sums.new_empty(weight.shape) for weight in self.weights]
        self._fill_stacks(stacks, pieces, pending.wait())
        return stacks

    def store_stacks(self, sums: Tensor, stacks: Sequence[Tensor]) -> None:
        """Collective. Write the stacks from `fetch_stacks` back to the pieces that they came from."""
        if not self._even:
            pieces, pending = self._split(sums), self._send(self._in_stacks.views(stacks), sums.dtype, back=True)
            _copy(self._in_pieces.own_views(pieces), self._in_stacks.own_views(stacks))
            _copy_rows(pending.wait(), self._in_pieces.views(pieces))

    def _split(self, flat: Tensor) -> list[Tensor]:
        return [*self.pieces(flat).values()]

    def _send(self, parts: Sequence[Tensor], dtype: torch.dtype, *, back: bool) -> Pending:
        """Send parts from the pieces to the stacks, or `back`. Elements travel as bytes, so any dtype works."""
        sent, received = (self._in_stacks, self._in_pieces) if back else (self._in_pieces, self._in_stacks)
        outgoing = self.flat.new_empty(sum(sent.sizes), dtype.itemsize, dtype=torch.uint8)
        _copy(_cut(outgoing, dtype, parts), parts)
        return self.group.all_to_all(outgoing, sent.sizes, received.sizes)

    def _fill_stacks(self, stacks: Sequence[Tensor], pieces: Sequence[Tensor], arrived: Tensor) -> None:
        _copy(self._in_stacks.own_views(stacks), self._in_pieces.own_views(pieces))
        _copy_rows(arrived, self._in_stacks.views(stacks))


def _cut(rows: Tensor, dtype: torch.dtype, like: Iterable[Tensor]) -> Sequence[Tensor]:
    """View rows of bytes as flat tensors that have the lengths of `like`."""
    return rows.view(dtype).view(-1).split([len(part) for part in like])


def _copy_rows(rows: Tensor, parts: Sequence[Tensor]) -> None:
    if parts:
        _copy(parts, _cut(rows, parts[0].dtype, parts))


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy and cast many tensors, in one kernel launch on a GPU."""
    if targets:
        copy_all([*targets], [*sources])
