"""How a bucket's weights and gradients travel between its ranks.

A transport makes two collectives: the all-gather of the weights, and the gradient exchange, in which every rank gets
its own slice of every rank's gradients. The exchange is an all-to-all and not a reduce-scatter, so that the receiver
can add the slices in microbatch order. All transports deliver the same values, and differ in how much they copy.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ductile.kernels.linears import set_gradient_buffer
from ductile.kernels.slices import pack_slices, unpack_slices
from ductile.layout.overlap import Strided
from ductile.transport.group import Group, Pending
from ductile.transport.shared import Buffer, shared_memory


class Addend(NamedTuple):
    """Gradients for one region of a bucket's sums, in the order in which they must be added."""

    region: slice | Strided | None  # None stands for the whole bucket
    gradients: Sequence[Tensor] | Tensor  # one tensor stands for its rows


@dataclass(frozen=True, eq=False)
class BucketMemory:
    """The tensors of a bucket that its transport reads and writes."""

    flat: Tensor  # this rank's pieces
    columns: Sequence[slice]  # where each parameter's piece lies in `flat`
    weights: Sequence[Tensor]  # the gathered weights, which are views of one storage
    rows: Sequence[Tensor]  # the same weights as [ranks, slots], padding included
    nbytes: int  # the size of that storage while the weights are gathered


class BucketTransport:
    """Uses the backend's plain collectives, which suits GPUs. The other transports override what they do faster.

    Without `exact`, the gradient exchange is the backend's own reduce-scatter, in fp32.
    """

    def __init__(self, memory: BucketMemory, group: Group, exact: bool) -> None:
        self._memory, self._group, self._exact = memory, group, exact
        self._dtype = memory.weights[0].dtype

    def start_gather(self) -> Pending:
        flat = self._memory.flat
        # A single rank sends nothing, and `unpack` casts as it copies.
        return self._group.all_gather(flat if self._group.world == 1 else flat.to(self._dtype))

    def unpack(self, gathered: Tensor) -> None:
        """Copy the result of the all-gather into the weights."""
        unpack_slices(gathered, self._memory.columns, self._memory.rows)

    def discard(self, gathered: Tensor) -> None:
        """Called in place of `unpack` on a rank that does not need the weights."""

    def offer_gradient_buffers(self, weights: Sequence[Tensor]) -> None:
        """Let backward write the gradients of these weights straight into the send buffer, if there is one."""

    def gradient_buffer(self, index: int) -> Tensor:
        """Uninitialised memory for one weight's whole gradient, in the place from which it is cheapest to send."""
        return self._memory.flat.new_empty(self._memory.weights[index].shape, dtype=self._dtype)

    def start_exchange(self, gradients: Sequence[Tensor | None]) -> Pending:
        """Send each rank its slice of these whole gradients. Pass the result to `addends`."""
        return self.send(self.pack(gradients), self._group)

    def addends(self, received: Tensor, active: Sequence[bool]) -> list[Addend]:
        """What a finished exchange adds to the sums. `active` says which ranks ran a microbatch."""
        if not self._exact or all(active):
            return [Addend(None, received)]
        rows = [row for row, ran in zip(received, active, strict=True) if ran]
        return [Addend(None, rows)] if rows else []

    def pack(self, gradients: Sequence[Tensor | None]) -> Tensor:
        """The send buffer, which has one row for each rank."""
        flat, dtype = self._memory.flat, self._dtype if self._exact else torch.float32
        outgoing = flat.new_empty(self._group.world, len(flat), dtype=dtype)
        # An absent gradient travels as zeros. A sum that starts at +0 is never -0, so adding them changes no bit.
        flats = [outgoing[0, :0] if gradient is None else gradient.to_dense().reshape(-1) for gradient in gradients]
        pack_slices(outgoing, self._memory.columns, flats)
        return outgoing

    def send(self, outgoing: Tensor, group: Group) -> Pending:
        """Send row r to rank r. The result has a row from each rank, or without `exact` one row with their sum."""
        return group.all_to_all(outgoing) if self._exact else group.reduce_scatter(outgoing)


class LocalTransport(BucketTransport):
    """For a GPU that holds the whole bucket. Nothing is sent, so no gradient is copied into a send buffer."""

    _gradients: Sequence[Tensor | None] = ()

    def start_exchange(self, gradients: Sequence[Tensor | None]) -> Pending:
        self._gradients = gradients
        return Pending(self._memory.flat)

    def addends(self, received: Tensor, active: Sequence[bool]) -> list[Addend]:
        gradients, self._gradients = self._gradients, ()
        return [  # Keeps the bits: each gradient is rounded to the dtype in which it would have been sent.
            Addend(columns, [gradient.to_dense().to(self._dtype).reshape(-1)])
            for columns, gradient in zip(self._memory.columns, gradients, strict=True)
            if gradient is not None and active[0]
        ]


class GlooTransport(BucketTransport):
    """For CPUs, where every copy takes time from the computation. A rank does not copy its own gradient slices."""

    def __init__(self, memory: BucketMemory, group: Group, exact: bool) -> None:
        super().__init__(memory, group, exact)
        self._own_gradients: Sequence[Tensor] = ()
        self._own_slices = [  # the part of each flattened gradient that belongs to this rank
            slice(*(min(rank * (c.stop - c.start), w.numel()) for rank in (group.rank, group.rank + 1)))
            for c, w in zip(memory.columns, memory.weights, strict=True)
        ]

    def start_exchange(self, gradients: Sequence[Tensor | None]) -> Pending:
        if not self._exact:
            return super().start_exchange(gradients)
        absent = self._memory.flat.new_empty(0, dtype=self._dtype)
        flats = [absent if g is None else g.to_dense().to(self._dtype).reshape(-1) for g in gradients]
        self._own_gradients = [flat[own] for flat, own in zip(flats, self._own_slices, strict=True)]
        return self._send_to_others(flats)

    def addends(self, received: Tensor, active: Sequence[bool]) -> list[Addend]:
        if not self._exact:
            return super().addends(received, active)
        own_gradients, self._own_gradients, rank = self._own_gradients, (), self._group.rank
        rows, starts = self._rows_of(received)
        addends = []
        for own, part, columns, start in zip(
            own_gradients, self._own_slices, self._memory.columns, starts, strict=True
        ):
            length = part.stop - part.start
            slices = [own if r == rank else row[start : start + length] for r, row in enumerate(rows) if active[r]]
            # This rank's absent gradient is empty. It stands for zeros, which would change no bit.
            if slices := [one for one in slices if one.numel()]:
                addends.append(Addend(slice(columns.start, columns.start + length), slices))
        return addends

    def _send_to_others(self, flats: Sequence[Tensor]) -> Pending:
        flat, columns, rank, world = self._memory.flat, self._memory.columns, self._group.rank, self._group.world
        outgoing = flat.new_empty(world - 1, len(flat), dtype=self._dtype)
        pack_slices(outgoing[:rank], columns, flats)
        pack_slices(outgoing[rank:], columns, flats, first=rank + 1)
        sizes = [int(peer != rank) for peer in range(world)]
        return self._group.all_to_all(outgoing, sizes, sizes)

    def _rows_of(self, received: Tensor) -> tuple[list[Tensor], list[int]]:
        """A flat tensor from each rank, and where each parameter's slice starts in it. This rank's is never read."""
        rank = self._group.rank
        return [*received[:rank], received, *received[rank:]], [columns.start for columns in self._memory.columns]


class SharedMemoryTransport(GlooTransport):
    """For CPU ranks on one host, which read each other's send buffers in place.

    The send buffer of a gradient exchange is laid out like the gathered weights, so backward can write into it.
    """

    def __init__(self, memory: BucketMemory, group: Group, exact: bool) -> None:
        super().__init__(memory, group, exact)
        shared = shared_memory(group)
        assert shared
        self._shared = shared
        self._spans = [slice(w.storage_offset(), w.storage_offset() + w.numel()) for w in memory.weights]
        self._buffer: Buffer | None = None  # the send buffer of the next gradient exchange
        self._taken: set[int] = set()  # the weights whose place in that buffer has been handed out
        self._views: dict[Buffer, list[Tensor]] = {}

    def start_gather(self) -> Pending:
        flat = self._memory.flat
        buffer = self._shared.reserve(len(flat) * self._dtype.itemsize)
        buffer.bytes.view(self._dtype)[: len(flat)].copy_(flat)
        return self._shared.start(buffer, self._group)

    def unpack(self, gathered: Tensor) -> None:
        flats = self._shared.arrived(gathered, self._dtype)
        for rows, columns in zip(self._memory.rows, self._memory.columns, strict=True):
            torch.stack([flat[columns] for flat in flats], out=rows)

    def discard(self, gathered: Tensor) -> None:
        self._shared.arrived(gathered, self._dtype)  # The other ranks' messages say which buffers are free again.

    def offer_gradient_buffers(self, weights: Sequence[Tensor]) -> None:
        for index, weight in enumerate(weights) if self._exact else ():
            set_gradient_buffer(weight, functools.partial(self.gradient_buffer, index))

    def gradient_buffer(self, index: int) -> Tensor:
        if not self._exact or index in self._taken:
            return super().gradient_buffer(index)
        self._taken.add(index)
        if (buffer := self._send_buffer()) not in self._views:
            whole, weights = buffer.bytes.view(self._dtype), self._memory.weights
            self._views[buffer] = [whole[span].view(w.shape) for span, w in zip(self._spans, weights, strict=True)]
        return self._views[buffer][index]

    def _send_buffer(self) -> Buffer:
        self._buffer = self._buffer or self._shared.reserve(self._memory.nbytes)
        return self._buffer

    def _send_to_others(self, flats: Sequence[Tensor]) -> Pending:
        buffer = self._send_buffer()
        outgoing = buffer.bytes.view(self._dtype)
        for flat, span, own in zip(flats, self._spans, self._own_slices, strict=True):
            if flat.data_ptr() == outgoing.data_ptr() + span.start * outgoing.itemsize:
                continue  # Backward wrote this gradient in place.
            for others in (slice(own.start), slice(own.stop, None)):
                if flat.numel():
                    outgoing[span][others].copy_(flat[others])
                else:
                    outgoing[span][others].zero_()
        self._buffer, self._taken = None, set()
        return self._shared.start(buffer, self._group)

    def _rows_of(self, received: Tensor) -> tuple[list[Tensor], list[int]]:
        starts = [span.start + own.start for span, own in zip(self._spans, self._own_slices, strict=True)]
        return self._shared.arrived(received, self._dtype), starts


def fastest_transport(group: Group) -> type[BucketTransport]:
    """Collective. The transport that suits the group's device and hosts."""
    if group.device.type == "cpu":
        return SharedMemoryTransport if shared_memory(group) else GlooTransport
    return LocalTransport if group.world == 1 else BucketTransport
