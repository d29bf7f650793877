"""One layer's experts, spread over their owners.

The ranks with one data rank, one from each owner, form a dispatch group. In forward they

1. tell each other how many rows they have for each expert,
2. send the rows to their owners, all-to-all, dropping none,
3. run each (source, expert) group of rows, and
4. send the results back.

Backward does 2 to 4 for the gradients. An owner has to serve the others even if it has no microbatch, or skips the
layer. So at the end of the unit the round calls `finish_forward` and `finish_backward`, which do whatever is still
owed.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ductile.errors import InputError
from ductile.layout.owners import Boundaries
from ductile.nn.experts import Expert
from ductile.nn.seeds import seeded
from ductile.parallel.accumulator import Accumulator
from ductile.parallel.bucket import Bucket
from ductile.transport.group import Group

_ALIGNMENT_BYTES = 256
_CPU_ROWS = 16  # a CPU builds a new 16-bit kernel for each shape, so groups are padded to a few sizes


@dataclass(eq=False)
class _Rows:
    """The rows that one source has for one expert; or, if the run is not exact, that all sources have."""

    source: int
    expert: int  # counted from this owner's first
    seed: int
    slices: dict[int, slice]  # of the received rows, by source
    graph: tuple[Tensor, dict[str, Tensor], GradientEdge] | None = None  # the input, the weights and the output


@dataclass(frozen=True, eq=False)
class _Route:
    order: Tensor  # of this rank's choices, sorted by expert
    sent: list[int]
    received: list[int]
    groups: list[_Rows]
    width: int


class _Visit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tokens: Tensor, chosen: Tensor, dispatch: "Dispatch") -> Tensor:
        ctx.dispatch, ctx.dtype = dispatch, tokens.dtype
        ctx.save_for_backward(anchor)
        return dispatch._forward(tokens, chosen).view(*chosen.shape, tokens.shape[1])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[None, Tensor, None, None]:
        _ = ctx.saved_tensors  # under recompute, asking for these is what runs the unit's forward again
        d_rows = ctx.dispatch._backward(d_out.flatten(0, 1))
        return None, d_rows.view(d_out.shape).sum(dim=1).to(ctx.dtype), None, None


class Dispatch:
    def __init__(
        self,
        layer: int,
        expert: Expert,
        names: Mapping[str, str],  # from each parameter's name in the model to its name in the experts' module
        buckets: Sequence[Bucket],
        boundaries: Boundaries,
        peers: Group,
        *,
        dtype: torch.dtype,  # of the rows
        recompute: bool,
        exact: bool,
    ) -> None:
        self._layer, self._expert, self._names, self._buckets = layer, expert, names, buckets
        self._boundaries, self._peers, self._recompute, self._exact = boundaries, peers, recompute, exact
        self._first, self._last = boundaries[peers.rank : peers.rank + 2]
        self._data_ranks = buckets[0].group
        self._dtype = dtype
        self.reset(training=False)

    def reset(self, *, training: bool) -> None:
        self._training = training
        self._forward_owed, self._backward_owed = True, False
        self._route: _Route | None = None
        self._accumulator: Accumulator | None = None

    def visit(self, tokens: Tensor, chosen: Tensor) -> Tensor:
        """Collective. [tokens, choices, width]: the output of each chosen expert."""
        if not self._forward_owed:
            raise InputError(
                f"the experts of layer {self._layer} ran twice in one round. To compute them again in backward, "
                "shard with recompute=True"
            )
        # With the anchor, backward reaches the experts even if the tokens need no gradient.
        anchor = torch.empty(0, device=tokens.device, requires_grad=self._training)
        return _Visit.apply(anchor, tokens, chosen, self)

    def finish_forward(self) -> None:
        if self._forward_owed:
            nothing = torch.empty(0, 0, device=self._peers.device)
            self._forward(nothing, nothing.new_empty(0, 1, dtype=torch.int64))

    def begin_backward(self, accumulator: Accumulator) -> None:
        self._accumulator, self._forward_owed, self._backward_owed = accumulator, self._recompute, True

    def finish_backward(self) -> None:
        self.finish_forward()
        if self._backward_owed:
            self._backward(None)

    def _forward(self, tokens: Tensor, chosen: Tensor) -> Tensor:
        keep = self._training and (self._backward_owed or not self._recompute)
        route = self._plan(chosen, tokens.shape[1])
        self._route, self._forward_owed = route if keep else None, False
        rows = (
            tokens.to(self._dtype).index_select(0, route.order // chosen.shape[1]).view(len(route.order), route.width)
        )
        arrived = self._peers.all_to_all(rows, route.sent, route.received).wait()
        results = torch.empty_like(arrived)
        weights_of = functools.cache(lambda expert: self._weights_of(expert, keep))
        for group in route.groups:
            _put(self._run(group, self._take(arrived, group), weights_of(group.expert), keep), results, group)
        return self._send_home(results, route)

    def _backward(self, d_out: Tensor | None) -> Tensor:
        route, accumulator = self._route, self._accumulator
        assert route and accumulator
        self._route, self._backward_owed = None, False
        trained = [bucket for bucket in self._buckets if bucket.trainable]
        if d_out is None:
            rows = torch.zeros(len(route.order), route.width, dtype=self._dtype, device=self._peers.device)
        else:
            rows = d_out.index_select(0, route.order)
            accumulator.reached.update(p.name for bucket in trained for p in bucket.placements)
        arrived = self._peers.all_to_all(rows, route.sent, route.received).wait()
        results = torch.zeros_like(arrived)
        size = self._data_ranks.world
        for source in range(self._peers.world if self._exact else 1):
            # An owner of one rank adds straight to its sums. One of several exchanges a gradient for each source, never
            # their sum. Keeps the bits: either way, each sum grows by one microbatch at a time, in order.
            stacks = {self._names[name]: s for b in trained for name, s in self._gradient_stacks(b, accumulator)}
            if self._rank_of(source) in accumulator.active or not self._exact:
                for group in (group for group in route.groups if group.source == source):
                    inputs, weights, output = self._graph_of(group, accumulator)
                    d_inputs, *d_weights = torch.autograd.grad(
                        [output], [inputs, *weights.values()], [self._take(arrived, group)], materialize_grads=True
                    )
                    _put(d_inputs, results, group)
                    for name, gradient in zip(weights, d_weights, strict=True):
                        stacks[name][group.expert].add_(gradient)
            if size > 1 and self._first < self._last:
                accumulator.finish()
                for bucket in trained:
                    gradients = [stacks[self._names[p.name]] for p in bucket.placements]
                    accumulator.exchange(bucket, gradients, range(source * size, (source + 1) * size))
        return self._send_home(results, route)

    def _run(self, group: _Rows, inputs: Tensor, weights: dict[str, Tensor], keep: bool) -> Tensor:
        # The graph is for `_backward` alone. The hooks hide it from a checkpoint around the unit.
        with (
            torch.set_grad_enabled(keep),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
            seeded(inputs.device, group.seed, self._layer, self._first + group.expert),
        ):
            output = self._expert(weights, inputs.requires_grad_(keep))
        group.graph = (inputs, weights, get_gradient_edge(output)) if keep else None  # which holds no values
        return output.detach()

    def _graph_of(self, group: _Rows, accumulator: Accumulator) -> tuple[Tensor, dict[str, Tensor], GradientEdge]:
        """A group's input, trainable weights and output, which it then forgets."""
        assert group.graph
        idle = [self._rank_of(source) not in accumulator.active for source in group.slices]
        if any(idle):  # A merged group holds an idle rank's rows. Drop them: zero times their NaN would be NaN.
            inputs = group.graph[0].detach().clone()
            lengths = [part.stop - part.start for part in group.slices.values()]
            for rows in itertools.compress(inputs[: sum(lengths)].split(lengths), idle):
                rows.zero_()
            self._run(group, inputs, group.graph[1], keep=True)
        (inputs, weights, output), group.graph = group.graph, None
        return inputs, {name: weight for name, weight in weights.items() if weight.requires_grad}, output

    def _rank_of(self, source: int) -> int:
        return source * self._data_ranks.world + self._data_ranks.rank

    def _plan(self, chosen: Tensor, width: int) -> _Route:
        """Collective."""
        experts = self._boundaries[-1]
        choices = chosen.flatten().cpu()  # an all-to-all needs its sizes on the host
        if len(choices) and not 0 <= choices.min() <= choices.max() < experts:
            raise InputError(f"the router of layer {self._layer} chose an expert outside 0 to {experts - 1}")
        mine = choices.bincount(minlength=experts).tolist()
        # Keeps the bits: dropout in an expert follows the stream of the rows' own microbatch, wherever it runs.
        seed = int(torch.randint(2**62, (), device="cpu")) if len(choices) else 0
        counts, widths, seeds = zip(*self._peers.gather([mine, width, seed]), strict=True)
        sent = [sum(mine[a:b]) for a, b in itertools.pairwise(self._boundaries)]
        groups: dict[tuple[int, int], _Rows] = {}
        offset = 0
        for source, theirs in enumerate(counts):
            for expert, count in enumerate(theirs[self._first : self._last]):
                if count:
                    # Keeps the bits: products and activations change when rows are regrouped, so each group runs alone.
                    key = source if self._exact else 0, expert
                    groups.setdefault(key, _Rows(*key, seeds[source], {})).slices[source] = slice(
                        offset, offset + count
                    )
                    offset += count
        received = [sum(theirs[self._first : self._last]) for theirs in counts]
        return _Route(chosen.flatten().argsort(stable=True), sent, received, [*groups.values()], max(widths))

    def _send_home(self, results: Tensor, route: _Route) -> Tensor:
        """Collective. Each rank gets the rows of its own choices back, in their order."""
        rows = self._peers.all_to_all(results, route.received, route.sent).wait()
        return rows.index_select(0, route.order.argsort())

    def _take(self, rows: Tensor, group: _Rows) -> Tensor:
        """Keeps the bits: a fresh copy has the same alignment wherever the group lay among the received rows."""
        parts = [rows[part] for part in group.slices.values()]
        if rows.is_cpu and rows.dtype.itemsize == 2:
            parts.append(rows.new_zeros(-sum(map(len, parts)) % _CPU_ROWS, rows.shape[1]))
        return torch.cat(parts)

    def _weights_of(self, expert: int, tracked: bool) -> dict[str, Tensor]:
        weights = {}
        for bucket in self._buckets:
            for placement, stack in zip(bucket.placements, bucket.weights, strict=True):
                weight = stack[expert]
                if weight.nbytes % _ALIGNMENT_BYTES:
                    weight = weight.clone()  # Keeps the bits: or its address would depend on its owner's first expert.
                weights[self._names[placement.name]] = weight.detach().requires_grad_(tracked and bucket.trainable)
        return weights

    def _gradient_stacks(self, bucket: Bucket, accumulator: Accumulator) -> Iterator[tuple[str, Tensor]]:
        sums = bucket.pieces(accumulator.sum_of(bucket)) if self._data_ranks.world == 1 else None
        for placement, stack in zip(bucket.placements, bucket.weights, strict=True):
            yield placement.name, torch.zeros_like(stack) if sums is None else sums[placement.name].view(stack.shape)


def _put(values: Tensor, rows: Tensor, group: _Rows) -> None:
    offset = 0
    for part in group.slices.values():
        length = part.stop - part.start
        rows[part] = values[offset : offset + length]
        offset += length
