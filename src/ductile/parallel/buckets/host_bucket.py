"""A bucket on a CPU, where every copy is paid for by the core that should be computing."""

import functools
from collections.abc import Callable, Sequence

import torch
import xxhash
from torch import Tensor

from ductile.kernels.linears import set_gradient_buffer
from ductile.kernels.slices import pack_slices
from ductile.kernels.state import add_in_order
from ductile.parallel.buckets.bucket import Bucket
from ductile.state.placement import Placement
from ductile.transport.group import Group, Pending
from ductile.transport.shared import Buffer, shared_memory


class HostBucket(Bucket):
    """This rank's own slices of the gradients are added from where they lie, and on one host so are the others'.

    There, a rank's buffer for an exchange is laid out like the gathered weights, so a gradient can be computed in it.
    Making one is collective in its group.
    """

    def __init__(self, placements: Sequence[Placement], compute_dtype: torch.dtype, group: Group, exact: bool) -> None:
        super().__init__(placements, compute_dtype, group)
        self._shared, self._exact = shared_memory(group), exact
        self.lasts = not self.trainable and group.world > 1
        self._kept_digest: int | None = None
        self._own: Sequence[Tensor] = ()
        self._buffer: Buffer | None = None  # for the next exchange
        self._lent: set[int] = set()  # the weights whose room in it is taken
        self._rooms: dict[Buffer, list[Tensor]] = {}
        self._spans = [slice(w.storage_offset(), w.storage_offset() + w.numel()) for w in self.weights]
        self._slices = [  # of each flat gradient, this rank's
            slice(*(min(rank * (c.stop - c.start), w.numel()) for rank in (group.rank, group.rank + 1)))
            for c, w in zip(self._columns, self.weights, strict=True)
        ]

    def start_gather(self) -> Pending:
        if not self._shared:
            return super().start_gather()
        buffer = self._shared.reserve(len(self.flat) * self.compute_dtype.itemsize)
        buffer.bytes.view(self.compute_dtype)[: len(self.flat)].copy_(self.flat)
        return self._shared.start(buffer, self.group)

    def fill(self, gathered: Tensor) -> None:
        if not self._shared:
            return super().fill(gathered)
        self._storage.resize_(self._nbytes)
        pieces = self._shared.arrived(gathered, self.compute_dtype)
        for rows, columns in zip(self._rows, self._columns, strict=True):
            torch.stack([flat[columns] for flat in pieces], out=rows)

    def skip(self, gathered: Tensor) -> None:
        if self._shared:  # The notes say which buffers are free again.
            self._shared.arrived(gathered, self.compute_dtype)

    def keep(self) -> None:
        super().keep()
        self._kept_digest = self._digest() if self.lasts else None

    def is_stale(self) -> bool:
        return self.kept and self._kept_digest != self._digest()

    def offer_room(self, weights: Sequence[Tensor]) -> None:
        for index, weight in enumerate(weights) if self._shared and self._exact else ():
            set_gradient_buffer(weight, functools.partial(self.new_gradient, index))

    def new_gradient(self, index: int) -> Tensor:
        if not (self._shared and self._exact) or index in self._lent:
            return super().new_gradient(index)
        self._lent.add(index)
        buffer = self._outgoing_buffer()
        if buffer not in self._rooms:
            whole = buffer.bytes.view(self.compute_dtype)
            self._rooms[buffer] = [whole[span].view(w.shape) for span, w in zip(self._spans, self.weights, strict=True)]
        return self._rooms[buffer][index]

    def start_exchange(self, gradients: Sequence[Tensor | None], exact: bool) -> Pending:
        if not exact:
            return super().start_exchange(gradients, exact)
        rank, world, dtype = self.group.rank, self.group.world, self.compute_dtype
        nothing = self.flat.new_empty(0, dtype=dtype)
        flats = [nothing if g is None else g.to_dense().to(dtype).reshape(-1) for g in gradients]
        self._own = [flat[mine] for flat, mine in zip(flats, self._slices, strict=True)]
        if self._shared:
            buffer = self._outgoing_buffer()
            self._share(flats, buffer.bytes.view(dtype))
            self._buffer, self._lent = None, set()
            return self._shared.start(buffer, self.group)
        outgoing, rows = nothing.new_empty(world - 1, len(self.flat)), [int(peer != rank) for peer in range(world)]
        pack_slices(outgoing[:rank], self._columns, flats)
        pack_slices(outgoing[rank:], self._columns, flats, first=rank + 1)
        return self.group.all_to_all(outgoing, rows, rows)

    def add(self, sums: Callable[[], Tensor], arrived: Tensor, active: Sequence[bool], exact: bool) -> None:
        if not exact:
            return super().add(sums, arrived, active, exact)
        owns, self._own, rank = self._own, (), self.group.rank
        if self._shared:
            rows = self._shared.arrived(arrived, self.compute_dtype)
            starts = [span.start + mine.start for span, mine in zip(self._spans, self._slices, strict=True)]
        else:
            rows, starts = [*arrived[:rank], arrived, *arrived[rank:]], [columns.start for columns in self._columns]
        additions = []
        for own, mine, columns, start in zip(owns, self._slices, self._columns, starts, strict=True):
            # Where this rank's gradient is absent, it would add zeros, which change no bit.
            length = mine.stop - mine.start
            parts = [own if r == rank else row[start : start + length] for r, row in enumerate(rows) if active[r]]
            if parts := [part for part in parts if part.numel()]:
                additions.append((sums()[columns.start : columns.start + length], parts))
        add_in_order(additions)

    def _digest(self) -> int:
        """A version counter would miss a write through `.data`."""
        return xxhash.xxh3_64_intdigest(self.flat.view(torch.uint8).numpy().data)

    def _outgoing_buffer(self) -> Buffer:
        assert self._shared
        self._buffer = self._buffer or self._shared.reserve(self._nbytes)
        return self._buffer

    def _share(self, flats: Sequence[Tensor], outgoing: Tensor) -> None:
        """Copy the other ranks' slices of those gradients that were not computed in place."""
        for flat, span, mine in zip(flats, self._spans, self._slices, strict=True):
            if flat.data_ptr() != outgoing.data_ptr() + span.start * outgoing.itemsize:
                for part in (slice(mine.start), slice(mine.stop, None)):
                    if flat.numel():
                        outgoing[span][part].copy_(flat[part])
                    else:
                        outgoing[span][part].zero_()
