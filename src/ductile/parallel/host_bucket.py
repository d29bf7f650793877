"""A bucket on a CPU, where every copy is paid for by the core that should be computing."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from ductile.nn.native.state import add_in_order
from ductile.parallel.bucket import Bucket
from ductile.state.placement import Placement
from ductile.transport.group import Group, Pending
from ductile.transport.shared import shared_rows


class HostBucket(Bucket):
    """This rank's own slices of the gradients are added from where they lie, and on one host so are the others'.

    Making one is collective in its group.
    """

    def __init__(self, placements: Sequence[Placement], compute_dtype: torch.dtype, group: Group) -> None:
        super().__init__(placements, compute_dtype, group)
        self._shared = shared_rows(group) if self.trainable else None
        self._own: Sequence[Tensor] = ()

    def start_exchange(self, gradients: Sequence[Tensor | None], exact: bool) -> Pending:
        if not exact:
            return super().start_exchange(gradients, exact)
        rank, world, length, dtype = self.group.rank, self.group.world, len(self.flat), self.compute_dtype
        nothing = self.flat.new_empty(0, dtype=dtype)
        flats = [nothing if g is None else g.to_dense().to(dtype).reshape(-1) for g in gradients]
        outgoing = self._shared.outgoing(length, dtype) if self._shared else nothing.new_empty(world - 1, length)
        self._pack(flats, range(rank), outgoing[:rank])
        self._pack(flats, range(rank + 1, world), outgoing[rank:])
        slots = [columns.stop - columns.start for columns in self._columns]
        self._own = [flat[rank * n : (rank + 1) * n] for flat, n in zip(flats, slots, strict=True)]
        rows = [int(peer != rank) for peer in range(world)]
        return self._shared.start(self.group) if self._shared else self.group.all_to_all(outgoing, rows, rows)

    def add(self, sums: Callable[[], Tensor], arrived: Tensor, active: Sequence[bool], exact: bool) -> None:
        if not exact:
            return super().add(sums, arrived, active, exact)
        owns, self._own, rank, shared = self._own, (), self.group.rank, self._shared
        with shared.arrived(arrived, len(self.flat), self.compute_dtype) if shared else nullcontext([*arrived]) as rows:
            before = [row for row, counts in zip(rows[:rank], active[:rank], strict=True) if counts]
            after = [row for row, counts in zip(rows[rank:], active[rank + 1 :], strict=True) if counts]
            for own, columns in zip(owns, self._columns, strict=True) if any(active) else ():
                # Where this rank's gradient is absent or has ended, it would add zeros, which change no bit.
                middle = columns.start + (own.numel() if active[rank] else 0)
                for part, mine in ((slice(columns.start, middle), [own]), (slice(middle, columns.stop), [])):
                    if part.start < part.stop:
                        add_in_order(sums()[part], [*(r[part] for r in before), *mine, *(r[part] for r in after)])
