"""Attention over rows whose tokens lie on several ranks, as in DeepSpeed-Ulysses.

One all-to-all gives each rank all the tokens of some heads, and a second returns the results to the tokens' ranks. In
between, the kernel sees whole rows, so masks, windows and sinks need nothing special. Padding never travels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ductile.kernels.autograd import first_order
from ductile.layout.context import even_runs, key_heads, query_heads
from ductile.parallel.context.ranks import Slices

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Attention from queries, keys, values and sinks, in the shapes of `kernels.attention.attend`."""


def attend_across(
    slices: Slices, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
) -> Tensor:
    """Collective. What `kernel` would give for this rank's tokens on the whole rows. The padding gets zeros."""
    ranks, (rows, heads) = range(slices.group.world), query.shape[:2]
    group = heads // key.shape[1]
    queries = [query_heads(heads, rank, len(ranks)) for rank in ranks]
    keys = [key_heads(theirs, group) for theirs in queries]
    parts = [_Part(query.shape[3], queries), _Part(key.shape[3], keys), _Part(value.shape[3], keys)]
    there, back = _Exchange(slices, rows, parts), _Exchange(slices, rows, [_Part(value.shape[3], queries)])

    by_token = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    query, key, value = (t.transpose(1, 2) for t in _WithAdjoint.apply(there.to_heads, there.to_tokens, *by_token))
    mine = queries[slices.group.rank]
    sinks = None if sinks is None else sinks[mine.start : mine.stop]
    runs = even_runs(mine, group)
    if len(runs) > 1:
        counts, key_counts = zip(*runs, strict=True)
        inputs = query.split(counts, 1), key.split(key_counts, 1), value.split(key_counts, 1)
        out = torch.cat([*map(kernel, *inputs, [None] * len(runs) if sinks is None else sinks.split(counts))], dim=2)
    elif runs:
        out = kernel(query, key, value, sinks)
    else:  # This rank has no head. Its empty result still leads backward to the first exchange.
        out = value.transpose(1, 2)
    return _WithAdjoint.apply(back.to_tokens, back.to_heads, out)[0]


@dataclass(frozen=True)
class _Part:
    """One of the tensors that travel together."""

    width: int  # of a head
    heads: Sequence[range]  # by the rank that computes them

    @property
    def count(self) -> int:
        return self.heads[-1].stop


@dataclass(frozen=True, eq=False)
class _Exchange:
    """An all-to-all and its adjoint, between [rows, slice, all heads, width] and [rows, length, own heads, width].

    Messages are ordered by token, so that those which a rank receives for its heads are whole rows without a copy.
    """

    slices: Slices
    rows: int
    parts: Sequence[_Part]

    def to_heads(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        group, mine = self.slices.group, self.slices.mine
        by_head, by_token = self._sizes()
        outgoing, count = tensors[-1].new_empty(sum(by_head)), len(mine.tokens)
        for rank, message in enumerate(outgoing.split(by_head)):
            for place, tensor, part in zip(self._views(message, count, rank), tensors, self.parts, strict=True):
                place.copy_(tensor[:, :count, part.heads[rank].start : part.heads[rank].stop])
        return self._views(group.all_to_all(outgoing, by_head, by_token).wait(), mine.length, group.rank)

    def to_tokens(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        group, mine = self.slices.group, self.slices.mine
        by_head, by_token = self._sizes()
        outgoing, count = tensors[-1].new_empty(sum(by_token)), len(mine.tokens)
        for place, tensor in zip(self._views(outgoing, mine.length, group.rank), tensors, strict=True):
            place.copy_(tensor)
        messages = group.all_to_all(outgoing, by_token, by_head).wait().split(by_head)
        dtype, results = outgoing.dtype, []
        del outgoing
        by_rank = [self._views(message, count, rank) for rank, message in enumerate(messages)]
        for part, arrived in zip(self.parts, zip(*by_rank, strict=True), strict=True):
            # Keeps the bits: the gradients of a key-value head that several ranks used are added in rank order.
            shared = sum(map(len, part.heads)) > part.count
            wide = torch.promote_types(dtype, torch.float32) if shared else dtype
            total = arrived[0].new_zeros(self.rows, mine.width, part.count, part.width, dtype=wide)
            for heads, values in zip(part.heads, arrived, strict=True):
                (Tensor.add_ if shared else Tensor.copy_)(total[:, :count, heads.start : heads.stop], values)
            results.append(total.to(dtype))
        return results

    def _sizes(self) -> tuple[list[int], list[int]]:
        """For each rank, the number of elements in its heads of this rank's tokens, and the other way round."""
        mine, ranks = self.slices.mine, range(self.slices.group.world)
        each = [self.rows * sum(self._channels(rank)) for rank in ranks]
        return [len(mine.tokens) * n for n in each], [len(mine.tokens_of(rank)) * each[mine.rank] for rank in ranks]

    def _channels(self, rank: int) -> list[int]:
        return [len(part.heads[rank]) * part.width for part in self.parts]

    def _views(self, flat: Tensor, tokens: int, rank: int) -> list[Tensor]:
        """Each tensor in a message that holds that rank's heads, as [rows, tokens, heads, width]."""
        channels = self._channels(rank)
        columns = flat.view(tokens, self.rows, sum(channels)).transpose(0, 1).split(channels, dim=2)
        return [c.unflatten(2, (len(p.heads[rank]), p.width)) for c, p in zip(columns, self.parts, strict=True)]


class _WithAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        forward: Callable[[Sequence[Tensor]], list[Tensor]],
        adjoint: Callable[[Sequence[Tensor]], list[Tensor]],
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.adjoint = adjoint
        ctx.save_for_backward(tensors[0].new_empty(0))
        return tuple(result.detach() for result in forward(tensors))

    @staticmethod
    @first_order
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # Under activation checkpointing, this access runs the unit's forward again if nothing has yet. All ranks then
        # repeat their exchanges at the same point, even one that has no head and so has saved nothing else.
        _ = ctx.saved_tensors
        return None, None, *ctx.adjoint(gradients)
