"""Merging LoRA adapters into their dequantised base weights, one matrix at a time."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ductile.checkpoint.manifest import Manifest
from ductile.layout.copy import Fill, copy_overlap
from ductile.layout.piece import Box, Shape, Span
from ductile.models.formats.quantize import box_of
from ductile.models.matrices import Matrix
from ductile.state.adapter_record import base_term, identity_of

_PART_ELEMENTS = 1 << 22


class Merged:
    """A `Fill` of merged weights under the base model's names, made from a `Fill` of the adapted model."""

    def __init__(self, matrices: Sequence[Matrix], weights: Fill) -> None:
        self._matrices = {matrix.full(matrix.projection.weight): matrix for matrix in matrices}
        self._weights = weights
        self._last: tuple[Matrix, Shape, Tensor] | None = None

    def __call__(self, name: str, span: Span, out: Tensor) -> None:
        if (matrix := self._matrices.get(name)) is None:
            self._weights(name, span, out)
            return
        shape = matrix.projection.shape
        for expert in itertools.product(*map(range, shape[:-2])):
            box = box_of(expert, (0, 0), shape[-2:])
            if any(box.intersect(wanted) for wanted in span.boxes):
                copy_overlap(Span.of(box), functools.partial(self._read, matrix, expert), span, out)

    def _read(self, matrix: Matrix, expert: Shape, offset: int, out: Tensor) -> None:
        if self._last is None or self._last[:2] != (matrix, expert):
            self._last = None
            self._last = matrix, expert, self._merge(matrix, expert).reshape(-1)
        out.copy_(self._last[2][offset : offset + len(out)])

    def _merge(self, matrix: Matrix, expert: Shape) -> Tensor:
        def slice_of(name: str) -> Tensor:
            shell = matrix.module.get_parameter(name)
            shape = tuple(shell.shape[len(expert) :])
            values = torch.empty(shape, dtype=torch.float32 if shell.is_floating_point() else shell.dtype, device="cpu")
            self._weights(matrix.full(name), Span.of(box_of(expert, (0,) * len(shape), shape)), values.view(-1))
            return values

        projection = matrix.projection
        base = {name: slice_of(name) for name in projection.words.values() or [projection.weight]}
        merged = projection.matrix(base, torch.float32)
        for adapter in projection.adapters:
            a, b = map(slice_of, projection.names_of(adapter))
            merged[projection.outputs_of(adapter)].addmm_(b, a, alpha=adapter.scale)
        return merged.T if projection.transposed else merged


def base_identity(manifest: Manifest, module: nn.Module, weights: Fill) -> str:
    """The hash of the frozen weights that the ranks compute as they load, here in one process and a few megabytes."""

    def parts(name: str, box: Box) -> Iterator[Tensor]:
        for offset in range(0, box.numel, _PART_ELEMENTS):
            span = Span.of(box).part(offset, _PART_ELEMENTS)
            weights(name, span, out := torch.empty(len(span), dtype=manifest.parameters[name].dtype, device="cpu"))
            yield out

    saved = module.state_dict(keep_vars=True)
    terms = [base_term(name, None, [b]) for name, b in module.named_buffers(remove_duplicate=False) if name in saved]
    for name, entry in manifest.parameters.items():
        if entry.trainable:
            continue
        if entry.layer is None:
            terms.append(base_term(name, None, parts(name, Box.whole(entry.shape))))
        else:
            origin, size = (0,) * len(entry.shape[1:]), entry.shape[1:]
            terms += [base_term(name, e, parts(name, box_of((e,), origin, size))) for e in range(entry.shape[0])]
    return identity_of(terms)
