"""Which tokens a context rank has, and which heads it computes attention for."""

import itertools
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class TokenSlice:
    """One of `degree` consecutive slices of rows of `length` tokens. The last slices may be short, or empty.

    Every rank pads its slice to one `width`, which includes `spare` places that never hold a token.
    """

    length: int
    rank: int = 0
    degree: int = 1
    spare: int = 0

    @property
    def size(self) -> int:
        """The most tokens that a slice has in each row."""
        return -(-self.length // self.degree)

    @property
    def width(self) -> int:
        return self.size + self.spare

    @property
    def tokens(self) -> range:
        return self.tokens_of(self.rank)

    def tokens_of(self, rank: int) -> range:
        return range(self.length)[rank * self.size : (rank + 1) * self.size]

    def take(self, values: Tensor, fill: int | Tensor) -> Tensor:
        """This rank's padded part of [rows, length, ...], as [rows, width, ...]."""
        mine = values.new_empty(len(values), self.width, *values.shape[2:]).fill_(fill)
        mine[:, : len(self.tokens)] = values[:, self.tokens.start : self.tokens.stop]
        return mine


def query_heads(heads: int, rank: int, degree: int) -> range:
    """A rank's query heads. With fewer heads than ranks, some ranks have none."""
    return range(heads * rank // degree, heads * (rank + 1) // degree)


def key_heads(queries: range, group: int) -> range:
    """The key-value heads of these query heads, when `group` query heads share one. Several ranks may need the same."""
    return range(queries.start // group, -(-queries.stop // group)) if queries else range(0)


def even_runs(queries: range, group: int) -> list[tuple[int, int]]:
    """Divide query heads into up to three runs, in each of which every key-value head has as many query heads.

    An attention kernel takes one run at a time. Each is given as its numbers of query heads and of key-value heads.
    """
    shares = [len([*heads]) for _, heads in itertools.groupby(queries, lambda head: head // group)]
    return [(sum(run), len(run)) for _, equal in itertools.groupby(shares) for run in [[*equal]]]
