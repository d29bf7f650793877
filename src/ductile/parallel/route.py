"""How one round's tokens travel to their experts' owners, and the results back. A row is one token's one choice."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ductile.errors import InputError
from ductile.kernels.cpu.products import in_use
from ductile.layout.owners import Boundaries
from ductile.transport.group import Group

_CPU_ROWS = 16  # a CPU builds a new 16-bit kernel for each shape, so groups are padded to a few sizes
_TILE_ROWS = 8  # our own kernel needs no such thing, and computes this many rows at once anyway


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows that one source has for one expert; or, if the run is not exact, that all sources have."""

    source: int
    expert: int  # counted from this owner's first
    seed: int
    slices: dict[int, slice]  # of the received rows, by source

    def take(self, rows: Tensor, index: Tensor | None = None) -> Tensor:
        """Keeps the bits: a fresh copy has the same alignment wherever the group lay among the received rows."""
        count = sum(part.stop - part.start for part in self.slices.values())
        ours = rows.is_cpu and rows.dtype == torch.bfloat16 and in_use()  # the same in backward, whatever autocast says
        step = _TILE_ROWS if ours else _CPU_ROWS if rows.is_cpu and rows.itemsize == 2 else 1
        out = rows.new_empty(count + -count % step, rows.shape[1])
        parts = [(rows if index is None else index)[part] for part in self.slices.values()]
        if index is None:
            torch.cat(parts, out=out[:count])
        else:
            torch.index_select(rows, 0, parts[0] if len(parts) == 1 else torch.cat(parts), out=out[:count])
        if count % step:
            out[count:].zero_()
        return out

    def put(self, values: Tensor, rows: Tensor) -> None:
        offset = 0
        for part in self.slices.values():
            length = part.stop - part.start
            rows[part] = values[offset : offset + length]
            offset += length


def by_expert(groups: Iterable[Rows]) -> Iterator[tuple[int, Iterable[Rows]]]:
    """Each expert's groups, in the order of their sources."""
    return itertools.groupby(sorted(groups, key=lambda group: group.expert), lambda group: group.expert)


class Route:
    """Making one is collective, and brings this owner its tokens."""

    def __init__(
        self,
        peers: Group,
        boundaries: Boundaries,
        layer: int,
        tokens: Tensor,
        chosen: Tensor,
        seed: int,
        *,
        exact: bool,
        by_places: bool,  # results are read and written only through `places`, so an only owner need not sort them
    ) -> None:
        experts, (first, last) = boundaries[-1], boundaries[peers.rank : peers.rank + 2]
        choices = chosen.flatten().cpu()  # an all-to-all needs its sizes on the host
        if len(choices) and not 0 <= choices.min() <= choices.max() < experts:
            raise InputError(f"the router of layer {layer} chose an expert outside 0 to {experts - 1}")
        order, mine = choices.argsort(stable=True), choices.bincount(minlength=experts).tolist()
        self._peers, self._order = peers, order.to(tokens.device)
        self._unsorted = by_places and peers.world == 1
        self._sent = [sum(mine[a:b]) for a, b in itertools.pairwise(boundaries)]
        wanted = [part.unique(return_inverse=True) for part in (order // chosen.shape[1]).split(self._sent)]
        distinct = [len(ids) for ids, _ in wanted]
        counts, all_distinct, widths, seeds = zip(*peers.gather([mine, distinct, tokens.shape[1], seed]), strict=True)
        self._received = [sum(theirs[first:last]) for theirs in counts]

        arriving = [theirs[peers.rank] for theirs in all_distinct]
        ids, places = (torch.cat(parts).to(tokens.device) for parts in zip(*wanted, strict=True))
        outgoing = tokens.index_select(0, ids).view(len(ids), max(widths))
        self._tokens = peers.all_to_all(outgoing, distinct, arriving).wait()
        self._index = peers.all_to_all(places, self._sent, self._received).wait()  # of each received row's token
        for part, start in zip(self._index.split(self._received), itertools.accumulate([0, *arriving]), strict=False):
            part += start

        groups: dict[tuple[int, int], Rows] = {}
        offset = 0
        for source, theirs in enumerate(counts):
            for expert, count in enumerate(theirs[first:last]):
                if count:
                    # Keeps the bits: products and activations change when rows are regrouped, so each group runs alone.
                    key = source if exact else 0, expert
                    group = groups.setdefault(key, Rows(*key, seeds[source], {}))
                    group.slices[source] = slice(offset, offset + count)
                    offset += count
        self.groups = [*groups.values()]

    def inputs(self, group: Rows) -> Tensor:
        return group.take(self._tokens, self._index)

    def sources(self) -> tuple[Tensor, Tensor]:
        """The tokens that arrived, and the number of each received row's token."""
        return self._tokens, self._index

    def places(self) -> Tensor:
        """Where each received row lies among the results and their gradients."""
        return self._order if self._unsorted else torch.arange(len(self._index), device=self._index.device)

    def new_rows(self) -> Tensor:
        return self._tokens.new_empty(len(self._index), self._tokens.shape[1])

    def send_out(self, rows: Tensor | None) -> Tensor:
        """Collective. One row for each of this rank's choices, or zeros, to the owners."""
        if rows is None:
            outgoing = self._tokens.new_zeros(len(self._order), self._tokens.shape[1])
        else:
            outgoing = rows.contiguous() if self._unsorted else rows.index_select(0, self._order)
        return self._peers.all_to_all(outgoing, self._sent, self._received).wait()

    def send_home(self, results: Tensor) -> Tensor:
        """Collective. Each rank gets the rows of its own choices back, in their order."""
        rows = self._peers.all_to_all(results, self._received, self._sent).wait()
        return rows if self._unsorted else rows.index_select(0, self._order.argsort())
