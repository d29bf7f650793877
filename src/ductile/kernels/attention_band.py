"""Which keys each query sees, in memory that is linear in the length of a row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ductile.transport.device import upload


@dataclass(frozen=True, eq=False)
class Band:
    """Each query sees the keys from its own first key up to itself, and no query starts before the one ahead of it.

    That covers causal rows, packed documents, sliding windows and chunks. One band serves all the layers of a pass.
    """

    limits: Tensor
    """int32 [rows, length, 2]: each query's first key, and one past the last query that sees each key."""
    window: int | None
    """The most keys that a query sees, if that is fewer than a row has."""
    packed: bool
    """Whether a row may hold more than one document."""
    offsets: Tensor | None
    """int32: where each document starts in the flattened rows, and then their end. None if the host does not know."""
    longest: int
    """No document is longer."""

    @classmethod
    def of(
        cls, rows: int, length: int, device: torch.device, *, starts: Tensor | None = None, window: int | None = None
    ) -> "Band":
        """`starts` is boolean [rows, length], and true where a document starts. It never costs a host sync."""
        if starts is None:
            starts = torch.zeros(rows, length, dtype=torch.bool, device="cpu")
        places = torch.arange(length, dtype=torch.int32, device=starts.device).repeat(rows, 1)
        first_keys = (places * starts).cummax(dim=1).values
        packed, offsets, longest = not starts.is_cpu or bool(first_keys.any()), None, length
        if packed and starts.is_cpu:
            offsets = torch.cat([(first_keys == places).flatten(), starts.new_ones(1)]).nonzero()[:, 0].int()
            offsets, longest = upload(offsets, device), int(offsets.diff().max())
        if window is not None and window < length:
            first_keys = first_keys.maximum(places - (window - 1))
        else:
            window = None
        query_ends = torch.searchsorted(first_keys, places, right=True, out_int32=True)
        return cls(upload(torch.stack([first_keys, query_ends], dim=2), device), window, packed, offsets, longest)

    @property
    def is_causal(self) -> bool:
        """Whether every query sees its row from the start."""
        return not self.packed and self.window is None

    def keys_of(self, queries: slice) -> slice:
        """A range that holds all the keys that these queries see."""
        return slice(max(0, queries.start + 1 - min(self.longest, self.window or self.longest)), queries.stop)

    def mask(self, queries: slice, keys: slice) -> Tensor:
        """Boolean [rows, 1, queries, keys]."""
        places = torch.arange(self.limits.shape[1], dtype=torch.int32, device=self.limits.device)
        return (self.limits[:, None, queries, :1] <= places[keys]) & (places[keys] <= places[queries, None])
