"""Running all of a rank's experts at once. Each is two projections with a gate between them.

There is no plain form here. Where no kernel takes them, experts run their own code, one group of rows at a time.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.choice import Operation
from ductile.kernels.projection import Weight


@dataclass(frozen=True)
class Gate:
    """activation(gate) x (up + offset). The default is SwiGLU."""

    activation: Literal["silu", "gelu_tanh", "relu_squared"] = "silu"
    halves: Literal["apart", "interleaved"] | None = "apart"  # None: there is no up, only the activation
    alpha: float = 1.0  # SiLU is x sigmoid(alpha x)
    limit: float | None = None  # of the gate from above, and of the up from both sides
    limit_after: bool = False  # the gate is limited after its activation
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
    dtype: torch.dtype  # of the rows

    @property
    def device(self) -> torch.device:
        return self.up.stored[0].device


@dataclass(frozen=True, eq=False)
class ExpertGroups:
    """The rows that a rank runs, sorted by expert and then by source. A group is one source's rows for one expert.

    The tensors are int64, on the rows' device. Rows after the last start chose no expert, and their results are NaN.
    """

    starts: Tensor  # [experts x sources + 1]
    sources: int
    tokens: Tensor  # each row's token
    places: Tensor  # where each row lies among the results and their gradients
    seeds: Callable[[], Tensor]  # one for each row's dropout, which follows from its microbatch and not from the layout
    merged: bool = False  # the run is not exact, so an expert's sources may share one product


class ExpertsKernel(Protocol):
    """For one forward and its backward."""

    def forward(self, tokens: Tensor, groups: ExpertGroups) -> Tensor:
        """[rows, width]. Keeps the bits: a row's result does not depend on what other groups there are."""

    def backward(
        self, d_results: Tensor, gradients: Mapping[Tensor, Tensor], *, adding: bool, idle: Collection[int]
    ) -> Tensor:
        """Gives the rows' gradients. `gradients` has a tensor for each trained one, which leaves out `idle` sources.

        If `adding`, those are sums. Keeps the bits: each source's gradient is rounded to its weight's dtype, as if it
        had travelled, and they are added in order. Otherwise the only source's gradients are written there.
        """


@Operation
def experts_kernel(experts: ExpertStack) -> ExpertsKernel | None:
    """Keeps the bits: whether there is one follows from the model and the device, never from the layout."""
    return None


@Operation
def row_multiple(rows: Tensor) -> int:
    """What to pad a group to, when experts run their own code. A CPU builds a new 16-bit kernel for each shape."""
    return 16 if rows.is_cpu and rows.itemsize == 2 else 1
