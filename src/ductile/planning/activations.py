"""The activations that a layer saves for backward, in bytes per token."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ductile.internals import attention_implementation
from ductile.models.layers.attention_interface import NAMES
from ductile.models.layers.replace import use_our_kernels
from ductile.models.matrices import Matrix
from ductile.nn.experts import routing_of
from ductile.nn.projection import projections_of
from ductile.parallel.tensor.split import TensorSplit
from ductile.recipe.data_keys import Data


@dataclass
class SavedActivations:
    shared: int = 0  # replicated on every tensor-parallel rank
    divided: int = 0  # split among the tensor-parallel ranks
    routed: int = 0  # saved once for each expert that the token is routed to


class CpuActivations:
    """Counts the activations that transformers' own layer code saves."""

    def __init__(self, model: Any, matrices: list[Matrix], split: TensorSplit, dtype: torch.dtype, data: Data) -> None:
        self._matrices, self._split, self._size, self._data = matrices, split, dtype.itemsize, data
        self._config = model.config.get_text_config()
        self._hidden, self._heads = self._config.hidden_size, getattr(self._config, "num_attention_heads", 0) or 0

    def of(self, members: set[nn.Module]) -> SavedActivations:
        """Return the bytes per token that are saved by the layer made of these modules."""
        kept, matrices = SavedActivations(), [matrix for matrix in self._matrices if matrix.module in members]
        for matrix in matrices:
            kind = "routed" if matrix.projection.experts else self._kind(matrix.module)
            vars(kept)[kind] += self._values_around(matrix) * self._size
        if (streams := getattr(self._config, "hc_mult", 1)) > 1:  # Both hyper-connections save the streams.
            kept.shared += 2 * (streams + 1) * self._hidden * self._size
        self._add_norms(kept, members)
        self._add_scores(kept, matrices)
        return kept

    def _kind(self, module: nn.Module) -> str:
        return "divided" if module in self._split.styles else "shared"

    def _leads_to_residual(self, matrix: Matrix) -> bool:
        projection = matrix.projection
        last = (
            [*projections_of(matrix.module)][-1] == projection.weight if projection.experts else "q_" not in matrix.name
        )
        return projection.outputs == self._hidden and last

    def _values_around(self, matrix: Matrix) -> int:
        projection = matrix.projection
        if self._leads_to_residual(matrix):  # Its input is saved. A router's gradient needs expert outputs too.
            return projection.inputs + (self._hidden if projection.experts else 0)
        # An MLP saves its gate and up outputs and their activation. Attention saves its queries, keys and values.
        return projection.outputs if matrix.group == "attention" else projection.outputs * 3 // 2

    def _add_norms(self, kept: SavedActivations, members: set[nn.Module]) -> None:
        kept.shared += 2 * self._hidden * (4 + 2 * self._size)  # Each of two norms saves an fp32 copy and two outputs.

    def _add_scores(self, kept: SavedActivations, matrices: list[Matrix]) -> None:
        if attention_implementation(self._config) == "eager":
            kept.divided += self._heads * int(self._data.max_length) * (4 + self._size)


class GpuActivations(CpuActivations):
    """Counts the activations saved with Ductile's kernels. It installs them in `model`, to see what they replace."""

    def __init__(self, model: Any, matrices: list[Matrix], split: TensorSplit, dtype: torch.dtype, data: Data) -> None:
        super().__init__(model, matrices, split, dtype, data)
        use_our_kernels(model, torch.device("meta"), dtype, exact=True)
        self._parents = {child: parent for parent in model.modules() for child in parent.children()}

    def _values_around(self, matrix: Matrix) -> int:
        projection, last = matrix.projection, self._leads_to_residual(matrix)
        if (routing := routing_of(matrix.module)) and routing.gate:  # Backward recomputes the activation function.
            return projection.outputs
        if matrix.group == "mlp" and not last and _is_replaced(self._parents[matrix.module]):
            return projection.outputs  # The SwiGLU kernel saves only the gate and up outputs.
        return super()._values_around(matrix)

    def _add_norms(self, kept: SavedActivations, members: set[nn.Module]) -> None:
        kept.shared += 2 * self._hidden * self._size  # the inputs of the attention and of the MLP
        for parent in members:
            for name, norm in parent.named_children():
                if "norm" not in type(norm).__name__.lower() or (weight := getattr(norm, "weight", None)) is None:
                    continue
                # A per-head norm, such as q_norm, covers all the outputs of its projection.
                projection = getattr(parent, name.replace("norm", "proj"), None)
                width = getattr(projection, "out_features", len(weight))
                fused = _is_replaced(norm) or isinstance(norm, nn.LayerNorm)
                each = width * self._size + 4 * width // len(weight) if fused else width * (4 + self._size)
                vars(kept)[self._kind(projection) if projection else "shared"] += each

    def _add_scores(self, kept: SavedActivations, matrices: list[Matrix]) -> None:
        implementation, length = attention_implementation(self._config), int(self._data.max_length)
        if not any(matrix.group == "attention" for matrix in matrices):
            return
        if implementation in NAMES.values():
            kept.divided += 4 * self._heads
        elif implementation == "eager":
            super()._add_scores(kept, matrices)
        elif self._data.pack or (getattr(self._config, "sliding_window", None) or length + 1) <= length:
            kept.shared += length * self._size  # torch's attention saves a copy of the mask.


def _is_replaced(module: nn.Module) -> bool:
    return "forward" in vars(module)
