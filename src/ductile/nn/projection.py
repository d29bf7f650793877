"""A matrix product whose weight may be packed, and may have low-rank adapters beside it."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ductile.kernels.cpu.adapted import AdaptedProduct, Terms
from ductile.kernels.cpu.library import takes
from ductile.kernels.cpu.matrices import Matrix, Words
from ductile.kernels.cpu.products import is_ours
from ductile.layout.piece import Shape
from ductile.nn.awq import AwqFormat
from ductile.nn.nf4 import Nf4Format

Packing = Nf4Format | AwqFormat


@dataclass(frozen=True)
class Adapter:
    """Adds scale x B A dropout(x) to a projection's output, or to one half of it."""

    rank: int
    alpha: float
    dropout: float = 0.0
    rslora: bool = False
    dtype: Literal["fp32", "bf16", "fp16"] | None = None  # if it has its own
    half: int | None = None

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


class SharedWeights(dict[str, Tensor]):
    """One expert's weights for several products in a row. Each matrix is decoded once, until `decoded` is cleared."""

    def __init__(self) -> None:
        super().__init__()
        self.decoded: dict[tuple[str, torch.dtype], Tensor] = {}
        self.sums: dict[str, Tensor] = {}  # in backward, what each weight's gradient is going to be added to


@dataclass(frozen=True)
class Projection:
    """How a module applies one of its weights. Names are those of the module's own parameters."""

    weight: str
    outputs: int
    inputs: int
    dtype: torch.dtype  # of the floating weight, also once it is packed
    experts: Shape = ()  # the leading dim of a stack
    transposed: bool = False  # the floating weight is [inputs, outputs]
    bias: str | None = None
    halves: tuple[str, ...] = ()  # the names of a fused gate and up
    interleaved: bool = False  # their outputs alternate
    packing: Packing | None = None
    adapters: tuple[Adapter, ...] = ()
    part: tuple[int, int, int] | None = None  # a tensor rank's dim, start and length. Words are gathered whole

    @property
    def shape(self) -> Shape:
        """Of the floating weight."""
        return (*self.experts, *((self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)))

    @functools.cached_property
    def words(self) -> dict[str, str]:
        """The parameter that holds each part of the packing."""
        parts = self.packing.parts(self.experts, self.outputs, self.inputs) if self.packing else {}
        return {part: f"{self.weight}_{part}" for part in parts}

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
        """[outputs, inputs], without the adapters, from one expert's slice of each parameter."""
        if self.packing is None:
            return (weights[self.weight].T if self.transposed else weights[self.weight]).to(dtype)
        decoded = weights.decoded if isinstance(weights, SharedWeights) else {}
        if (self.weight, dtype) not in decoded:
            words = {part: weights[name] for part, name in self.words.items()}
            decoded[self.weight, dtype] = self.packing.decode(words, self.outputs, self.inputs, dtype)
        return decoded[self.weight, dtype].narrow(*self.part) if self.part else decoded[self.weight, dtype]

    def packed(self, weights: Mapping[str, Tensor]) -> Words | None:
        """The words, if our products can take them as they are."""
        if not isinstance(self.packing, Nf4Format) or self.part:
            return None
        words = {part: weights[name] for part, name in self.words.items()}
        return self.packing.for_products(words, self.outputs, self.inputs)

    def stack(self, stacks: Mapping[str, Tensor], training: bool) -> Matrix | None:
        """All of an owner's experts, if the experts' kernel can apply this projection."""
        adapter, *others = self.adapters or (None,)
        if self.bias in stacks or others or (adapter and (adapter.half is not None or (training and adapter.dropout))):
            return None
        factors = [stacks[name] for name in self.names_of(adapter)] if adapter else []
        floating = [*factors, *([] if self.packing else [stacks[self.weight]])]
        if any(tensor.dtype != torch.bfloat16 for tensor in floating):
            return None
        weight = self.packed(stacks) if self.packing else floating[-1].mT if self.transposed else floating[-1]
        if weight is None:
            return None
        return Matrix(weight, factors[0], factors[1], adapter.scale) if adapter else Matrix(weight)

    def stack_gradients(self, gradients: Mapping[str, Tensor]) -> list[Tensor | None]:
        """Those of the values, of A and of B."""
        factors = self.names_of(self.adapters[0]) if self.adapters else ("", "")
        return [gradients.get(name) for name in (self.weight, *factors)]

    def __call__(self, weights: Mapping[str, Tensor], rows: Tensor, training: bool, *, once: bool = False) -> Tensor:
        """`once` promises that an expert uses the weight nowhere else, so its gradient can go straight to its sums."""
        bias, adapters = weights.get(self.bias) if self.bias else None, self.adapters
        kept = weights if isinstance(weights, SharedWeights) else dict(weights)  # a module's own will change
        decode = functools.partial(self.matrix, kept, rows.dtype)
        base = [*(weights[name] for name in self.words.values() or [self.weight]), *([] if bias is None else [bias])]
        if rows.ndim == 2 and is_ours(rows) and all(takes(tensor, dtype=tensor.dtype) for tensor in base):
            factors, scale = [None, None], 1.0
            if adapters and adapters[0].half is None and not (training and adapters[0].dropout):
                found: list[Any] = [weights[name] for name in self.names_of(adapters[0])]
                if is_ours(*found):
                    factors, scale, adapters = found, adapters[0].scale, adapters[1:]
            # Keeps the bits: sums take a gradient in the weight's own dtype, so only if no cast lies in between.
            direct = once and not self.packing and weights[self.weight].dtype == rows.dtype
            sums = functools.partial(kept.sums.__getitem__, self.weight) if isinstance(kept, SharedWeights) else None
            terms = Terms(lambda: self.packed(kept) or decode(), scale, sums if direct else None, self.transposed)
            out = AdaptedProduct.apply(rows, None if self.packing else decode(), bias, *factors, terms)
        elif self.packing is None:
            out = F.linear(rows, decode(), bias)
        else:
            out = _PackedProduct.apply(rows, bias, decode)
        for adapter in adapters:
            a, b = (weights[name] for name in self.names_of(adapter))
            narrow = F.linear(F.dropout(rows.to(a.dtype), adapter.dropout, training), a)
            if adapter.half is None and a.dtype == out.dtype:
                out.addmm_(narrow, b.T, alpha=adapter.scale)
            else:
                out[:, self.outputs_of(adapter)].add_(F.linear(narrow, b), alpha=adapter.scale)
        return out


class _PackedProduct(torch.autograd.Function):
    """Decodes again in backward, so that no floating copy of the weight outlives a product."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, bias: Tensor | None, decode: Callable[[], Tensor]) -> Tensor:
        ctx.decode = decode
        return F.linear(rows, decode(), bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        for_rows, for_bias, _ = ctx.needs_input_grad
        return d_out @ ctx.decode().to(d_out.dtype) if for_rows else None, d_out.sum(dim=0) if for_bias else None, None


class _ProjectedLinear(nn.Module):
    """Mixed into the class of a linear layer, which so keeps its place, its hooks and its type."""

    projections: dict[str, Projection]

    def forward(self, x: Tensor) -> Tensor:
        projection, weights = self.projections["weight"], self._parameters
        out = projection(weights, x.reshape(-1, projection.inputs), self.training)  # type: ignore[arg-type]
        return out.view(*x.shape[:-1], projection.outputs)

    def __getattr__(self, name: str) -> Any:
        if name != "weight" or name in self._parameters:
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


def adapters_of(root: nn.Module) -> Iterator[tuple[str, Adapter]]:
    """Each A and each B, by its name in the model."""
    for prefix, module in root.named_modules():
        for projection in projections_of(module).values():
            for adapter in projection.adapters:
                yield from ((f"{prefix}.{name}".lstrip("."), adapter) for name in projection.names_of(adapter))
