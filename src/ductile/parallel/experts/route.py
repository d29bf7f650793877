"""The all-to-alls that take one round's tokens to their experts, and bring the results back.

Here, a row is one token's choice of one expert, and a source is the rank that the token comes from.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ductile.kernels.experts import ExpertGroups, row_multiple
from ductile.kernels.routing import sort_choices
from ductile.layout.owners import Boundaries
from ductile.nn.seeds import derive_seed
from ductile.transport.device import download, upload
from ductile.transport.group import Group

Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class ExpertRows:
    """The rows that one source has for one expert; or, if the run is not exact, that all sources have."""

    source: int
    expert: int  # counted from this rank's first expert
    seed: int
    slices: dict[int, slice]  # of the received rows, by source

    def take(self, rows: Tensor, index: Tensor | None = None) -> Tensor:
        """Copy this group out of `rows`, through `index` if it is given, and pad it with zeros.

        Keeps the bits: a fresh copy has the same alignment wherever the group lay among the received rows.
        """
        count = sum(part.stop - part.start for part in self.slices.values())
        step = row_multiple(rows)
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
        """The reverse of `take`."""
        offset = 0
        for part in self.slices.values():
            length = part.stop - part.start
            rows[part] = values[offset : offset + length]
            offset += length


def by_expert(groups: Iterable[ExpertRows]) -> Iterator[tuple[int, Iterable[ExpertRows]]]:
    """Each expert's groups, in the order of their sources."""
    return itertools.groupby(sorted(groups, key=lambda group: group.expert), lambda group: group.expert)


class Route:
    """Creating a route is collective, and brings this rank the tokens for its experts.

    The choices are sorted on their device. With several peers, the host waits once, for the sizes of the all-to-alls. A
    single rank whose GPU kernel reads the groups never waits, and a choice of an expert that does not exist gives NaN.
    In all other cases such a choice sets `refused`, and this rank takes part as if it had no tokens.
    """

    def __init__(
        self,
        peers: Group,
        boundaries: Boundaries,
        tokens: Tensor,
        chosen: Tensor,
        seed: int,
        *,
        exact: bool,
        indexed: bool,  # The runner indexes its results through `grouped`, so a single rank need not sort them.
    ) -> None:
        self._peers, self.exact, self._unsorted = peers, exact, indexed and peers.world == 1
        self._own = slice(*boundaries[peers.rank : peers.rank + 2])
        self._sorted = sort_choices(chosen, boundaries[-1])
        self.valid_choices, self.refused = self._sorted.starts[-1], False
        if peers.world > 1:
            self._exchange(boundaries, tokens, chosen, seed)
            return
        self.tokens, self._index, self._seeds = tokens, self._sorted.tokens, [seed]
        if not indexed or chosen.is_cpu:
            self._starts = download(self._sorted.starts).numpy()[None]
            if self._starts[0, -1] != chosen.numel():
                self._refuse(boundaries)
                self._index, self._starts = self._index[:0], self._starts * 0
        self._sent = self._received = [len(self._index)]

    def _exchange(self, boundaries: Boundaries, tokens: Tensor, chosen: Tensor, seed: int) -> None:
        """Send each token once to every peer that it has rows for, and with each row its token's index there."""
        peers, me, device, count = self._peers, self._peers.rank, tokens.device, len(tokens)
        edges, numbers = _owners_on(tuple(boundaries), device)
        owners = torch.bucketize(chosen.contiguous(), edges, right=True)
        wanted = (owners == numbers).any(dim=2)  # [owners, tokens]
        slots = wanted.flatten().cumsum(0).view(wanted.shape)  # among the outgoing tokens, counted from 1
        facts = upload(torch.tensor([chosen.numel(), tokens.shape[1], seed], device="cpu"), device)
        mine = torch.cat([facts, self._sorted.starts, slots[:, -1] if count else edges * 0])
        table = download(peers.all_gather(mine).wait()).numpy()

        self._starts, ends = table[:, 3 : -peers.world], table[:, -peers.world :]
        refused, self._seeds = self._starts[:, -1] != table[:, 0], table[:, 2].tolist()
        self._starts[refused], ends[refused] = 0, 0
        if refused[me]:
            self._refuse(boundaries)
            owners, wanted, slots = owners[:0], wanted[:, :0], slots[:, :0]
        rows, distinct = np.diff(self._starts[:, boundaries]), np.diff(ends, prepend=0)  # [sources, owners]
        self._sent, self._received = rows[me].tolist(), rows[:, me].tolist()

        total = int(ends[me, -1])
        ids = wanted.nonzero_static(size=total)[:, 1] if total else edges[:0]
        outgoing = tokens.index_select(0, ids).view(total, int(table[:, 1].max()))
        arriving = peers.all_to_all(outgoing, distinct[me].tolist(), distinct[:, me].tolist())
        shifts = upload(torch.from_numpy(distinct[:me].sum(axis=0) - (ends[me] - distinct[me]) - 1), device)
        index = (slots.T + shifts).gather(1, owners).flatten().index_select(0, self._sorted.order)
        self._index = peers.all_to_all(index, self._sent, self._received).wait()  # each received row's token
        self.tokens = arriving.wait()

    def _refuse(self, boundaries: Boundaries) -> None:
        nothing = self._sorted.order.new_empty(0, 1)
        self.refused, self._sorted = True, sort_choices(nothing, boundaries[-1])

    @functools.cached_property
    def groups(self) -> list[ExpertRows]:
        """The groups of received rows, computed on the host."""
        groups: dict[tuple[int, int], ExpertRows] = {}
        offset = 0
        for source, counts in enumerate(np.diff(self._starts)[:, self._own].tolist()):
            for expert, count in enumerate(counts):
                if count:
                    # Keeps the bits: matmuls and activations change when rows are regrouped, so each group runs alone.
                    key = source if self.exact else 0, expert
                    group = groups.setdefault(key, ExpertRows(*key, self._seeds[source], {}))
                    group.slices[source] = slice(offset, offset + count)
                    offset += count
        return [*groups.values()]

    def grouped(self) -> ExpertGroups:
        """The groups of received rows, as tensors on the device.

        Keeps the bits: a row's dropout seed is its source's seed plus its index among that source's rows.
        """
        device, sources, merged = self._index.device, self._peers.world, not self.exact
        seeds = np.array([derive_seed(seed) >> 2 for seed in self._seeds])
        if sources == 1:
            first = int(seeds[0])
            by_row = functools.partial(torch.arange, first, first + len(self._index), device=device)
            return ExpertGroups(self._sorted.starts, 1, self._index, self._sorted.order, by_row, merged)
        counts = np.diff(self._starts)[:, self._own]  # Rows arrive by source, and are run by expert.
        arrived_at = counts.cumsum().reshape(counts.shape) - counts
        starts, places = _runs(arrived_at.T.flatten(), counts.T.flatten(), device)
        firsts = (seeds[:, None] + self._starts[:, self._own]).T.flatten()
        tokens = self._index.index_select(0, places)
        return ExpertGroups(
            starts, sources, tokens, places, lambda: _runs(firsts, counts.T.flatten(), device)[1], merged
        )

    def inputs(self, group: ExpertRows) -> Tensor:
        return group.take(self.tokens, self._index)

    def new_rows(self) -> Tensor:
        return self.tokens.new_empty(len(self._index), self.tokens.shape[1])

    def send_to_experts(self, rows: Tensor | None) -> Tensor:
        """Collective. Send the experts one row for each of this rank's choices, or zeros if `rows` is None."""
        if rows is None:
            outgoing = self.tokens.new_zeros(len(self._sorted.order), self.tokens.shape[1])
        else:
            outgoing = rows.contiguous() if self._unsorted else rows.index_select(0, self._sorted.order)
        return self._peers.all_to_all(outgoing, self._sent, self._received).wait()

    def send_back(self, results: Tensor) -> Tensor:
        """Collective. Send the results back. Each rank gets the rows of its own choices, in their original order."""
        rows = self._peers.all_to_all(results, self._received, self._sent).wait()
        return rows if self._unsorted else rows.index_select(0, self._sorted.rows)


@functools.cache
def _owners_on(boundaries: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Where each owner's experts end, and the owners' numbers as [owners, 1, 1]."""
    edges = upload(torch.tensor(boundaries[1:], device="cpu"), device)
    return edges, torch.arange(len(edges), device=device).view(-1, 1, 1)


def _runs(firsts: Integers, lengths: Integers, device: torch.device) -> tuple[Tensor, Tensor]:
    """Concatenate ranges of integers. Returns each range's offset followed by the total length, and the integers."""
    starts, count = np.append(0, lengths.cumsum()), len(lengths)
    table = upload(torch.from_numpy(np.concatenate([starts, firsts - starts[:-1], lengths])), device)
    on_device, shifts, repeats = table.split([count + 1, count, count])
    total = int(starts[-1])
    values = torch.arange(total, device=device)
    return on_device, values.add_(shifts.repeat_interleave(repeats, output_size=total)) if total else values
