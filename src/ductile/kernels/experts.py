"""The interface of kernels that run all of a rank's experts at once. An expert is two matmuls and an activation.

There is no plain form. If no kernel supports the experts, their own module runs, one group of rows at a time.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.choice import Operation
from ductile.kernels.projection import Weight
from ductile.kernels.state import IntegerSums

GradientBuffers = Mapping[Tensor, Tensor | IntegerSums]
"""For each trained weight, the buffer or the sums that its gradient goes to."""


@dataclass(frozen=True)
class Gate:
    """A gated activation: activation(gate) x (up + offset). The default is SwiGLU."""

    activation: Literal["silu", "gelu_tanh", "relu_squared"] = "silu"
    halves: Literal["apart", "interleaved"] | None = "apart"  # how gate and up are stored. None means no up
    alpha: float = 1.0  # SiLU is x sigmoid(alpha x)
    limit: float | None = None  # clamps the gate from above, and up from both sides
    limit_after: bool = False  # the gate is clamped after its activation, not before
    offset: float = 0.0

    def __call__(self, hidden: Tensor) -> Tensor:
        if self.halves is None:
            return self._activated(hidden)
        gate, up = hidden.chunk(2, dim=-1) if self.halves == "apart" else (hidden[..., ::2], hidden[..., 1::2])
        if self.limit is None:
            return self._activated(gate) * (up + self.offset)
        if self.limit_after:
            gate = self._activated(gate).clamp(max=self.limit)
        else:
            gate = self._activated(gate.clamp(max=self.limit))
        return gate * (up.clamp(-self.limit, self.limit) + self.offset)

    def _activated(self, x: Tensor) -> Tensor:
        if self.activation == "silu":
            return F.silu(x) if self.alpha == 1 else x * torch.sigmoid(x * self.alpha)
        return F.gelu(x, approximate="tanh") if self.activation == "gelu_tanh" else x.relu().square()


@dataclass(frozen=True, eq=False)
class ExpertStack:
    up: Weight
    gate: Gate
    down: Weight
    dtype: torch.dtype  # the dtype of the activations

    @property
    def device(self) -> torch.device:
        return self.up.stored[0].device


@dataclass(frozen=True, eq=False)
class ExpertGroups:
    """The rows that a rank's experts process, sorted by expert and then by source rank.

    A row is one token routed to one expert, and a group is all the rows from one source for one expert. The tensors are
    int64, on the rows' device. Rows after the last start chose no valid expert, and their results are NaN.
    """

    starts: Tensor  # [experts x sources + 1]: the first row of each group
    sources: int
    tokens: Tensor  # the index of each row's token
    places: Tensor  # the index of each row in the results and in their gradients
    seeds: Callable[[], Tensor]  # each row's dropout seed, which depends on its microbatch and not on the layout
    merged: bool = False  # with `exact` off, an expert's rows from all sources may share one matmul


class ExpertsKernel(Protocol):
    """A kernel instance, which serves one forward pass and its backward pass."""

    def forward(self, tokens: Tensor, groups: ExpertGroups) -> Tensor:
        """Return [rows, width]. Keeps the bits: a row's result does not depend on the other groups."""

    def backward(self, d_results: Tensor, gradients: GradientBuffers, *, adding: bool, idle: Collection[int]) -> Tensor:
        """Return the rows' gradients, and put each trained weight's gradient into its buffer in `gradients`.

        Sources in `idle` had no real microbatch, and are left out. If `adding`, the buffers are accumulated into. Keeps
        the bits: each source's gradient is rounded to its weight's dtype, as if it had been sent between ranks, and
        they are added in order. Without `adding` there is one source, and the buffers are overwritten.
        """


@Operation
def experts_kernel(experts: ExpertStack) -> ExpertsKernel | None:
    """A kernel for these experts, or None. Keeps the bits: the model and the device decide, never the layout."""
    return None


@Operation
def row_multiple(rows: Tensor) -> int:
    """The multiple that a group is padded to when no kernel runs it. oneDNN builds a 16-bit matmul for each shape."""
    return 16 if rows.is_cpu and rows.itemsize == 2 else 1
