"""A bucket: parameters that share one all-gather of their weights, and one exchange of their gradients."""

import math
from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

from ductile.internals import as_plain_tensors
from ductile.layout.piece import Shape
from ductile.parallel.buckets.transports import (
    Addend,
    BucketMemory,
    BucketTransport,
    LocalTransport,
    fastest_transport,
)
from ductile.parallel.offload.link import HostLink
from ductile.parallel.offload.weights import HostWeights
from ductile.state.placement import Placement
from ductile.transport.group import Group, Pending

# Keeps the bits: a matmul's rounding depends on its operands' alignment, so no layout may shift a gathered weight.
_WEIGHT_ALIGNMENT = 256
_PIECE_ALIGNMENT = 16


def _offsets(lengths: Sequence[int], alignment: int) -> list[int]:
    """The aligned start of each length, followed by the total."""
    offsets = [0]
    for length in lengths:
        offsets.append(offsets[-1] + -(-length // alignment) * alignment)
    return offsets


class Bucket:
    """The parameters of one unit that share dtypes and trainability. This rank's pieces lie in one tensor, `stored`.

    They are all-gathered from `flat`, which is the same tensor unless `offload` has moved them to host memory.

    Args:
        shapes: The shapes of the gathered weights, if a rank gathers only a part of each parameter.
        complete: This rank's pieces are all that it gathers, so `flat` is laid out like the gathered weights.
        transport: How weights and gradients travel.
    """

    def __init__(
        self,
        placements: Sequence[Placement],
        compute_dtype: torch.dtype,
        group: Group,
        exact: bool,
        *,
        shapes: Sequence[Shape] = (),
        complete: bool = False,
        transport: type[BucketTransport] = BucketTransport,
    ) -> None:
        self.placements = tuple(placements)
        self.trainable = placements[0].trainable
        self.compute_dtype = compute_dtype
        self.group = group
        self.of_experts = placements[0].layer is not None
        self._shapes, self._complete, self._exact, self._transport_type = shapes, complete, exact, transport
        self._alone = complete or group.world == 1  # whether this rank needs no other rank's pieces
        # Frozen weights need no gathered copy if this rank holds them whole, and in the compute dtype.
        self._in_place = self._alone and not self.trainable and compute_dtype == placements[0].dtype
        slots = [placement.piece.slots for placement in placements]
        *starts, length = _offsets(slots, _WEIGHT_ALIGNMENT if self._in_place or complete else _PIECE_ALIGNMENT)
        self.columns = [slice(start, start + n) for start, n in zip(starts, slots, strict=True)]
        """Where each parameter's piece lies in `flat`."""
        self.stored = self.flat = torch.zeros(max(length, 1), dtype=placements[0].dtype, device=group.device)
        self.link: HostLink | None = None
        """Set if the bucket's sums are in host memory."""
        self._host: HostWeights | None = None
        self.kept = False
        """Whether every rank keeps the gathered weights for the next rounds."""
        self.outlasts_window = False
        """Whether kept weights also serve later windows, for as long as the pieces do not change."""
        self._kept_digest: int | None = None
        self._lay_out_weights()

    def _lay_out_weights(self) -> None:
        """The gathered weights are views of one storage, which has memory only while they are gathered.

        Autograd's saved tensors point into it too, so filling it again before backward is all that they need.
        """
        shapes, world, pieces = self._shapes, self.group.world, [placement.piece for placement in self.placements]
        slots = [piece.slots for piece in pieces]
        *starts, length = _offsets([*map(math.prod, shapes)] or [n * world for n in slots], _WEIGHT_ALIGNMENT)
        whole = self.flat if self._in_place else self.flat.new_empty(length, dtype=self.compute_dtype)
        self._storage = whole.untyped_storage()
        self._nbytes, self._whole = self._storage.nbytes(), whole if self._complete else None
        rows = [whole[a : a + world * n].view(world, n) for a, n in zip(starts, slots, strict=True) if not shapes]
        # `set_` gives each weight its own version counter, so autograd does not take a refill for an in-place change.
        self.weights = [
            whole.new_empty(0).set_(self._storage, start, shape)  # type: ignore[call-overload]
            for start, shape in zip(starts, shapes or [piece.boxes[0].size for piece in pieces], strict=True)
        ]
        memory = BucketMemory(self.flat, self.columns, self.weights, rows, self._nbytes)
        self.transport = self._transport_type(memory, self.group, self._exact)
        self.release()

    def offload(self, link: HostLink, *, weights: bool) -> None:
        """Keep the sums in host memory. The pieces, still without values, move there too if they are masters.

        `flat` then holds their rounded values. With `weights` all pieces move, and `flat` has memory only while in use.
        """
        self.link, dtype = link, self.stored.dtype
        if weights or (self.trainable and dtype.itemsize > self.compute_dtype.itemsize):
            self.flat = torch.empty_like(self.flat, dtype=self.compute_dtype)
            self._host = HostWeights(link, self.flat, dtype, resident=not weights)
            self.stored, self._in_place = self._host.stored, self._in_place or self._complete
            self._lay_out_weights()

    @staticmethod
    def plain(placements: Sequence[Placement], compute_dtype: torch.dtype, group: Group, exact: bool) -> "Bucket":
        """Collective. A bucket whose parameters every rank all-gathers whole, over the fastest transport."""
        transport = fastest_transport(group)
        bucket = Bucket(
            placements, compute_dtype, group, exact, complete=transport is LocalTransport, transport=transport
        )
        # Only on a CPU can the pieces be hashed without a copy, to see that they have not changed.
        bucket.outlasts_window = group.device.type == "cpu" and not bucket.trainable and group.world > 1
        return bucket

    @property
    def gathered_bytes(self) -> int:
        """The memory that the gathered weights take in addition to the pieces."""
        return 0 if self._in_place else self._nbytes

    def pieces(self, flat: Tensor) -> dict[str, Tensor]:
        """Each parameter's view of a tensor that is laid out like `self.flat`."""
        return {p.name: flat[columns] for p, columns in zip(self.placements, self.columns, strict=True)}

    def fetch_ahead(self, *, steady: bool) -> None:
        """Start an upload that the all-gather will have to wait for. `steady` is as in `HostWeights.fetch`."""
        if self._host and not self._alone:
            self._host.fetch(steady=steady)

    def fetch(self, *, steady: bool) -> None:
        """Make `flat` ready for `start_gather`. If that sends nothing, an upload has time until `fill`."""
        if self._host:
            self._host.fetch(steady=steady)
            if not self._alone:
                self._host.wait()

    def forget_rounded(self) -> None:
        """Called before pieces that are in host memory change."""
        if self._host:
            self._host.forget()

    def start_gather(self) -> Pending:
        """Collective. Start the all-gather of the weights. Pass its result to `fill` or to `discard`."""
        return self.transport.start_gather()

    def fill(self, gathered: Tensor) -> None:
        """Allocate the gathered weights, and copy the result of the all-gather into them."""
        if self._host:
            self._host.wait()
        if not self._in_place:
            self._storage.resize_(self._nbytes)
            self._unpack(gathered)

    def discard(self, gathered: Tensor) -> None:
        """Called in place of `fill` on a rank that does not need the weights."""
        self.transport.discard(gathered)

    def keep(self) -> None:
        self.kept, self._kept_digest = True, self._digest() if self.outlasts_window else None

    def is_stale(self) -> bool:
        """Whether this rank's pieces have changed since `keep`. Only for a bucket that outlasts its window."""
        return self.kept and self._kept_digest != self._digest()

    def release(self) -> None:
        """Free the gathered weights, unless they are kept."""
        if not self.kept and not self._in_place:
            self._storage.resize_(0)
        if self._host and not (self.kept and self._in_place):
            self._host.release()

    def holds(self, tensor: Tensor) -> bool:
        """Whether the tensor is a view of the gathered weights."""
        with as_plain_tensors():  # The question must not make a lazy tensor compute its values.
            return tensor.layout == torch.strided and tensor.untyped_storage() is self._storage

    def start_exchange(self, gradients: Sequence[Tensor | None]) -> Pending:
        """Collective. Send each rank its slice of the gradients of `weights`. Pass the result to `addends`."""
        return self.transport.start_exchange(gradients)

    def addends(self, received: Tensor, active: Sequence[bool]) -> list[Addend]:
        """What a finished exchange adds to the sums. `active` says which ranks of the group ran a microbatch."""
        return self.transport.addends(received, active)

    def _unpack(self, gathered: Tensor) -> None:
        if self._whole is None:
            self.transport.unpack(gathered)
        else:
            self._whole.copy_(self.flat[: len(self._whole)])

    def _digest(self) -> int:
        # A version counter would miss a write through `.data`.
        return xxhash.xxh3_64_intdigest(self.flat.view(torch.uint8).numpy().data)
