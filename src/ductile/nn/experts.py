"""The experts of a mixture-of-experts layer, with their weights stacked, and the routing of tokens to them."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ductile.kernels.experts import ExpertStack, Gate
from ductile.kernels.layers import combine
from ductile.nn.projection import projections_of

Expert = Callable[[Mapping[str, Tensor], Tensor], Tensor]
"""`expert(weights, rows)` applies one expert, given its slice of each parameter by name, to [rows, width]."""


class Routing:
    """Sends tokens to a module's experts and combines the results. `shard` finds it as the module's `routing`."""

    def __init__(self, module: nn.Module, expert: Expert) -> None:
        self.module, self.expert = module, expert
        self.gate: Gate | None = None  # set if an expert is known to be two projections with this gate between them
        self.visit: Callable[[Tensor, Tensor], Tensor] = self._visit_here  # sharding replaces this

    def __call__(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        # Keeps the bits: a token's experts are added in the order of its choices, wherever they ran.
        return combine(self.visit(tokens, chosen), weights, tokens.dtype)

    def stack(self, stacks: Mapping[str, Tensor], dtype: torch.dtype) -> ExpertStack | None:
        """The experts' weights as the grouped matmul kernels take them, or None if the gate is not known."""
        if self.gate is None:
            return None
        up, down = (p.bound(stacks, dtype, self.module.training) for p in projections_of(self.module).values())
        return ExpertStack(up, self.gate, down, dtype)

    def _visit_here(self, tokens: Tensor, chosen: Tensor) -> Tensor:
        """[tokens, choices, width]: the output of each chosen expert."""
        stacks = {name: stack.unbind() for name, stack in self.module.named_parameters()}
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(next(iter(stacks.values())))).tolist()
        groups = tokens.index_select(0, order // chosen.shape[1]).split(counts)
        outputs = [self.expert({name: s[e] for name, s in stacks.items()}, rows) for e, rows in enumerate(groups)]
        return torch.cat(outputs).index_select(0, order.argsort()).view(*chosen.shape, tokens.shape[1])


class Experts(nn.Module):
    """The base of your own experts. Give every parameter the experts as its first dim, and implement `expert`.

    It works in a single process, and under `shard` it supports expert parallelism.
    """

    matrices: tuple[str, ...] = ()
    """The [experts, out, in] parameters that `expert` uses only through `project`, for quantisation and LoRA."""

    def __init__(self) -> None:
        super().__init__()
        self.routing = Routing(self, self.expert)

    def expert(self, weights: Mapping[str, Tensor], rows: Tensor) -> Tensor:
        """Apply one expert to [rows, width], keeping the shape. Each row's result must depend on that row alone."""
        raise NotImplementedError

    def project(self, weights: Mapping[str, Tensor], name: str, rows: Tensor) -> Tensor:
        """`F.linear(rows, weights[name])`, also if that matrix is quantised or has an adapter."""
        projection = projections_of(self).get(name)
        return projection(weights, rows, self.training) if projection else F.linear(rows, weights[name])

    def forward(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`tokens` is [tokens, width]. The router's `chosen` experts and their `weights` are [tokens, choices]."""
        return self.routing(tokens, chosen, weights)


def routing_of(module: nn.Module) -> Routing | None:
    routing = vars(module).get("routing")
    return routing if isinstance(routing, Routing) else None


def balance_term(probabilities: Tensor, counts: Tensor, tokens: int | None = None) -> Tensor:
    """The load-balancing loss: E x the sum over experts of (count / tokens) x (mean probability).

    `probabilities` is [tokens, E], and `counts` says how often those tokens chose each expert. A perfectly even top-k
    router gives k. If both have a leading dim of layers, the result has a term for each layer.
    If `counts` covers more tokens than `probabilities` does, `tokens` is their number, and the result is a partial sum.
    """
    tokens, experts = probabilities.shape[-2] if tokens is None else tokens, probabilities.shape[-1]
    return experts * (probabilities.sum(dim=-2) * counts).sum(dim=-1) / max(tokens, 1) ** 2


def bias_step(counts: Tensor) -> Tensor:
    """1 for an expert with less than the mean of these integer counts, -1 for one with more, else 0."""
    return (counts.sum() - counts * len(counts)).sign()
