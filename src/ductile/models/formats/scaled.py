"""Reading any range of a weight that is stored in FP8, MXFP4 or INT4, as its bytes or decoded, in small buffers."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ductile.errors import InputError
from ductile.files.reader import TensorFile
from ductile.layout.copy import copy_overlap
from ductile.layout.piece import Box, Shape, Span
from ductile.models.formats.quantize import Words, box_of, require_finite
from ductile.nn.projection import Projection
from ductile.nn.quant.scaled import ScaledFormat

_TILE_ELEMENTS = 1 << 19
_READ_BYTES = 1 << 20
_FIRST_NOT_FINITE = {"e4m3": 0x7F, "e5m2": 0x7C}  # of an FP8 code without its sign


@dataclass(frozen=True, eq=False)
class ScaledTensor:
    """A matrix in the files, or a stack of them. Rows and columns are those of the stored codes."""

    files: Mapping[str, TensorFile]
    keys: Mapping[str, str]  # the stored tensor that holds each part
    packing: ScaledFormat
    experts: Shape
    rows: int
    columns: int
    transposed: bool = False  # whether the floating-point tensor is [columns, rows]

    @property
    def shape(self) -> Shape:
        """The shape of the floating-point tensor."""
        return (*self.experts, *((self.columns, self.rows) if self.transposed else (self.rows, self.columns)))

    def part_shape(self, part: str) -> Shape:
        """The shape of a part of one matrix, in bytes."""
        return self.packing.parts((), self.rows, self.columns)[part][0]

    def read(self, offset: int, out: Tensor) -> None:
        """Fill the flat `out` with the decoded elements from `offset` on.

        Keeps the bits: each value is one fp32 product, rounded once, so it does not matter where a range is cut.
        """
        wanted = Span((Box.whole(self.shape),), offset, offset + len(out))
        for expert, rows, columns in self._tiles(offset, offset + len(out)):
            values, start = self._decode(expert, rows, columns), (rows.start, columns.start)
            require_finite(f"{self.keys['codes']} times its scale", values)
            values, start = (values.T, start[::-1]) if self.transposed else (values, start)
            box = box_of((expert,) if self.experts else (), start, tuple(values.shape))
            copy_overlap(Span.of(box), values.flatten(), wanted, out)

    def read_part(self, part: str, offset: int, out: Tensor) -> None:
        """Fill the flat `out` with a part's bytes from `offset` on, in the layout of `packing`."""
        read = {"codes": self._codes, "scales": self._scales, "zeros": self._zeros}[part]
        for start in range(0, len(out), _READ_BYTES):
            count = min(_READ_BYTES, len(out) - start)
            out[start : start + count] = read(offset + start, count)

    def _tiles(self, start: int, stop: int) -> Iterator[tuple[int, range, range]]:
        """The matrix, the rows and the columns of each small rectangle that holds some of these elements."""
        size, line, width = self.rows * self.columns, self.shape[-1], self.packing.block[1]
        for expert in range(start // size, -(-stop // size) if start < stop else 0):
            first, last = max(start - expert * size, 0) // line, -(-min(stop - expert * size, size) // line)
            rows, columns = range(first, last), range(self.columns)
            if self.transposed:  # A tile starts on a byte, and on a block unless a row has only one.
                edge = math.lcm(self.packing.codes_per_byte, width if width < self.columns else 1)
                rows, columns = range(self.rows), range(first - first % edge, last)
            step = max(1, _TILE_ELEMENTS // self.columns)
            yield from ((expert, rows[at : at + step], columns) for at in range(0, len(rows), step))

    def _decode(self, expert: int, rows: range, columns: range) -> Tensor:
        packing, (height, width) = self.packing, self.packing.block
        left, right = columns.start // width, -(-columns.stop // width)
        block_of_row = torch.arange(rows.start, rows.stop, device="cpu") // height - rows.start // height

        def lines(part: str, first: int, last: int) -> Tensor:
            count, length = self.part_shape(part)
            out = torch.empty(last - first, length, dtype=torch.uint8, device="cpu")
            self.read_part(part, (expert * count + first) * length, out.view(-1))
            return out

        def for_each_row(part: str, size: int) -> Tensor:
            by_block = lines(part, rows.start // height, -(-rows.stop // height))
            return by_block[:, left * size : right * size].index_select(0, block_of_row)

        per_byte = packing.codes_per_byte
        codes = lines("codes", rows.start, rows.stop)[:, columns.start // per_byte : -(-columns.stop // per_byte)]
        words = {"codes": codes, "scales": for_each_row("scales", packing.scale_bytes)}
        if packing.zeros:
            words["zeros"] = for_each_row("zeros", 1)
        return replace(packing, block=(1, width)).decode(words, len(rows), len(columns), torch.float32)

    def _bytes(self, part: str, offset: int, count: int) -> Tensor:
        key, out = self.keys[part], torch.empty(count, dtype=torch.uint8, device="cpu")
        self.files[key].read_bytes(key, offset, out)
        return out

    def _codes(self, offset: int, count: int) -> Tensor:
        codes = self._bytes("codes", offset, count)
        if (limit := _FIRST_NOT_FINITE.get(self.packing.element)) and int((codes & 0x7F).max()) >= limit:
            raise InputError(f"{self.keys['codes']} holds an infinity or a NaN")
        return codes

    def _scales(self, offset: int, count: int) -> Tensor:
        key, size = self.keys["scales"], self.packing.scale_bytes
        first, last = offset // size, -(-(offset + count) // size)
        if self.files[key].header.entries[key].spec.nbytes == size:  # All experts may share one scale.
            scales = self._bytes("scales", 0, size).repeat(last - first)
        else:
            scales = self._bytes("scales", first * size, (last - first) * size)
        require_finite(key, self.packing.scale_values(scales))
        return scales[offset % size :][:count]

    def _zeros(self, offset: int, count: int) -> Tensor:
        """In the files, an int32 holds the zero points of eight consecutive rows, the first in its lowest nibble."""
        rows, across = self.part_shape("zeros")
        lines = torch.arange(offset // across, -(-(offset + count) // across), device="cpu")
        row = lines % rows
        word_rows = lines // rows * -(-rows // 8) + row // 8
        first, last = int(word_rows[0]), int(word_rows[-1]) + 1
        words = self._bytes("zeros", first * across * 4, (last - first) * across * 4).view(torch.int32).view(-1, across)
        zeros = (words.index_select(0, word_rows - first) >> (row[:, None] % 8 * 4).int()) & 15
        return zeros.to(torch.uint8).flatten()[offset % across :][:count]


def assemble_scaled(
    projection: Projection, sources: Sequence[tuple[ScaledTensor, Box]]
) -> tuple[ScaledFormat, Words] | None:
    """The format and the stored bytes of a model's matrix, from the tensors that lie in these boxes of it.

    The result is None unless they are stored alike, and are joined only as experts or as ranges of rows.
    """
    first = sources[0][0]
    likeness = {(source.packing, source.rows, source.columns, source.transposed) for source, _ in sources}
    row_dim, column_dim = (-1, -2) if first.transposed else (-2, -1)
    if len(likeness) > 1 or projection.shape[column_dim] != first.columns:
        return None
    if any(box.size[-2:] != first.shape[-2:] for _, box in sources):
        return None

    def experts_in(box: Box) -> range:
        return range(box.start[0], box.start[0] + box.size[0]) if projection.experts else range(1)

    by_expert: dict[int, list[int]] = defaultdict(list)  # so that reading one expert does not visit all the sources
    for index, (_, box) in enumerate(sources):
        for expert in experts_in(box):
            by_expert[expert].append(index)

    def words(part: str, span: Span, out: Tensor) -> None:
        size = first.part_shape(part)
        for index in sorted({i for wanted in span.boxes for expert in experts_in(wanted) for i in by_expert[expert]}):
            source, box = sources[index]
            where = Box((*box.start[:-2], box.start[row_dim] // first.rows * size[0], 0), (*box.size[:-2], *size))
            copy_overlap(Span.of(where), functools.partial(source.read_part, part), span, out)

    runs = projection.shape[row_dim] // first.rows
    return replace(first.packing, runs=runs, transposed=first.transposed != projection.transposed), words
