"""The arithmetic that a model needs, in FLOPs."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ductile.data.rows import Row
from ductile.models.configs import CHOICES, layer_configs, setting
from ductile.models.matrices import Matrix, find_matrices


@dataclass(frozen=True)
class AttentionCost:
    pair: float  # for each pair of a query and a key that it attends to
    window: int | None  # None for full attention


@dataclass(frozen=True)
class Cost:
    """The FLOPs of a forward and a backward pass. Activation checkpointing, adapters and padding do not count."""

    token: float  # for each token, in the matmuls with weights
    attention: tuple[AttentionCost, ...]  # of each attention layer
    forward: float = 0.0  # the part of `token` that is in the forward pass
    frozen: "Cost | None" = None  # of a second model, which runs only forward

    def with_forward_of(self, other: "Cost") -> "Cost":
        return replace(self, frozen=other.forward_only())

    def forward_only(self) -> "Cost":
        return Cost(self.forward, tuple(AttentionCost(layer.pair / 3, layer.window) for layer in self.attention))

    def of(self, rows: Sequence[Row]) -> float:
        return self.of_documents([length for row in rows for length in row.documents or (len(row),)])

    def of_documents(self, lengths: Sequence[int]) -> float:
        attention = sum(layer.pair * _pairs(n, layer.window or n) for n in lengths for layer in self.attention)
        return self.token * sum(lengths) + attention + (self.frozen.of_documents(lengths) if self.frozen else 0)


def _pairs(length: int, window: int) -> int:
    """How many query-key pairs causal attention has in one document."""
    seen = min(length, window)
    return seen * (seen + 1) // 2 + (length - seen) * seen


def cost_of(module: Any, *, adapted: bool = False) -> Cost:
    """Return the cost of a model that has no adapters yet. If it is going to be `adapted`, all its weights are frozen.

    Each weight that is active for a token costs 6 FLOPs, or 4 if it is frozen and so gets no gradient.
    """
    config = module.config.get_text_config()
    trained = {name for name, p in module.named_parameters(remove_duplicate=False) if p.requires_grad and not adapted}
    choices = setting(config, *CHOICES) or 1
    active: dict[str, float] = {
        f"{path}.{name}": weight.numel()
        for path, member in module.named_modules()
        for name, weight in member.named_parameters(recurse=False)
        if weight.ndim == 2 and "Router" in type(member).__name__
    }
    for matrix in find_matrices(module).values():
        shape = matrix.projection
        active[matrix.full(shape.weight)] = shape.outputs * shape.inputs * _uses(matrix, module, choices)
    token = sum(weights * (6 if name in trained else 4) for name, weights in active.items())
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * setting(config, "num_hidden_layers")
    layers = zip(kinds, itertools.cycle(layer_configs(config)))
    attention = (_attention(kind, layer) for kind, layer in layers if "attention" in kind and "linear" not in kind)
    return Cost(token, tuple(attention), 2 * sum(active.values()))


def _attention(kind: str, config: Any) -> AttentionCost:
    heads = setting(config, "num_attention_heads")
    key = setting(config, "qk_head_dim", "head_dim") or setting(config, "hidden_size") // max(heads, 1)
    window = setting(config, "sliding_window") if kind == "sliding_attention" else 0
    return AttentionCost(6 * heads * (key + (setting(config, "v_head_dim") or key)), window or None)


def _uses(matrix: Matrix, module: Any, choices: int) -> float:
    """How many times a token is multiplied by a matrix of this shape in this projection, on average."""
    if matrix.projection.experts:
        return choices
    listed = re.match(r"(.*\.experts)\.\d+\.", matrix.path)
    return choices / len(module.get_submodule(listed[1])) if listed else 1
