"""A vocabulary of which each tensor rank has a slice: those rows of the embedding and the head, and those logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ductile.kernels.linears import embedding
from ductile.layout.slices import slice_of
from ductile.nn.collectives import TensorRanks


@dataclass(frozen=True, eq=False)
class SplitVocabulary:
    """Every rank has at least one token."""

    ranks: TensorRanks
    size: int

    def tokens_of(self, rank: int) -> range:
        start, length = slice_of(self.size, rank, self.ranks.group.world)
        return range(start, start + length)

    @property
    def mine(self) -> range:
        return self.tokens_of(self.ranks.group.rank)

    def locate(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's place in this rank's slice, and whether it has one. If not, the place is still a valid index."""
        # A token outside the vocabulary must fail on every rank, as it does in a whole table.
        known = torch.arange(self.size, device=tokens.device).index_select(0, tokens.flatten()).view(tokens.shape)
        offsets = known - self.mine.start
        places = offsets.remainder(len(self.mine))
        return places, places == offsets

    def look_up(self, rows: Tensor, tokens: Tensor, padding: int | None = None) -> Tensor:
        """Collective. `F.embedding` in the whole table, of which this rank has `rows`. The others add zeros."""
        places, here = self.locate(tokens)
        padding = padding - self.mine.start if padding is not None and padding in self.mine else None
        return self.ranks.add(embedding(rows, places, padding).where(here[..., None], 0))

    def join(self, logits: Tensor) -> Tensor:
        """Collective. The logits of the whole vocabulary."""
        return self.ranks.join(logits, -1, self.size)

    def move(self, logits: Tensor, other: "SplitVocabulary") -> Tensor:
        """Collective. Of these [rows, slice] logits, those of the tokens in this rank's slice of another vocabulary."""
        if other.size == self.size:
            return logits
        group, rows = self.ranks.group, len(logits)
        given = [_common(self.mine, other.tokens_of(rank)) for rank in range(group.world)]
        taken = [_common(self.tokens_of(rank), other.mine) for rank in range(group.world)]
        if not rows:
            return logits.new_empty(0, sum(taken))
        outgoing = torch.cat([part.flatten() for part in logits[:, : sum(given)].split(given, dim=1)])
        sent, received = ([rows * count for count in counts] for counts in (given, taken))
        parts = group.all_to_all(outgoing, sent, received).wait().split(received)
        return torch.cat([part.view(rows, count) for part, count in zip(parts, taken, strict=True)], dim=1)


def _common(first: range, second: range) -> int:
    return len(range(max(first.start, second.start), min(first.stop, second.stop)))
