"""One layer's experts, spread over their owners.

Each rank of a replica runs a range of whole experts, for the tokens of all the replica's ranks, which are called the
sources. Here, a row is one token's choice of one expert. In forward, the ranks

1. tell each other how many rows they have for each expert,
2. send each token once to each rank that it has rows for, all-to-all, dropping none,
3. run each (source, expert) group of rows, and
4. send the results back.

Backward repeats 2 to 4 for the gradients, and adds the weights' gradients to the sums. A rank has to serve the others
even if it has no microbatch, or skips the layer. So at the end of the unit the round calls `finish_forward` and
`finish_backward`, which run the collectives that this rank has not yet taken part in.

Under `recompute=True`, every rank repeats 1 to 4 before the layer's backward. Selective recompute keeps the results
instead, so nothing is sent or run again.

With one owner of several ranks, or in a `local` layer, no token travels. Each rank all-gathers every expert and runs
only its own tokens, and the experts' gradients are exchanged like any others.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ductile.errors import InputError
from ductile.kernels.autograd import kept
from ductile.kernels.layers import sum_of_choices
from ductile.kernels.state import IntegerSums
from ductile.layout.owners import Boundaries
from ductile.nn.experts import Routing
from ductile.parallel.buckets.bucket import Bucket
from ductile.parallel.buckets.owner_bucket import OwnerBucket
from ductile.parallel.experts.graph_runner import GraphRunner
from ductile.parallel.experts.kernel_runner import KernelRunner
from ductile.parallel.experts.route import Route
from ductile.parallel.sums import Accumulator
from ductile.state.levels import Recompute
from ductile.transport.device import download, without_autocast
from ductile.transport.group import Group


class _Visit(torch.autograd.Function):
    """The autograd node for a layer's token dispatch, experts and combine."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tokens: Tensor, chosen: Tensor, seed: int, dispatch: "Dispatch") -> Tensor:
        ctx.dispatch, ctx.dtype = dispatch, tokens.dtype
        ctx.save_for_backward(anchor)
        results = kept(dispatch._forward, tokens, chosen, seed, collective=True)
        return results.view(*chosen.shape, tokens.shape[1])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[None, Tensor, None, None, None]:
        _ = ctx.saved_tensors  # Under activation checkpointing, this access runs the unit's forward again.
        d_rows = ctx.dispatch._backward(d_out.flatten(0, 1))
        return None, sum_of_choices(d_rows.view(d_out.shape)).to(ctx.dtype), None, None, None


class Dispatch:
    """Sends one layer's tokens to their experts, runs this rank's experts, and returns the results."""

    def __init__(
        self,
        layer: int,
        routing: Routing,
        names: Mapping[str, str],  # from each parameter's name in the model to its name in the experts' module
        buckets: Sequence[Bucket],
        boundaries: Boundaries,  # where each peer's range of experts starts, and where the last ends
        peers: Group,
        *,
        dtype: torch.dtype,  # of the experts' inputs and outputs
        recompute: Recompute,
        exact: bool,
    ) -> None:
        self._layer, self._routing, self._names, self._buckets = layer, routing, names, buckets
        self._stacks = {names[p.name]: w for b in buckets for p, w in zip(b.placements, b.weights, strict=True)}
        self._trained = {names[p.name] for bucket in buckets for p in bucket.placements if p.trainable}
        self._boundaries, self._peers, self._exact = boundaries, peers, exact
        self._selective = recompute == "selective"
        self._runs_again = bool(recompute) and not self._selective
        self._first = boundaries[peers.rank]
        self._adding = isinstance(buckets[0], OwnerBucket)  # whether gradients are added straight to the sums
        self._sources = range(peers.world) if self._adding else [buckets[0].group.rank]  # as ranks of the replica
        self._dtype = dtype
        self.reset(training=False)

    def reset(self, *, training: bool, shared: bool = False) -> None:
        """`shared` says that other ranks share this rank's microbatch, and so need it until the forward pass ends."""
        self._training, self._shared, self.refused = training, shared, False
        self._forward_due, self._backward_due = True, False
        self._kept: tuple[Route, GraphRunner | KernelRunner] | None = None
        self._accumulator: Accumulator | None = None
        self._valid_choices: tuple[Tensor, int] | None = None  # (valid choices, all choices)

    def visit(self, tokens: Tensor, chosen: Tensor, part: int = 0) -> Tensor:
        """Collective. The output of each chosen expert, as [tokens, choices, width].

        Under tensor parallelism, `part` says which share of the microbatch's tokens these are.
        """
        # With the anchor, backward reaches the experts even if the tokens need no gradient.
        anchor = torch.empty(0, device=tokens.device, requires_grad=self._training)
        # Keeps the bits: an expert's dropout is seeded by the rows' own microbatch, wherever the expert runs.
        seed = int(torch.randint(2**62, (), device="cpu")) + part
        return _Visit.apply(anchor, tokens, chosen, seed, self)

    def require_valid_choices(self) -> None:
        """Refuse a choice of an expert that does not exist. This is a host sync.

        If the forward pass makes no host sync, such a choice shows only as a NaN until this is called.
        """
        if self._valid_choices and download(self._valid_choices[0]) != self._valid_choices[1]:
            last = self._boundaries[-1] - 1
            raise InputError(f"the router of layer {self._layer} chose an expert outside 0 to {last}")

    def finish_forward(self) -> None:
        if self._forward_due:
            nothing = torch.empty(0, 0, device=self._peers.device)
            self._forward(nothing, nothing.new_empty(0, 1, dtype=torch.int64), 0)

    def begin_backward(self, accumulator: Accumulator) -> None:
        self._accumulator, self._forward_due, self._backward_due = accumulator, self._runs_again, True

    def finish_backward(self) -> None:
        self.finish_forward()
        if self._backward_due:
            self._backward(None)

    def _forward(self, tokens: Tensor, chosen: Tensor, seed: int) -> Tensor:
        if not self._forward_due:
            raise InputError(
                f"the experts of layer {self._layer} ran twice in one round. To compute them again in backward, "
                "shard with recompute=True"
            )
        keep = self._training and (self._backward_due or not self._runs_again)
        kernel = KernelRunner.of(self._routing, self._stacks, self._dtype)
        runner = kernel or GraphRunner(
            self._routing.expert, self._stacks, self._trained, self._layer, self._first, selective=self._selective
        )
        # A single rank keeps these tokens for backward, so it copies them: the model may change its own in place.
        tokens = tokens.to(self._dtype, copy=keep and self._peers.world == 1)
        route = Route(self._peers, self._boundaries, tokens, chosen, seed, exact=self._exact, indexed=bool(kernel))
        self._kept, self._forward_due = (route, runner) if keep else None, False
        # Keeps the bits: an idle rank runs its experts outside the model's autocast, so every rank does.
        with without_autocast(self._peers.device):
            results = route.send_back(runner.forward(route, keep))
        self._valid_choices = route.valid_choices, chosen.numel()
        if route.refused:  # Raising earlier would leave the other ranks waiting.
            if not self._shared:
                self.require_valid_choices()
            self.refused, results = True, tokens.new_zeros(chosen.numel(), tokens.shape[1])
        return results

    def _backward(self, d_out: Tensor | None) -> Tensor:
        assert self._kept and self._accumulator
        (route, runner), accumulator = self._kept, self._accumulator
        self._kept, self._backward_due = None, False
        trained = [bucket for bucket in self._buckets if bucket.trainable]
        if d_out is not None:
            accumulator.reached.update(p.name for bucket in trained for p in bucket.placements)
        arrived = route.send_to_experts(d_out)
        idle = {source for source, rank in enumerate(self._sources) if rank not in accumulator.active}
        gradients = {bucket: _gradient_stacks(bucket, accumulator) for bucket in trained}
        stacks = {self._names[p.name]: s for b in trained for p, s in zip(b.placements, gradients[b], strict=True)}
        # Keeps the bits: in the runner or after the exchange, each sum grows by one microbatch at a time, in order.
        with without_autocast(self._peers.device):
            results = runner.backward(route, arrived, stacks, adding=self._adding, idle=idle)
        if not self._adding:
            accumulator.finish()
        for bucket in trained:
            if isinstance(bucket, OwnerBucket):
                accumulator.sums.give_back(bucket, gradients[bucket])
            else:
                accumulator.exchange(bucket, cast(list[Tensor], gradients[bucket]))
        return route.send_back(results)


def _gradient_stacks(bucket: Bucket, accumulator: Accumulator) -> list[Tensor | IntegerSums]:
    """Collective. The sums to add to, or buffers for gradients that will be exchanged."""
    if isinstance(bucket, OwnerBucket):
        return accumulator.sums.borrow(bucket)
    return [bucket.transport.gradient_buffer(index) for index in range(len(bucket.weights))]
