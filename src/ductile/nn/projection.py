"""A linear projection whose weight may be quantised and may have LoRA adapters."""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ductile.internals import own_parameters
from ductile.kernels.nf4 import PackedNf4
from ductile.kernels.projection import Factors, Weight, project
from ductile.kernels.state import IntegerSums
from ductile.layout.piece import Shape
from ductile.layout.slices import Range
from ductile.nn.collectives import select_ranges
from ductile.nn.quant.awq import AwqFormat
from ductile.nn.quant.nf4 import Nf4Format
from ductile.nn.quant.scaled import ScaledFormat

QuantFormat = Nf4Format | AwqFormat | ScaledFormat

TRAINED_IN_FULL = "_ductile_trained_in_full"
"""A module with this attribute gets no adapter and is not frozen by LoRA. It is saved with the adapters."""
TOKEN_ROWS = "token_rows"
"""The parameter of a frozen embedding or head that holds the trained rows of some tokens."""
ROWS_OFF = "_ductile_rows_off"
"""While this attribute of such a module is true, it uses the rows of its frozen weight."""


@dataclass(frozen=True)
class Adapter:
    """Adds scale x B A dropout(x) to a projection's output, or to one half of it."""

    rank: int
    alpha: float
    dropout: float = 0.0
    rslora: bool = False
    dtype: Literal["fp32", "bf16", "fp16"] | None = None  # None means the dtype of the base weight
    half: int | None = None  # 0 for the gate and 1 for the up of a fused weight; None for the whole weight

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


class SharedWeights(dict[str, Tensor]):
    """One expert's weights, shared by consecutive matmuls. `decoded` caches the dequantised matrices until cleared."""

    def __init__(self) -> None:
        super().__init__()
        self.decoded: dict[tuple[str, torch.dtype], Tensor] = {}
        self.sums: dict[str, Tensor | IntegerSums] = {}  # in backward, what accumulates each weight's gradient


@dataclass(frozen=True)
class Projection:
    """How a module applies one of its weights. Names are those of the module's own parameters."""

    weight: str
    outputs: int
    inputs: int
    dtype: torch.dtype  # the floating-point dtype of the weight, even if it is quantised
    experts: Shape = ()  # (number of experts,) for stacked expert weights
    transposed: bool = False  # whether the floating-point weight is [inputs, outputs]
    bias: str | None = None
    halves: tuple[str, ...] = ()  # the names of the gate and up projections, if this weight fuses them
    interleaved: bool = False  # whether the outputs of the gate and the up alternate
    packing: QuantFormat | None = None  # the quantised format, if any
    adapters: tuple[Adapter, ...] = ()
    # Under tensor parallelism, the dim and the ranges of this rank's slice. Quantised data is all-gathered whole.
    part: tuple[int, tuple[Range, ...]] | None = None

    @property
    def shape(self) -> Shape:
        """The shape of the floating-point weight."""
        return (*self.experts, *((self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)))

    @functools.cached_property
    def words(self) -> dict[str, str]:
        """The name of the parameter that holds each part of the quantised weight, such as its codes or its scales."""
        parts = self.packing.parts(self.experts, self.outputs, self.inputs) if self.packing else {}
        return {part: f"{self.weight}_{part}" for part in parts}

    @functools.cached_property
    def base(self) -> "Projection":
        return replace(self, adapters=())

    def names_of(self, adapter: Adapter) -> tuple[str, str]:
        stem = f"{self.weight if adapter.half is None else self.halves[adapter.half]}_" if self.experts else ""
        return f"{stem}lora_A", f"{stem}lora_B"

    def shapes_of(self, adapter: Adapter) -> tuple[Shape, Shape]:
        outputs = self.outputs if adapter.half is None else self.outputs // 2
        return (*self.experts, adapter.rank, self.inputs), (*self.experts, outputs, adapter.rank)

    def outputs_of(self, adapter: Adapter) -> slice:
        if adapter.half is None:
            return slice(None)
        size = self.outputs // 2
        return (
            slice(adapter.half, None, 2) if self.interleaved else slice(adapter.half * size, (adapter.half + 1) * size)
        )

    def matrix(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        """The dequantised base weight as [outputs, inputs], with a leading dim if `weights` holds all experts."""
        if self.packing is None:
            return (weights[self.weight].mT if self.transposed else weights[self.weight]).to(dtype)
        decoded = weights.decoded if isinstance(weights, SharedWeights) else {}
        if (self.weight, dtype) not in decoded:
            words = {part: weights[name] for part, name in self.words.items()}
            decoded[self.weight, dtype] = self.packing.decode(words, self.outputs, self.inputs, dtype)
        return select_ranges(decoded[self.weight, dtype], *self.part) if self.part else decoded[self.weight, dtype]

    def packed(self, weights: Mapping[str, Tensor]) -> PackedNf4 | None:
        """The NF4 tensors, if the matmul kernels can read them without dequantising first."""
        if not isinstance(self.packing, Nf4Format) or self.part:
            return None
        words = {part: weights[name] for part, name in self.words.items()}
        return self.packing.for_matmul(words, self.outputs, self.inputs)

    def bound(self, weights: Mapping[str, Tensor], dtype: torch.dtype, training: bool, *, once: bool = False) -> Weight:
        """This projection together with its tensors, as the kernels take it, for inputs of `dtype`.

        `once` promises that an expert uses the weight nowhere else, so backward can accumulate its gradient in place.
        """
        kept = weights if isinstance(weights, SharedWeights) else dict(weights)  # a module's own table changes
        stored = [weights[name] for name in self.words.values() or [self.weight]]
        sums = None
        # Keeps the bits: gradients are accumulated from the weight's own dtype, so no cast may lie in between.
        if once and isinstance(kept, SharedWeights) and stored[0].dtype == dtype:
            sums = functools.partial(kept.sums.__getitem__, self.weight)
        return Weight(
            self.outputs,
            self.inputs,
            stored,
            functools.partial(self.matrix, kept, dtype),
            self.transposed,
            weights.get(self.bias) if self.bias else None,
            [self._factors(adapter, weights, training) for adapter in self.adapters],
            functools.partial(self.packed, kept),
            sums,
        )

    def __call__(self, weights: Mapping[str, Tensor], rows: Tensor, training: bool, *, once: bool = False) -> Tensor:
        return project(rows, self.bound(weights, rows.dtype, training, once=once))

    def _factors(self, adapter: Adapter, weights: Mapping[str, Tensor], training: bool) -> Factors:
        (a, b), outputs = self.names_of(adapter), None if adapter.half is None else self.outputs_of(adapter)
        return Factors(weights[a], weights[b], adapter.scale, adapter.dropout if training else 0.0, outputs)


class _ProjectedLinear(nn.Module):
    """A mixin for the class of a linear layer. The layer keeps its identity and its hooks, and `isinstance` holds."""

    projections: dict[str, Projection]

    def forward(self, x: Tensor) -> Tensor:
        projection, weights = self.projections["weight"], own_parameters(self)
        out = projection(weights, x.reshape(-1, projection.inputs), self.training)
        return out.view(*x.shape[:-1], projection.outputs)

    def __getattr__(self, name: str) -> Any:
        if name != "weight" or name in own_parameters(self):
            return super().__getattr__(name)
        # Some models read a layer's weight instead of calling the layer.
        projection, weights = self.projections[name], dict(self.named_parameters())
        if any(weights[part].is_meta for part in projection.words.values()):
            return torch.empty(projection.shape, dtype=projection.dtype, device="meta")
        matrix = projection.matrix(weights, projection.dtype)
        return matrix.T if projection.transposed else matrix


@functools.cache
def projected_class(linear: type) -> type[nn.Module]:
    return type(f"Adapted{linear.__name__}", (_ProjectedLinear, linear), {})


def projections_of(module: nn.Module) -> dict[str, Projection]:
    found = vars(module).get("projections")
    return found if isinstance(found, dict) and all(isinstance(p, Projection) for p in found.values()) else {}


def linear_projection(module: Any) -> Projection | None:
    """What a linear layer computes, with its adapters if it has any. None for any other module."""
    if isinstance(module, _ProjectedLinear):
        return module.projections["weight"]
    # Other subclasses of Linear compute something else, or are never called.
    if type(module) is not nn.Linear and type(module).__name__ not in ("Conv1D", "FalconLinear"):
        return None
    transposed, weight = not isinstance(module, nn.Linear), own_parameters(module).get("weight")
    if weight is None or weight.ndim != 2:
        return None
    outputs, inputs = weight.shape[::-1] if transposed else weight.shape
    return Projection("weight", outputs, inputs, weight.dtype, transposed=transposed, bias="bias")


def adapters_of(root: nn.Module) -> Iterator[tuple[str, Adapter]]:
    """Yields the parameter name of each LoRA A and B in the model, with its adapter."""
    for prefix, module in root.named_modules():
        for projection in projections_of(module).values():
            for adapter in projection.adapters:
                yield from ((f"{prefix}.{name}".lstrip("."), adapter) for name in projection.names_of(adapter))


@contextmanager
def without_adapters(root: nn.Module) -> Iterator[None]:
    """Let every projection compute its base matmul alone. The adapters' parameters stay where they are."""
    adapted = {module: found for module in root.modules() if (found := projections_of(module))}
    for module, projections in adapted.items():
        vars(module)["projections"] = {name: projection.base for name, projection in projections.items()}
    with_rows = [module for module in root.modules() if TOKEN_ROWS in own_parameters(module)]
    for module in with_rows:
        vars(module)[ROWS_OFF] = True
    try:
        yield
    finally:
        for module, projections in adapted.items():
            vars(module)["projections"] = projections
        for module in with_rows:
            vars(module)[ROWS_OFF] = False


def trained_in_full(root: nn.Module) -> list[str]:
    """Return the names of the parameters that are trained beside any adapters, such as a score head's."""
    marked = {id(p) for module in root.modules() if vars(module).get(TRAINED_IN_FULL) for p in module.parameters()}
    return [name for name, p in root.named_parameters() if id(p) in marked or name.endswith(f".{TOKEN_ROWS}")]
