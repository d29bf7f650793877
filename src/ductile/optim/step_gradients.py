"""The gradients of one optimizer step, as its kernels read them: in place, or streamed from host memory."""

import math
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from ductile.kernels.updates import scale
from ductile.optim.norm import NormParts, norm_parts, norms_from
from ductile.parallel.model import ShardedModel
from ductile.parallel.offload import streaming
from ductile.parallel.offload.gradients import Edit, HostGradients
from ductile.parallel.offload.streaming import Row


def unedited(gradients: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Tensors with the gradients' shapes, dtypes and devices. Unlike their values, these cost nothing to read."""
    return gradients.unedited if isinstance(gradients, HostGradients) else gradients


class StepGradients:
    def __init__(self, model: ShardedModel, gradients: Mapping[str, Tensor], lengths: Mapping[str, int]) -> None:
        """`lengths` has each parameter's length without padding, in the model's order."""
        self._model, self._given, self.link = model, gradients, model.state.link
        given = unedited(gradients)
        self.pieces = {name: unpadded(given[name], length) for name, length in lengths.items() if name in given}
        """Read a copy of one only after `prepare`."""
        self._on_host = gradients if isinstance(gradients, HostGradients) else None
        if self.link and self._on_host is None and any(piece.is_cpu for piece in self.pieces.values()):
            self._on_host = HostGradients(self.link, self.pieces)

    def prepare(self, names: Sequence[str], parts: Sequence[Tensor]) -> None:
        """Give their values to parts of `pieces` that have been streamed to the GPU."""
        if self._on_host is not None:
            self._on_host.edit_copies(names, parts)

    def edit(self, edit: Edit) -> None:
        if self._on_host is None:
            edit([*self.pieces], [*self.pieces.values()])
        else:
            self._on_host.note(edit)

    def norms(self) -> list[float]:
        """Collective. As `tensor_norms`. Each piece is uploaded once, and whole, since its norm takes two passes."""
        group, found = self._model.state.groups.replica, list[NormParts]()
        names = [*self._batches()]

        def measure(number: int, rows: Sequence[Row]) -> None:
            self.prepare(names[number], pieces := [piece for (piece,) in rows])
            found.append(norm_parts(pieces, group))

        streaming.stream_batches(self.link, [[[self.pieces[n]] for n in batch] for batch in names], ["read"], measure)
        return norms_from(found, [piece.dtype for piece in self.pieces.values()], group)

    def finish(self, factors: Mapping[str, float]) -> None:
        """Called after the update, whose kernels have scaled the gradients, or else their copies, by these factors."""
        if self._on_host is not None:
            if any(factor != 1 for factor in factors.values()):
                self._on_host.note(_scaling(factors))
            if self._on_host is not self._given:
                self._on_host.make_edits()
        if self.link:
            self.link.settle()

    def _batches(self) -> Iterator[list[str]]:
        """Each batch makes a collective, so they go by whole tensors' sizes, which are the same on all ranks."""
        limit = streaming.BATCH_ELEMENTS * self._model.grid.replica_ranks if self.link else math.inf
        batch: list[str] = []
        total = 0
        for name in self.pieces:
            size = math.prod(self._model.placements[name].piece.shape)
            if batch and total + size > limit:
                yield batch
                batch, total = [], 0
            batch.append(name)
            total += size
        if batch:
            yield batch


def unpadded(piece: Tensor, length: int) -> Tensor:
    return piece if piece.numel() == length else piece[:length]


def _scaling(factors: Mapping[str, float]) -> Edit:
    def edit(names: Sequence[str], parts: Sequence[Tensor]) -> None:
        for name, part in zip(names, parts, strict=True):
            scale(part, factors[name])

    return edit
