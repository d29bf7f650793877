"""A bucket that one GPU holds whole. Nothing travels, so nothing is copied into a collective's buffer."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ductile.kernels.state import add_in_order
from ductile.parallel.buckets.bucket import Bucket
from ductile.state.placement import Placement
from ductile.transport.group import Group, Pending


class LoneBucket(Bucket):
    def __init__(self, placements: Sequence[Placement], compute_dtype: torch.dtype, group: Group) -> None:
        super().__init__(placements, compute_dtype, group, complete=True)
        self._gradients: Sequence[Tensor | None] = ()

    def start_exchange(self, gradients: Sequence[Tensor | None], exact: bool) -> Pending:
        self._gradients = gradients
        return Pending(self.flat)

    def add(self, sums: Callable[[], Tensor], arrived: Tensor, active: Sequence[bool], exact: bool) -> None:
        gradients, self._gradients = self._gradients, ()
        present = [(columns, g) for columns, g in zip(self._columns, gradients, strict=True) if g is not None]
        if active[0]:  # Keeps the bits: each is rounded as it would be for the journey.
            add_in_order([(sums()[c], [g.to_dense().to(self.compute_dtype).reshape(-1)]) for c, g in present])
