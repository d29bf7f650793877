"""Choosing which matrices of a model are quantised and which get adapters, and installing their new parameters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import nn

from ductile.errors import InputError
from ductile.files.dtypes import PRECISIONS
from ductile.internals import own_parameters
from ductile.models.matrices import Matrix, select, short_names
from ductile.nn.projection import Adapter, QuantFormat, projected_class, projections_of, trained_in_full
from ductile.nn.quant.awq import AWQ, AwqFormat
from ductile.nn.quant.nf4 import BLOCK, Nf4Format

MAX_RANK = 1 << 16
Quantize = Literal["nf4"] | Mapping[str, Literal["nf4"] | AWQ | None] | None

_PRECISION_NAMES: dict[Any, Any] = {dtype: name for name, dtype in PRECISIONS.items()}


@dataclass(frozen=True)
class Lora:
    """Low-rank adapters: each target computes base(x) + (alpha / rank) B A dropout(x), with B zero at first.

    Args:
        targets: `attention`, `mlp`, `experts`, `all`, or suffixes of module names. By default, attention and experts.
        rslora: Divide by the square root of the rank instead.
        dtype: The dtype that the adapters compute in. By default it is that of their base weight.
        adapter: A PEFT adapter's folder or Hub name to start from. It brings its own targets, rank and alpha.
        train: Suffixes of the names of modules that are trained in full beside the adapters.
    """

    rank: int = 8
    alpha: float = 16.0
    dropout: float = 0.0
    targets: Sequence[str] | None = None
    rslora: bool = False
    dtype: torch.dtype | None = None
    adapter: str | None = None
    train: Sequence[str] = ()

    def __post_init__(self) -> None:
        if type(self.rank) is not int or not 1 <= self.rank <= MAX_RANK:
            raise InputError(f"the LoRA rank must be an integer from 1 to {MAX_RANK:,}, not {self.rank!r}")
        if not 0 < self.alpha < math.inf:
            raise InputError(f"the LoRA alpha must be positive and finite, not {self.alpha}")
        if not 0 <= self.dropout < 1:
            raise InputError(f"the LoRA dropout must be at least 0 and below 1, not {self.dropout}")
        if self.dtype is not None and self.dtype not in _PRECISION_NAMES:
            raise InputError(f"the LoRA dtype must be fp32, bf16 or fp16, not {self.dtype}")
        if self.targets is not None and (self.adapter or not self.targets):
            raise InputError("a PEFT adapter brings its own targets" if self.adapter else "the LoRA targets are empty")

    def for_target(self, half: int | None) -> Adapter:
        return Adapter(self.rank, float(self.alpha), self.dropout, self.rslora, _PRECISION_NAMES.get(self.dtype), half)


@dataclass(frozen=True)
class Adaptation:
    """Each matrix's quantised format and adapters, by name. Checkpoints store it, so defaults may change later."""

    packings: dict[str, QuantFormat]
    adapters: dict[str, tuple[Adapter, ...]]
    modules: tuple[str, ...] = ()  # that are trained in full
    tokens: tuple[int, ...] = ()  # whose rows are trained in the embedding and the head, in ascending order


def choose_adapters(matrices: Mapping[str, Matrix], lora: Lora) -> dict[str, tuple[Adapter, ...]]:
    present = {matrix.group for matrix in matrices.values()}
    targets = lora.targets or [group for group in ("attention", "experts") if group in present] or ["all"]
    chosen: dict[str, set[int | None]] = {}
    for target in [targets] if isinstance(targets, str) else targets:
        for matrix, half in select(matrices, target, "lora.targets"):
            chosen.setdefault(matrix.name, set()).add(half)
    return {
        name: tuple(map(lora.for_target, [None] if None in halves else [half for half in (0, 1) if half in halves]))
        for name in matrices
        if (halves := chosen.get(name))
    }


def choose_kinds(matrices: Mapping[str, Matrix], quantize: Quantize) -> dict[str, Literal["nf4"] | AWQ]:
    """How to quantise each matrix, by name. Where targets overlap, the later one wins."""
    kinds = {}
    for target, kind in quantize.items() if isinstance(quantize, Mapping) else [("all", quantize)] if quantize else ():
        if not (kind is None or kind == "nf4" or isinstance(kind, AWQ)):
            raise InputError(f"quantize: {kind!r} is not supported. Weights can be quantised to nf4 while they load")
        found = select(matrices, target, "quantize")
        for matrix, half in found:
            if half is not None and not {(matrix, None), (matrix, 1 - half)} & set(found):
                raise InputError(f"quantize: {target} is half of {matrix.name}, which is one tensor and has one kind")
            if kind and matrix.tied and not matrix.group:
                raise InputError(f"quantize: {matrix.name} is tied to another weight, and cannot be packed")
            kinds[matrix.name] = None if matrix.tied else kind
    return {name: kind for name in matrices if (kind := kinds.get(name))}


def packing_for(matrix: Matrix, kind: Literal["nf4"] | AWQ) -> QuantFormat:
    projection = matrix.projection
    if not isinstance(kind, AWQ):
        straddling = math.prod(projection.experts) > 1 and projection.outputs * projection.inputs % BLOCK > 0
        return Nf4Format(transposed=projection.transposed, windows=straddling)
    if kind.scales.dtype not in _PRECISION_NAMES or kind.scales.ndim < 2 or not kind.scales.numel():
        raise InputError(f"{matrix.name}: AWQ scales must be a floating [groups, outputs] tensor")
    if projection.inputs % (groups := kind.scales.shape[-2]):
        raise InputError(f"{matrix.name}: {groups} AWQ groups do not divide its {projection.inputs} inputs")
    packing = AwqFormat(projection.inputs // groups, _PRECISION_NAMES[kind.scales.dtype])
    for part, (shape, dtype) in packing.shapes(matrix.name, projection.outputs, projection.inputs).items():
        tensor, shape = getattr(kind, part), (*projection.experts, *shape)
        if (tensor.dtype, tuple(tensor.shape)) != (dtype, shape):
            raise InputError(f"{matrix.name}: {part} must be {dtype} {shape}, not {tensor.dtype} {tuple(tensor.shape)}")
    return packing


def adapted_matrices(matrices: Mapping[str, Matrix], adaptation: Adaptation) -> list[Matrix]:
    """The matrices that the adaptation changes, with their new formats and adapters."""
    for name in sorted((adaptation.packings.keys() | adaptation.adapters.keys()) - matrices.keys()):
        raise InputError(f"the model has no matrix {name} to pack or to adapt")
    changed = []
    for name, matrix in matrices.items():
        packing, adapters = adaptation.packings.get(name), adaptation.adapters.get(name, ())
        if packing or adapters:
            changed.append(replace(matrix, projection=replace(matrix.projection, packing=packing, adapters=adapters)))
    return changed


def new_parameters(matrix: Matrix) -> dict[str, nn.Parameter]:
    """The matrix's quantised tensors and its LoRA A and B, on the meta device."""
    projection, made = matrix.projection, {}
    if projection.packing:
        parts = projection.packing.parts(projection.experts, projection.outputs, projection.inputs)
        for part, (shape, dtype) in parts.items():
            made[projection.words[part]] = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), False)
    for adapter in projection.adapters:
        dtype = PRECISIONS[adapter.dtype] if adapter.dtype else projection.dtype
        for name, shape in zip(projection.names_of(adapter), projection.shapes_of(adapter), strict=True):
            made[name] = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"))
    return made


def install(root: nn.Module, changes: Mapping[Matrix, Mapping[str, nn.Parameter]]) -> None:
    """Give each matrix its new parameters. If any is an adapter, all others are frozen."""
    if any(matrix.projection.adapters for matrix in changes):
        root.requires_grad_(False)
        for name in trained_in_full(root):
            root.get_parameter(name).requires_grad_()
    for matrix, parameters in changes.items():
        module, projection = matrix.module, matrix.projection
        vars(module)["projections"] = {**projections_of(module), projection.weight: projection}
        if projection.packing:
            del own_parameters(module)[projection.weight]
        own_parameters(module).update(parameters)
        if not projection.experts:
            linear: type = type(module)
            module.__class__ = projected_class(linear)


def describe(changed: Sequence[Matrix], unreachable: Sequence[str], modules: Sequence[str] = ()) -> list[str]:
    """A summary for the user: one line for each quantised format, one for the adapters and one for whole modules."""
    lines = [f"These experts can have no adapters, and stay floating: {', '.join(short_names(unreachable))}"] * bool(
        unreachable
    )
    for label in sorted({matrix.projection.packing.label for matrix in changed if matrix.projection.packing}):
        same = [m for m in changed if m.projection.packing and m.projection.packing.label == label]
        values = sum(math.prod(matrix.projection.shape) for matrix in same)
        lines.append(f"{label}: {values:,} weights in {', '.join(short_names(m.name for m in same))}")
    adapters = [(matrix, adapter) for matrix in changed for adapter in matrix.projection.adapters]
    values = sum(math.prod(shape) for matrix, adapter in adapters for shape in matrix.projection.shapes_of(adapter))
    ranks = " and ".join(map(str, sorted({adapter.rank for _, adapter in adapters})))
    names = short_names(m.name if a.half is None else m.full(m.projection.halves[a.half]) for m, a in adapters)
    lines.append(f"LoRA of rank {ranks}: {values:,} values on {', '.join(names)}")
    return lines + [f"Trained in full: {', '.join(short_names(modules))}"] * bool(modules)
