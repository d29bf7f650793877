"""Parameters that travel together: one collective gathers their weights, and one exchanges their gradients."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ductile.internals import as_plain_tensors
from ductile.kernels.slices import pack_slices, unpack_slices
from ductile.kernels.state import add_in_order
from ductile.layout.piece import Shape
from ductile.state.placement import Placement
from ductile.transport.group import Group, Pending

# Keeps the bits: a matrix product depends on its operands' addresses, so no layout may shift a gathered weight.
_WEIGHT_ALIGNMENT = 256
_PIECE_ALIGNMENT = 16


def _offsets(lengths: Sequence[int], alignment: int) -> list[int]:
    """Where each length starts, and then where they all end."""
    offsets = [0]
    for length in lengths:
        offsets.append(offsets[-1] + -(-length // alignment) * alignment)
    return offsets


class Bucket:
    """The parameters of one unit that share dtypes and trainability. This rank's pieces lie in one flat tensor."""

    def __init__(
        self,
        placements: Sequence[Placement],
        compute_dtype: torch.dtype,
        group: Group,
        shapes: Sequence[Shape] = (),  # of the gathered weights, if a rank gathers less than the pieces hold
        complete: bool = False,  # this rank's pieces are all that it gathers, so `flat` is laid out like the weights
    ) -> None:
        self.placements = tuple(placements)
        self.trainable = placements[0].trainable
        self.compute_dtype = compute_dtype
        self.group = group
        self.of_experts = placements[0].layer is not None
        slots = [placement.piece.slots for placement in placements]
        # Frozen weights that one rank holds whole, in the dtype that they are used in, are used where they lie.
        self._in_place = (complete or group.world == 1) and not self.trainable and compute_dtype == placements[0].dtype
        *starts, length = _offsets(slots, _WEIGHT_ALIGNMENT if self._in_place or complete else _PIECE_ALIGNMENT)
        self._columns = [slice(start, start + n) for start, n in zip(starts, slots, strict=True)]
        self.flat = torch.zeros(max(length, 1), dtype=placements[0].dtype, device=group.device)

        # The whole weights are views of one storage, which has memory only while they are gathered. Autograd's saved
        # tensors point into it too, so filling it again before backward is all that they need.
        *starts, length = _offsets([*map(math.prod, shapes)] or [n * group.world for n in slots], _WEIGHT_ALIGNMENT)
        whole = self.flat if self._in_place else torch.empty(length, dtype=compute_dtype, device=group.device)
        self._storage = whole.untyped_storage()
        self._nbytes, self._whole = self._storage.nbytes(), whole if complete else None
        self._rows = [
            whole[a : a + group.world * n].view(group.world, n)
            for a, n in zip(starts, slots, strict=True)
            if not shapes
        ]
        # Made by set_, each has its own version counter, so that refilling does not look like a change in place.
        self.weights = [
            whole.new_empty(0).set_(self._storage, start, shape)  # type: ignore[call-overload]
            for start, shape in zip(starts, shapes or [p.piece.boxes[0].size for p in placements], strict=True)
        ]
        self.kept = False  # the whole weights stay, on every rank, for the rounds to come
        self.lasts = False  # and even for the next window, unless they are stale by then
        self.release()

    @property
    def gathered_bytes(self) -> int:
        """What the whole weights take beside the pieces."""
        return 0 if self._in_place else self._nbytes

    def pieces(self, flat: Tensor) -> dict[str, Tensor]:
        """Each parameter's view of a tensor that is laid out like `self.flat`."""
        return {p.name: flat[columns] for p, columns in zip(self.placements, self._columns, strict=True)}

    def start_gather(self) -> Pending:
        # Alone there is nothing to send, and `fill` casts as it copies.
        return self.group.all_gather(self.flat if self.group.world == 1 else self.flat.to(self.compute_dtype))

    def fill(self, gathered: Tensor) -> None:
        if self._in_place:
            return
        self._storage.resize_(self._nbytes)
        if self._whole is None:
            unpack_slices(gathered, self._columns, self._rows)
        else:
            self._whole.copy_(self.flat[: len(self._whole)])

    def skip(self, gathered: Tensor) -> None:
        """In place of `fill`, on a rank that does not need the weights."""

    def keep(self) -> None:
        self.kept = True

    def is_stale(self) -> bool:
        """Of a bucket that `lasts`: whether this rank's pieces have changed since the whole weights were kept."""
        return False

    def release(self) -> None:
        if not self.kept and not self._in_place:
            self._storage.resize_(0)

    def holds(self, tensor: Tensor) -> bool:
        with as_plain_tensors():  # asking must not wake a lazy tensor
            return tensor.layout == torch.strided and tensor.untyped_storage() is self._storage

    def offer_room(self, weights: Sequence[Tensor]) -> None:
        """Let the products of these stand-ins for `self.weights` use `new_gradient`, where that saves a copy."""

    def new_gradient(self, index: int) -> Tensor:
        """Room for a weight's whole gradient, from where it is the cheapest to exchange."""
        return self.flat.new_empty(self.weights[index].shape, dtype=self.compute_dtype)

    def start_exchange(self, gradients: Sequence[Tensor | None], exact: bool) -> Pending:
        """Send each rank its slice of these whole gradients. Gives one row for each rank, or if not exact their sum."""
        outgoing = self._outgoing(gradients, exact)
        return self.group.all_to_all(outgoing) if exact else self.group.reduce_scatter(outgoing)

    def add(self, sums: Callable[[], Tensor], arrived: Tensor, active: Sequence[bool], exact: bool) -> None:
        """Add an exchange's result to the sums. `active` says which of its ranks had a microbatch."""
        if not exact or all(active):
            add_in_order([(sums(), arrived)])
        elif any(active):
            add_in_order([(sums(), [row for row, counts in zip(arrived, active, strict=True) if counts])])

    def _outgoing(self, gradients: Sequence[Tensor | None], exact: bool) -> Tensor:
        dtype = self.compute_dtype if exact else torch.float32
        outgoing = self.flat.new_empty(self.group.world, len(self.flat), dtype=dtype)
        # An absent gradient travels as zeros. A sum that starts at +0 is never -0, so adding them changes no bit.
        flats = [outgoing[0, :0] if gradient is None else gradient.to_dense().reshape(-1) for gradient in gradients]
        pack_slices(outgoing, self._columns, flats)
        return outgoing
