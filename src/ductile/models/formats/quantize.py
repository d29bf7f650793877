"""Producing any span of a matrix's quantised data, so that each rank quantises only its own piece."""

import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ductile.errors import InputError
from ductile.layout.copy import Fill, copy_from_whole, copy_overlap
from ductile.layout.piece import Box, Shape, Span
from ductile.models.matrices import Matrix
from ductile.nn.quant.awq import AWQ
from ductile.nn.quant.nf4 import Nf4Format, block_scales, encode_blocks

Words = Callable[[str, Span, Tensor], None]
"""`words(part, span, out)` is a `Fill` for the parts of one quantised matrix, such as its codes and its scales."""

_READ_ELEMENTS = 1 << 21


def require_finite(name: str, values: Tensor) -> None:
    if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        raise InputError(f"{name} holds an infinity or a NaN, or a value too large for {values.dtype}")


def box_of(expert: Shape, start: Shape, size: Shape) -> Box:
    """A box inside one expert's slice of a stacked tensor. For a tensor without experts, `expert` is ()."""
    return Box((*expert, *start), (*(1 for _ in expert), *size))


def given_words(name: str, tensors: AWQ) -> Words:
    require_finite(f"{name}.scales", tensors.scales)
    return lambda part, span, out: copy_from_whole(getattr(tensors, part).contiguous().view(torch.int32), span, out)


class Quantiser:
    """Quantises a floating-point weight to NF4, one span at a time.

    Keeps the bits: blocks are cut from the whole tensor, not from a rank's piece, and are always encoded on the CPU.
    """

    def __init__(self, matrix: Matrix, weights: Fill) -> None:
        projection = self._projection = matrix.projection
        assert isinstance(projection.packing, Nf4Format)
        self._name, self._weights, self._block = matrix.full(projection.weight), weights, projection.packing.block
        self._numel = projection.outputs * projection.inputs
        self._blocks = projection.packing.blocks(projection.experts, self._numel)

    def __call__(self, part: str, span: Span, out: Tensor) -> None:
        experts = self._projection.experts
        if part == "offset":
            offsets = torch.arange(experts[0], device="cpu") * self._numel % self._block
            copy_from_whole(offsets.int()[:, None].view(torch.uint8), span, out)
            return
        width = self._block // 2 if part == "codes" else 4
        for expert in itertools.product(*map(range, experts)):
            read = functools.partial(self._read, part, width, sum(expert) * self._numel // self._block)
            copy_overlap(Span.of(box_of(expert, (0, 0), (self._blocks, width))), read, span, out)

    def _read(self, part: str, width: int, first: int, offset: int, out: Tensor) -> None:
        """Read the bytes of a part, from `offset` bytes after the block `first`. Past the tensor's end they are 0."""
        total = math.prod(self._projection.shape)
        for chunk in out.split(_READ_ELEMENTS // self._block * width):
            block, inside = divmod(offset, width)
            start = min((first + block) * self._block, total)
            values = self._values(start, min(start + -(-(inside + len(chunk)) // width) * self._block, total))
            require_finite(self._name, scales := block_scales(values, self._block))
            made = encode_blocks(values, scales, self._block) if part == "codes" else scales
            made = made.flatten().view(torch.uint8)[inside : inside + len(chunk)] if len(values) else chunk[:0]
            chunk[: len(made)], chunk[len(made) :] = made, 0
            offset += len(chunk)

    def _values(self, start: int, stop: int) -> Tensor:
        values, shape = torch.empty(stop - start, dtype=torch.float32, device="cpu"), self._projection.shape
        if start < stop:
            row = math.prod(shape[1:])  # The box is no larger than it must be, so that a reader can skip other experts.
            first, last = start // row, -(-stop // row)
            box = Box((first, *(0 for _ in shape[1:])), (last - first, *shape[1:]))
            self._weights(self._name, Span((box,), start - first * row, stop - first * row), values)
        return values
