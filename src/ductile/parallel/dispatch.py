"""One layer's experts, spread over their owners.

The ranks with one data rank, one from each owner, form a dispatch group. In forward they

1. tell each other how many rows they have for each expert,
2. send each token once to each owner that it has rows for, all-to-all, dropping none,
3. run each (source, expert) group of rows, and
4. send the results back.

Backward does 2 to 4 for the gradients. An owner has to serve the others even if it has no microbatch, or skips the
layer. So at the end of the unit the round calls `finish_forward` and `finish_backward`, which do whatever is still
owed.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ductile.errors import InputError
from ductile.kernels.cpu.layers import sum_of_choices
from ductile.layout.owners import Boundaries
from ductile.nn.experts import Routing
from ductile.parallel.accumulator import Accumulator
from ductile.parallel.bucket import Bucket
from ductile.parallel.graph_runner import GraphRunner
from ductile.parallel.kernel_runner import KernelRunner
from ductile.parallel.route import Route
from ductile.transport.group import Group


class _Visit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tokens: Tensor, chosen: Tensor, seed: int, dispatch: "Dispatch") -> Tensor:
        ctx.dispatch, ctx.dtype = dispatch, tokens.dtype
        ctx.save_for_backward(anchor)
        return dispatch._forward(tokens, chosen, seed).view(*chosen.shape, tokens.shape[1])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[None, Tensor, None, None, None]:
        _ = ctx.saved_tensors  # under recompute, asking for these is what runs the unit's forward again
        d_rows = ctx.dispatch._backward(d_out.flatten(0, 1))
        return None, sum_of_choices(d_rows.view(d_out.shape)).to(ctx.dtype), None, None, None


class Dispatch:
    def __init__(
        self,
        layer: int,
        routing: Routing,
        names: Mapping[str, str],  # from each parameter's name in the model to its name in the experts' module
        buckets: Sequence[Bucket],
        boundaries: Boundaries,
        peers: Group,
        *,
        dtype: torch.dtype,  # of the rows
        recompute: bool,
        exact: bool,
    ) -> None:
        self._layer, self._routing, self._names, self._buckets = layer, routing, names, buckets
        self._stacks = {names[p.name]: w for b in buckets for p, w in zip(b.placements, b.weights, strict=True)}
        self._trained = {names[p.name] for bucket in buckets for p in bucket.placements if p.trainable}
        self._boundaries, self._peers, self._recompute, self._exact = boundaries, peers, recompute, exact
        self._first, self._last = boundaries[peers.rank : peers.rank + 2]
        self._data_ranks = buckets[0].group
        self._dtype = dtype
        self.reset(training=False)

    def reset(self, *, training: bool) -> None:
        self._training = training
        self._forward_owed, self._backward_owed = True, False
        self._kept: tuple[Route, GraphRunner | KernelRunner] | None = None
        self._accumulator: Accumulator | None = None

    def visit(self, tokens: Tensor, chosen: Tensor, part: int = 0) -> Tensor:
        """Collective. [tokens, choices, width]: the output of each chosen expert, for that part of a microbatch."""
        if not self._forward_owed:
            raise InputError(
                f"the experts of layer {self._layer} ran twice in one round. To compute them again in backward, "
                "shard with recompute=True"
            )
        # With the anchor, backward reaches the experts even if the tokens need no gradient.
        anchor = torch.empty(0, device=tokens.device, requires_grad=self._training)
        # Keeps the bits: dropout in an expert follows the stream of the rows' own microbatch, wherever it runs.
        seed = int(torch.randint(2**62, (), device="cpu")) + part
        return _Visit.apply(anchor, tokens, chosen, seed, self)

    def finish_forward(self) -> None:
        if self._forward_owed:
            nothing = torch.empty(0, 0, device=self._peers.device)
            self._forward(nothing, nothing.new_empty(0, 1, dtype=torch.int64), 0)

    def begin_backward(self, accumulator: Accumulator) -> None:
        self._accumulator, self._forward_owed, self._backward_owed = accumulator, self._recompute, True

    def finish_backward(self) -> None:
        self.finish_forward()
        if self._backward_owed:
            self._backward(None)

    def _forward(self, tokens: Tensor, chosen: Tensor, seed: int) -> Tensor:
        keep = self._training and (self._backward_owed or not self._recompute)
        kernel = KernelRunner.of(self._routing, self._stacks, self._dtype)
        runner = kernel or GraphRunner(self._routing.expert, self._stacks, self._trained, self._layer, self._first)
        where = self._peers, self._boundaries, self._layer
        route = Route(*where, tokens.to(self._dtype), chosen, seed, exact=self._exact, by_places=bool(kernel))
        self._kept, self._forward_owed = (route, runner) if keep else None, False
        return route.send_home(runner.forward(route, keep))

    def _backward(self, d_out: Tensor | None) -> Tensor:
        assert self._kept and self._accumulator
        (route, runner), accumulator = self._kept, self._accumulator
        self._kept, self._backward_owed = None, False
        trained = [bucket for bucket in self._buckets if bucket.trainable]
        if d_out is not None:
            accumulator.reached.update(p.name for bucket in trained for p in bucket.placements)
        arrived = route.send_out(d_out)
        results = torch.empty_like(arrived)  # An idle rank's rows stay unset, and it drops them.
        size, rank = self._data_ranks.world, self._data_ranks.rank
        idle = {source for source in range(self._peers.world) if source * size + rank not in accumulator.active}
        wanted = [group for group in route.groups if group.source not in idle or not self._exact]
        # An owner of one rank adds straight to its sums. One of several exchanges a gradient for each source, never
        # their sum. Keeps the bits: either way, each sum grows by one microbatch at a time, in order.
        for source in range(self._peers.world if self._exact and size > 1 else 1):
            stacks = {self._names[name]: s for b in trained for name, s in self._gradient_stacks(b, accumulator)}
            groups = [group for group in wanted if size == 1 or group.source == source]
            runner.backward(route, groups, arrived, results, stacks, adding=size == 1, idle=idle)
            if size > 1 and self._first < self._last:
                accumulator.finish()
                for bucket in trained:
                    gradients = [stacks[self._names[p.name]] for p in bucket.placements]
                    accumulator.exchange(bucket, gradients, range(source * size, (source + 1) * size))
        return route.send_home(results)

    def _gradient_stacks(self, bucket: Bucket, accumulator: Accumulator) -> Iterator[tuple[str, Tensor]]:
        """The sums themselves for an owner of one rank, and otherwise room for gradients."""
        sums = bucket.pieces(accumulator.sum_of(bucket)) if self._data_ranks.world == 1 else None
        for index, (placement, stack) in enumerate(zip(bucket.placements, bucket.weights, strict=True)):
            name = placement.name
            yield name, bucket.new_gradient(index) if sums is None else sums[name].view(stack.shape)
