"""Reading weights that were published in bitsandbytes' NF4, or in AWQ's GEMM layout."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ductile.errors import InputError
from ductile.files.dtypes import PRECISIONS
from ductile.files.reader import TensorFile
from ductile.kernels.nf4 import CODEBOOK
from ductile.layout.copy import Read, copy_overlap
from ductile.layout.piece import Box, Shape, Span
from ductile.models.formats.conversion import Conversion
from ductile.models.formats.quantize import Words, box_of, require_finite
from ductile.models.formats.schemes import Scheme
from ductile.models.matrices import Matrix
from ductile.nn.projection import QuantFormat
from ductile.nn.quant.awq import AwqFormat
from ductile.nn.quant.nf4 import Nf4Format

Files = Mapping[str, TensorFile]

_STATE = ".quant_state.bitsandbytes__"
_MAX_STATE_BYTES = 1 << 12


@dataclass(frozen=True, eq=False)
class Published:
    """One quantised matrix in the files."""

    shape: Shape  # [outputs, inputs]
    packing: QuantFormat
    parts: Mapping[str, Read]  # a reader for each part, such as codes or scales, in the layout of `packing`

    def decoded(self) -> Tensor:
        words = {}
        for part, (shape, dtype) in self.packing.parts((), *self.shape).items():
            words[part] = torch.empty(shape, dtype=dtype, device="cpu")
            self.parts[part](0, words[part].view(-1))
        return self.packing.decode(words, self.shape[0], self.shape[1], torch.float32)


def find_published(files: Files, scheme: Scheme, origin: str) -> dict[str, Published]:
    """The quantised matrices, by the key that each would have unquantised."""
    found = {}
    for key in files:
        stem, _, last = key.rpartition(".")
        if last == "qweight":
            if scheme.method != "awq":
                raise InputError(f"{origin} has the packed weight {key}, and its config does not say that it is AWQ")
            found[f"{stem}.weight"] = _awq(files, stem, scheme.awq_group)
        elif _STATE in key:
            found[key.partition(_STATE)[0]] = _nf4(files, key)
        elif last == "SCB" or (last == "scales" and scheme.needs_lora and f"{stem}.qweight" not in files):
            what = "an 8-bit weight" if last == "SCB" else "a scaled activation"
            raise InputError(f"{key} of {origin} belongs to {what}, which is not supported")
    return found


def _require(files: Files, key: str, shape: Shape | None = None, dtype: torch.dtype | None = None) -> TensorFile:
    if key not in files:
        raise InputError(f"the packed weights lack {key}")
    spec = files[key].header.entries[key].spec
    if (spec.dtype, spec.shape) != (dtype or spec.dtype, shape or spec.shape):
        raise InputError(f"{key} must be {dtype} {shape}, and is {spec.dtype} {spec.shape}")
    return files[key]


def _awq(files: Files, stem: str, group: Any) -> Published:
    words, scales = (_require(files, key).header.entries[key].spec for key in (f"{stem}.qweight", f"{stem}.scales"))
    precision: Any = next((name for name, dtype in PRECISIONS.items() if dtype == scales.dtype), None)
    if len(words.shape) != 2 or precision is None or type(group) is not int:
        raise InputError(f"{stem} is not an AWQ matrix with floating scales and a whole group size")
    inputs, outputs = words.shape[0], words.shape[1] * 8
    packing = AwqFormat(inputs if group == -1 else group, precision)
    for part, (shape, dtype) in packing.shapes(stem, outputs, inputs).items():
        _require(files, f"{stem}.{part}", shape, dtype)

    def read(part: str, offset: int, out: Tensor) -> None:
        key = f"{stem}.{part}"
        files[key].read_bytes(key, offset * 4, out.view(torch.uint8))
        if part == "scales":
            require_finite(key, out.view(scales.dtype))

    parts = {part: functools.partial(read, part) for part in packing.parts((), outputs, inputs)}
    return Published((outputs, inputs), packing, parts)


def _nf4(files: Files, state_key: str) -> Published:
    key, _, kind = state_key.partition(_STATE)
    if kind != "nf4":
        raise InputError(f"{key} is quantised to {kind}. Of bitsandbytes' formats only nf4 is supported")
    try:
        if files[state_key].header.entries[state_key].spec.nbytes > _MAX_STATE_BYTES:
            raise ValueError("it is too long")
        state = json.loads(files[state_key].tensor(state_key).numpy().tobytes())
        (outputs, inputs), block = map(int, state["shape"]), int(state["blocksize"])
        nested = (int(state["nested_blocksize"]), float(state["nested_offset"])) if "nested_offset" in state else None
        if min(outputs, inputs, block, nested[0] if nested else 1) < 1 or block % 8:
            raise ValueError("its sizes are impossible")
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{state_key} does not describe an NF4 matrix: {error}") from None
    blocks, length = -(-outputs * inputs // block), -(-outputs * inputs // 2)
    if (nbytes := _require(files, key).header.entries[key].spec.nbytes) != length:
        raise InputError(f"{key} has {nbytes} bytes, and its shape needs {length}")
    book = _require(files, f"{key}.quant_map", (16,), torch.float32).tensor(f"{key}.quant_map")
    if book.tolist() != list(CODEBOOK):
        raise InputError(f"{key}.quant_map is not the codebook of NF4")
    _require(files, f"{key}.absmax", (blocks,), torch.uint8 if nested else torch.float32)
    if nested:
        _require(files, f"{key}.nested_absmax", (-(-blocks // nested[0]),), torch.float32)
        _require(files, f"{key}.nested_quant_map", (256,), torch.float32)

    def whole(suffix: str) -> Tensor:
        return files[f"{key}.{suffix}"].tensor(f"{key}.{suffix}")

    def codes(offset: int, out: Tensor) -> None:
        stored = max(0, min(len(out), length - offset))  # the last block may be short
        files[key].read_bytes(key, min(offset, length), out[:stored])
        out[stored:] = 0

    def scales(offset: int, out: Tensor) -> None:
        first, last = offset // 4, -(-(offset + len(out)) // 4)
        values = torch.empty(last - first, dtype=torch.float32, device="cpu")
        files[f"{key}.absmax"].read(f"{key}.absmax", first, values)
        if nested:
            outer = whole("nested_absmax")[torch.arange(first, last, device="cpu") // nested[0]]
            values = whole("nested_quant_map")[values.int()] * outer + nested[1]
        require_finite(f"{key}.absmax", values)
        out.copy_(values.view(torch.uint8)[offset % 4 :][: len(out)])

    return Published((outputs, inputs), Nf4Format(block), {"codes": codes, "scales": scales})


def assemble(matrix: Matrix, conversion: Conversion, published: Mapping[str, Published]) -> tuple[QuantFormat, Words]:
    """The format and the quantised data of one of the model's matrices, copied from the files without requantising.

    The files may hold it as several matrices: one for each expert, and separate gate and up projections.
    """
    projection, sources = matrix.projection, [published.get(key) for key in conversion.keys]
    first = next(source for source in sources if source)
    if not all(source and (source.packing, source.shape) == (first.packing, first.shape) for source in sources):
        raise InputError(f"{matrix.name} is one tensor in the model, and its parts in the files are not packed alike")
    outputs, inputs = first.shape
    if [*conversion.shapes.values()] != [(*projection.experts, projection.outputs, projection.inputs)]:
        raise InputError(
            f"{matrix.name} needs the shape {projection.shape}, and the packed {conversion.keys[0]} is no part of that"
        )
    if conversion.boxes is None or any(box.size[-2:] != first.shape for box in conversion.boxes.values()):
        raise InputError(f"transformers rearranges {conversion.keys[0]} as it loads, which packed words do not allow")
    boxes, packing = conversion.boxes, first.packing
    if isinstance(packing, Nf4Format):
        packing = replace(packing, runs=projection.outputs // outputs)

    def words(part: str, span: Span, out: Tensor) -> None:
        size = first.packing.parts((), outputs, inputs)[part][0]
        staged = out if out.is_cpu else torch.zeros_like(out, device="cpu")
        for key, box in boxes.items():
            index = box.start[-2] // outputs  # NF4 concatenates the parts along dim 0, and AWQ along dim 1
            start = (index * size[0], 0) if isinstance(packing, Nf4Format) else (0, index * size[1])
            where: Box = box_of(box.start[:-2], start, size)
            copy_overlap(Span.of(where), published[key].parts[part], span, staged)
        out.copy_(staged)

    return packing, words
