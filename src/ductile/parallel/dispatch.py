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

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ductile.errors import InputError
from ductile.layout.owners import Boundaries
from ductile.nn.experts import Expert
from ductile.nn.projection import SharedWeights
from ductile.nn.seeds import seeded
from ductile.parallel.accumulator import Accumulator
from ductile.parallel.bucket import Bucket
from ductile.parallel.route import Route, Rows
from ductile.transport.group import Group

_ALIGNMENT_BYTES = 256


@dataclass(frozen=True, eq=False)
class _Graph:
    """What backward needs of one group. `inputs` has no memory until then, when it is filled from the tokens again."""

    inputs: Tensor
    output: GradientEdge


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
        return None, d_rows.view(d_out.shape).sum(dim=1).to(ctx.dtype), None, None, None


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
        self._route: Route | None = None
        self._graphs: dict[Rows, _Graph] = {}
        self._weights: dict[int, SharedWeights] = {}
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
        route = Route(self._peers, self._boundaries, self._layer, tokens.to(self._dtype), chosen, seed, self._exact)
        self._route, self._forward_owed = route if keep else None, False
        results = route.new_rows()
        for expert, groups in _by_expert(route.groups):
            weights = self._weights_of(expert, keep)
            for group in groups:
                inputs = route.inputs(group)
                group.put(self._run(group, inputs, weights, keep), results)
                inputs.untyped_storage().resize_(0)
            weights.decoded.clear()
            if keep:
                self._weights[expert] = weights
        return route.send_home(results)

    def _backward(self, d_out: Tensor | None) -> Tensor:
        route, accumulator = self._route, self._accumulator
        assert route and accumulator
        self._route, self._backward_owed = None, False
        trained = [bucket for bucket in self._buckets if bucket.trainable]
        if d_out is not None:
            accumulator.reached.update(p.name for bucket in trained for p in bucket.placements)
        arrived = route.send_out(d_out)
        results = torch.zeros_like(arrived)
        size = self._data_ranks.world
        wanted = [g for g in route.groups if self._rank_of(g.source) in accumulator.active or not self._exact]
        # An owner of one rank adds straight to its sums. One of several exchanges a gradient for each source, never
        # their sum. Keeps the bits: either way, each sum grows by one microbatch at a time, in order.
        for source in range(self._peers.world if self._exact and size > 1 else 1):
            stacks = {self._names[name]: s for b in trained for name, s in self._gradient_stacks(b, accumulator)}
            for expert, groups in _by_expert(g for g in wanted if size == 1 or g.source == source):
                weights = {name: weight for name, weight in self._weights[expert].items() if weight.requires_grad}
                sums = self._weights[expert].sums
                sums.update((name, stacks[name][expert]) for name in weights)
                for group in groups:
                    graph = self._graph_of(group, route, accumulator)
                    d_inputs, *d_weights = torch.autograd.grad(
                        [graph.output], [graph.inputs, *weights.values()], [group.take(arrived)], allow_unused=True
                    )
                    if d_inputs is not None:
                        group.put(d_inputs, results)
                    for name, gradient in zip(weights, d_weights, strict=True):
                        if gradient is not None:  # or it is unused, or its product has added it already
                            sums[name].add_(gradient)
                sums.clear()
                self._weights[expert].decoded.clear()
            if size > 1 and self._first < self._last:
                accumulator.finish()
                for bucket in trained:
                    gradients = [stacks[self._names[p.name]] for p in bucket.placements]
                    accumulator.exchange(bucket, gradients, range(source * size, (source + 1) * size))
        self._graphs, self._weights = {}, {}
        return route.send_home(results)

    def _run(self, group: Rows, inputs: Tensor, weights: SharedWeights, keep: bool) -> Tensor:
        # The graph is for `_backward` alone. The hooks hide it from a checkpoint around the unit.
        with (
            torch.set_grad_enabled(keep),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
            seeded(inputs.device, group.seed, self._layer, self._first + group.expert),
        ):
            output = self._expert(weights, inputs.requires_grad_(keep))
            if keep:
                self._graphs[group] = _Graph(inputs, get_gradient_edge(output))
        return output.detach()

    def _graph_of(self, group: Rows, route: Route, accumulator: Accumulator) -> _Graph:
        """With the values of its inputs. It is then forgotten."""
        inputs = route.inputs(group)
        idle = [self._rank_of(source) not in accumulator.active for source in group.slices]
        if any(idle):  # A merged group holds an idle rank's rows. Drop them: zero times their NaN would be NaN.
            lengths = [part.stop - part.start for part in group.slices.values()]
            for rows in itertools.compress(inputs[: sum(lengths)].split(lengths), idle):
                rows.zero_()
            self._run(group, inputs, self._weights[group.expert], keep=True)
        else:
            self._graphs[group].inputs.untyped_storage().resize_(inputs.nbytes).copy_(inputs.untyped_storage())
        return self._graphs.pop(group)

    def _rank_of(self, source: int) -> int:
        return source * self._data_ranks.world + self._data_ranks.rank

    def _weights_of(self, expert: int, tracked: bool) -> SharedWeights:
        weights = SharedWeights()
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


def _by_expert(groups: Iterable[Rows]) -> Iterator[tuple[int, Iterable[Rows]]]:
    """Each expert's groups, in the order of their sources."""
    return itertools.groupby(sorted(groups, key=lambda group: group.expert), lambda group: group.expert)
