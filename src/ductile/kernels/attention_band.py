"""An attention mask that takes memory linear in the sequence length."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ductile.transport.device import upload


@dataclass(frozen=True, eq=False)
class Band:
    """A mask in which each query attends to the keys from its first key up to itself, and first keys never decrease.

    That covers causal masks, packed documents, sliding windows and chunked attention. All layers share one band.
    """

    limits: Tensor
    """int32 [rows, length, 2]: each query's first key, and one past the last query that sees each key."""
    window: int | None
    """The size of the sliding window, or None if it is at least the length of a row."""
    packed: bool
    """Whether a row may hold more than one document."""
    offsets: Tensor | None
    """int32: the documents' cumulative lengths over all rows (cu_seqlens). None if they would need a host sync."""
    longest: int
    """An upper bound on the length of a document."""

    @classmethod
    def of(
        cls, rows: int, length: int, device: torch.device, *, starts: Tensor | None = None, window: int | None = None
    ) -> "Band":
        """Build a band with no host sync. `starts` is boolean [rows, length], and true where a document starts."""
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
        """A range of keys that includes every key that these queries attend to."""
        return slice(max(0, queries.start + 1 - min(self.longest, self.window or self.longest)), queries.stop)

    def mask(self, queries: slice, keys: slice) -> Tensor:
        """The dense boolean mask, [rows, 1, queries, keys]."""
        places = torch.arange(self.limits.shape[1], dtype=torch.int32, device=self.limits.device)
        return (self.limits[:, None, queries, :1] <= places[keys]) & (places[keys] <= places[queries, None])
