"""The activations that a layer holds, in bytes per token."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ductile.internals import attention_implementation
from ductile.models.configs import setting
from ductile.models.layers.attention_interface import NAMES
from ductile.models.matrices import Matrix
from ductile.nn.experts import routing_of
from ductile.nn.projection import projections_of
from ductile.parallel.tensor.split import GATHERED, TensorSplit
from ductile.recipe.data_keys import Data


@dataclass(frozen=True)
class PerToken:
    shared: float = 0  # replicated on every tensor-parallel rank
    divided: float = 0  # split among the tensor-parallel ranks
    routed: float = 0  # once for each expert that the token is routed to

    def __add__(self, other: "PerToken") -> "PerToken":
        return PerToken(self.shared + other.shared, self.divided + other.divided, self.routed + other.routed)


@dataclass(frozen=True)
class LayerActivations:
    saved: PerToken = PerToken()  # for backward, without recompute
    scores: PerToken = PerToken()  # saved as well, for each key of the row, unless a kernel computes the attention
    selected: PerToken = PerToken()  # kept by selective recompute, besides the layer's input
    gradients: PerToken = PerToken()  # the most that its backward adds to what is saved
    attended: PerToken = PerToken()  # its attention's output, which context ranks save by heads and again by tokens
    heads: float = 0  # the queries, keys, values and outputs of its attention, which context ranks exchange


class CpuActivations:
    """Counts the activations that transformers' own layer code saves."""

    def __init__(self, model: Any, matrices: list[Matrix], split: TensorSplit, dtype: torch.dtype, data: Data) -> None:
        self._matrices, self._split, self._size, self._data = matrices, split, dtype.itemsize, data
        self._config = model.config.get_text_config()
        self._hidden, self._heads = self._config.hidden_size, setting(self._config, "num_attention_heads")

    def of(self, members: set[nn.Module]) -> LayerActivations:
        """Return the activations of the layer that is made of these modules."""
        matrices = [matrix for matrix in self._matrices if matrix.module in members]
        saved = _total(self._values(matrix, self._values_around(matrix)) for matrix in matrices)
        if (streams := getattr(self._config, "hc_mult", 1)) > 1:  # Both hyper-connections save the streams.
            saved += PerToken(2 * (streams + 1) * self._hidden * self._size)
        attention = [matrix for matrix in matrices if matrix.group == "attention"]
        heads = sum(m.projection.inputs if self._leads_to_residual(m) else m.projection.outputs for m in attention)
        return LayerActivations(
            saved + self._norms(members, matrices),
            self._scores() if attention or not any(matrix.group for matrix in matrices) else PerToken(),
            self._selected(members, matrices),
            self._gradients(matrices),
            _total(self._values(m, m.projection.inputs) for m in attention if self._leads_to_residual(m)),
            heads * self._size,
        )

    def _values(self, matrix: Matrix, count: float) -> PerToken:
        """That many values for each token, on the side of the matrix that faces away from the residual."""
        if matrix.projection.experts:
            return PerToken(routed=count * self._size)
        return self._split_like(matrix.module, count * self._size)

    def _split_like(self, module: nn.Module | None, size: float) -> PerToken:
        sliced = module is not None and self._split.styles.get(module, GATHERED) != GATHERED
        return PerToken(divided=size) if sliced else PerToken(size)

    def _leads_to_residual(self, matrix: Matrix) -> bool:
        projection = matrix.projection
        last = (
            [*projections_of(matrix.module)][-1] == projection.weight if projection.experts else "q_" not in matrix.name
        )
        return projection.outputs == self._hidden and last

    def _values_around(self, matrix: Matrix) -> float:
        projection = matrix.projection
        if self._leads_to_residual(matrix):  # Its input is saved. A router's gradient needs expert outputs too.
            return projection.inputs + (self._hidden if projection.experts else 0)
        # An MLP saves its gate and up outputs and their activation. Attention saves its queries, keys and values.
        return projection.outputs if matrix.group == "attention" else projection.outputs * 3 // 2

    def _selected(self, members: set[nn.Module], matrices: list[Matrix]) -> PerToken:
        """The outputs of the matmuls and of the attention. The feed-forward's is needed only by a norm after it."""
        norms = sum(_is_norm(module) and module.get_parameter("weight").shape == (self._hidden,) for module in members)
        selected = PerToken()
        for matrix in matrices:
            projection, attends = matrix.projection, matrix.group == "attention"
            if projection.experts or not self._leads_to_residual(matrix):
                selected += self._values(matrix, projection.outputs)
            elif attends or norms > 2:
                selected += PerToken(self._hidden * self._size) + self._values(matrix, projection.inputs * attends)
        return selected

    def _gradients(self, matrices: list[Matrix]) -> PerToken:
        """Backward is at its widest where it has the gradients of a feed-forward's gate and up outputs."""
        last = [matrix for matrix in matrices if matrix.group != "attention" and self._leads_to_residual(matrix)]
        widest = max(last, key=lambda matrix: (bool(matrix.projection.experts), matrix.projection.inputs), default=None)
        residual = PerToken(self._hidden * self._size)
        return residual + self._values(widest, 2 * widest.projection.inputs) if widest else residual

    def _norms(self, members: set[nn.Module], matrices: list[Matrix]) -> PerToken:
        return PerToken(2 * self._hidden * (4 + 2 * self._size))  # Each of two saves an fp32 copy and two outputs.

    def _scores(self) -> PerToken:
        eager = attention_implementation(self._config) == "eager"
        return PerToken(divided=self._heads * (4 + self._size) * eager)


class GpuActivations(CpuActivations):
    """Counts the activations saved by a model in which Ductile's kernels have been installed."""

    def __init__(self, model: Any, matrices: list[Matrix], split: TensorSplit, dtype: torch.dtype, data: Data) -> None:
        super().__init__(model, matrices, split, dtype, data)
        self._parents = {child: parent for parent in model.modules() for child in parent.children()}

    def _values_around(self, matrix: Matrix) -> float:
        projection, last = matrix.projection, self._leads_to_residual(matrix)
        if (routing := routing_of(matrix.module)) and routing.gate:  # Backward recomputes the activation function.
            return projection.outputs
        adapters = adapted.adapters if (adapted := projections_of(matrix.module).get(projection.weight)) else ()
        own = sum(a.rank + projection.inputs * bool(a.dropout) / self._size for a in adapters)
        own += projection.inputs * any(a.dropout for a in adapters) * (not last)
        if matrix.group == "mlp" and last and not _is_trained(matrix):
            return 0
        if matrix.group == "mlp" and not last and _is_replaced(self._parents[matrix.module]):
            return own + projection.outputs  # The SwiGLU kernel saves only the gate and up outputs.
        return own + super()._values_around(matrix)

    def _norms(self, members: set[nn.Module], matrices: list[Matrix]) -> PerToken:
        """With the norms' outputs, which a matrix saves only if it is trained, and experts always do."""
        saving = {m.group == "attention" for m in matrices if _is_trained(m) or m.projection.experts}
        saved = PerToken(len(saving) * self._hidden * self._size, 4 * self._heads)
        for parent in members:
            for name, norm in parent.named_children():
                if not _is_norm(norm):
                    continue
                weight = norm.get_parameter("weight")
                # A per-head norm, such as q_norm, covers all the outputs of its projection.
                projection = getattr(parent, name.replace("norm", "proj"), None)
                width = getattr(projection, "out_features", len(weight))
                fused = _is_replaced(norm) or isinstance(norm, nn.LayerNorm)
                each = width * self._size + 4 * width // len(weight) if fused else width * (4 + self._size)
                saved += self._split_like(projection, each)
        return saved

    def _scores(self) -> PerToken:
        implementation, length = attention_implementation(self._config), int(self._data.max_length)
        if implementation in (*NAMES.values(), "eager"):
            return super()._scores()
        masked = self._data.pack or (setting(self._config, "sliding_window") or length + 1) <= length
        return PerToken(self._size * masked)  # torch's attention saves a copy of the mask.


def _total(parts: Iterable[PerToken]) -> PerToken:
    return sum(parts, PerToken())


def _is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower() and isinstance(getattr(module, "weight", None), nn.Parameter)


def _is_trained(matrix: Matrix) -> bool:
    return any(parameter.requires_grad for parameter in matrix.module.parameters())


def _is_replaced(module: nn.Module) -> bool:
    return "forward" in vars(module)
