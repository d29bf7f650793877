"""Running any expert's own Python code, with one small autograd graph for each group of rows."""

import functools
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ductile.kernels.state import IntegerSums
from ductile.nn.experts import Expert
from ductile.nn.projection import SharedWeights
from ductile.nn.seeds import seeded
from ductile.parallel.experts.route import ExpertRows, Route, by_expert
from ductile.parallel.recompute.recomputation import Recomputation

_ALIGNMENT_BYTES = 256


@dataclass(frozen=True, eq=False)
class _Graph:
    """What backward needs for one group. `inputs` has no memory until backward fills it from the tokens again."""

    inputs: Tensor
    output: GradientEdge


class GraphRunner:
    """Runs this rank's experts for one forward and its backward. `first` is the index of its first expert."""

    def __init__(
        self,
        expert: Expert,
        stacks: Mapping[str, Tensor],
        trained: Collection[str],
        layer: int,
        first: int,
        *,
        selective: bool,  # Keep only each group's matmul results, and recompute the rest in its backward.
    ) -> None:
        self._expert, self._stacks, self._trained, self._layer, self._first = expert, stacks, trained, layer, first
        self._selective = selective
        self._graphs: dict[ExpertRows, _Graph] = {}
        self._weights: dict[int, SharedWeights] = {}

    def forward(self, route: Route, keep: bool) -> Tensor:
        results = route.new_rows()
        for expert, groups in by_expert(route.groups):
            weights = self._weights_of(expert, keep)
            for group in groups:
                inputs = route.inputs(group)
                group.put(self._run(group, inputs, weights, keep), results)
                inputs.untyped_storage().resize_(0)
            weights.decoded.clear()
            if keep:
                self._weights[expert] = weights
        return results

    def backward(
        self,
        route: Route,
        d_results: Tensor,
        gradients: Mapping[str, Tensor | IntegerSums],
        *,
        adding: bool,
        idle: Collection[int],
    ) -> Tensor:
        """Return the rows' gradients, and write or add the weights' to `gradients`, leaving out `idle` sources."""
        d_rows = torch.empty_like(d_results)  # An idle rank's rows stay unset, and it drops them.
        groups = [group for group in route.groups if group.source not in idle or not route.exact]
        for stack in () if adding else gradients.values():
            assert isinstance(stack, Tensor)
            stack.zero_()
        for expert, its_groups in by_expert(groups):
            weights = {name: weight for name, weight in self._weights[expert].items() if weight.requires_grad}
            sums = self._weights[expert].sums
            sums.update((name, gradients[name][expert]) for name in weights)
            for group in its_groups:
                graph = self._graph_of(group, route, idle)
                d_inputs, *d_weights = torch.autograd.grad(
                    [graph.output], [graph.inputs, *weights.values()], [group.take(d_results)], allow_unused=True
                )
                group.put(torch.zeros_like(graph.inputs) if d_inputs is None else d_inputs, d_rows)
                for name, gradient in zip(weights, d_weights, strict=True):
                    # None means that the weight is unused, or that its matmul has already added it.
                    if gradient is not None:
                        sums[name].add_(gradient)
            sums.clear()
            self._weights[expert].decoded.clear()
        return d_rows

    def _run(self, group: ExpertRows, inputs: Tensor, weights: SharedWeights, keep: bool) -> Tensor:
        # Only `backward` uses this graph. The hooks hide it from activation checkpointing around the unit.
        with (
            torch.set_grad_enabled(keep),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
            seeded(inputs.device, group.seed, self._layer, self._first + group.expert),
        ):
            run = functools.partial(self._expert, weights, inputs.requires_grad_(keep))
            if keep and self._selective:
                output = Recomputation(f"an expert of layer {self._layer}", inputs.device, selective=True).run(run, run)
            else:
                output = run()
            if keep:
                self._graphs[group] = _Graph(inputs, get_gradient_edge(output))
        return output.detach()

    def _graph_of(self, group: ExpertRows, route: Route, idle: Collection[int]) -> _Graph:
        """Take a group's graph out of the runner, and refill its inputs."""
        inputs, dropped = route.inputs(group), [source in idle for source in group.slices]
        if any(dropped):  # A merged group holds an idle rank's rows. Drop them: zero times their NaN would be NaN.
            lengths = [part.stop - part.start for part in group.slices.values()]
            for rows in itertools.compress(inputs[: sum(lengths)].split(lengths), dropped):
                rows.zero_()
            self._run(group, inputs, self._weights[group.expert], keep=True)
        else:
            self._graphs[group].inputs.untyped_storage().resize_(inputs.nbytes).copy_(inputs.untyped_storage())
        return self._graphs.pop(group)

    def _weights_of(self, expert: int, tracked: bool) -> SharedWeights:
        weights = SharedWeights()
        for name, stack in self._stacks.items():
            weight = stack[expert]
            if weight.nbytes % _ALIGNMENT_BYTES:
                # Keeps the bits: otherwise the weight's alignment would depend on which expert is this rank's first.
                weight = weight.clone()
            weights[name] = weight.detach().requires_grad_(tracked and name in self._trained)
        return weights
