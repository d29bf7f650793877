"""Passes over many flat tensors at once: the window's sums, and the gradient's norm.

No two tensors that one call writes may overlap. Each kernel gives the very bits of its plain form.
"""

from collections.abc import Sequence

from torch import Tensor

from ductile.kernels.choice import Operation
from ductile.layout.chunks import chunks

Addition = tuple[Tensor, Sequence[Tensor] | Tensor]
"""Sums, and the parts to add to them. One tensor stands for its rows, and takes the host less time than a list."""


@Operation
def add_in_order(additions: Sequence[Addition]) -> None:
    """To each sum, its parts. Keeps the bits: one addition for each part, in order, as a single process makes them."""
    for sums, parts in additions:
        for total, *chunked in chunks(sums, *parts):
            for part in chunked:
                total.add_(part)
