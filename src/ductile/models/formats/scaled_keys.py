"""Finding the weights that are stored in FP8, MXFP4 or INT4, by the names and shapes that their makers give them."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch

from ductile.errors import InputError
from ductile.files.header import Spec
from ductile.files.reader import TensorFile
from ductile.layout.piece import Shape
from ductile.models.formats.scaled import ScaledTensor
from ductile.models.formats.schemes import MX_BLOCK, ONLY_SUPPORTED, WHOLE, Encoding, Scheme
from ductile.nn.quant.scaled import FP8, Element, ScaledFormat, ScaleType

_SCALE_TYPES: dict[torch.dtype, ScaleType] = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e8m0fnu: "e8m0",
    torch.uint8: "e8m0",
}
_ELEMENTS: dict[torch.dtype, Element] = {
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int8: "e2m1",
    torch.float4_e2m1fn_x2: "e2m1",
}
# The names of a layer's scale. Despite the first one's name, a code is multiplied by each.
_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
_OF_ACTIVATIONS = ("activation_scale", "input_scale", "input_zero_point", "output_scale", "qscale_act")
# What else a layer may store that changes its weight's values.
_UNKNOWN_PARTS = ("weight_g_idx", "weight_zero_point", "weight_scale_2", "weight_global_scale", "pre_quant_scale")


class ScaledKeys:
    """Finds the scaled weights in a model's files. `origin` names the model in errors."""

    def __init__(self, files: Mapping[str, TensorFile], scheme: Scheme, origin: str) -> None:
        self._files, self._scheme, self._origin = files, scheme, origin

    def find(self) -> Iterator[tuple[str, ScaledTensor, list[str]]]:
        """Yield each weight with the key that it would have in floating point, and all the keys that belong to it."""
        for key in self._files if self._scheme.encodings else ():
            dtype = self._spec(key).dtype
            if key.endswith(".weight_packed"):
                name = key.removesuffix("_packed")
                tensor = self._packed(key, name)
            elif key.endswith("_blocks") and self._scheme.method == "mxfp4":
                name = key.removesuffix("_blocks")
                tensor = self._mxfp4(key, name)
            elif dtype in FP8.values() or (dtype in _ELEMENTS and self._scheme.method == "fp8"):
                name, tensor = key, self._plain(key, _ELEMENTS[dtype])
            else:
                continue
            if name != key and name in self._files:
                raise InputError(f"{self._origin} stores one weight twice, as {name} and as {key}")
            for other in self._beside(name, _UNKNOWN_PARTS):
                if other not in tensor.keys.values():
                    raise InputError(f"{key} of {self._origin} comes with {other}, in a scheme that is not supported")
            yield name, tensor, [*tensor.keys.values(), *self._beside(name, ("weight_shape", *_OF_ACTIVATIONS))]

    def _plain(self, key: str, element: Element) -> ScaledTensor:
        """Codes under the weight's own name."""
        *experts, rows, width = self._matrices(key)
        scales = self._beside(key, _SCALES if key.endswith(".weight") else ("scale_inv", *_SCALES[1:3]))
        if len(scales) > 1:
            raise InputError(f"{key} of {self._origin} has two scales, {scales[0]} and {scales[1]}")
        usual = f"{key}_scale_inv" if self._scheme.method in ("fp8", "mxfp8") else f"{key}_scale"
        keys = {"codes": key, "scales": scales[0] if scales else usual}
        return self._tensor(keys, element, tuple(experts), rows, width if element in FP8 else 2 * width)

    def _mxfp4(self, key: str, name: str) -> ScaledTensor:
        """gpt-oss has [experts, outputs, blocks, 16] bytes for a weight of [experts, inputs, outputs]."""
        spec = self._spec(key)
        if spec.dtype != torch.uint8 or len(spec.shape) != 4 or spec.shape[3] * 2 != MX_BLOCK[1] or 0 in spec.shape:
            raise self._misshapen(key, "uint8 [experts, outputs, blocks, 16]")
        experts, rows, blocks, _ = spec.shape
        keys = {"codes": key, "scales": f"{name}_scales"}
        return self._tensor(keys, "e2m1", (experts,), rows, blocks * MX_BLOCK[1], transposed=True)

    def _packed(self, key: str, name: str) -> ScaledTensor:
        """compressed-tensors packs INT4 in int32 words, and FP4 in bytes."""
        *experts, rows, width = self._matrices(key)
        keys, dtype = {"codes": key, "scales": f"{name}_scale"}, self._spec(key).dtype
        if dtype == torch.uint8:
            return self._tensor(keys, "e2m1", tuple(experts), rows, 2 * width)
        stated = self._needed(f"{name}_shape", key)
        if stated.shape != (len(experts) + 2,) or stated.dtype not in (torch.int32, torch.int64):
            raise self._misshapen(stated.name, f"{len(experts) + 2} integers")
        *outer, columns = self._files[stated.name].tensor(stated.name).tolist()
        if (dtype, [*experts, rows], width) != (torch.int32, outer, -(-columns // 8)):
            raise self._misshapen(key, f"int32 {[*outer, -(-columns // 8)]}, as {stated.name} says")
        asymmetric = [encoding.zeros for encoding in self._scheme.encodings if encoding.element == "int4"]
        if any(asymmetric) and (all(asymmetric) or f"{name}_zero_point" in self._files):
            keys["zeros"] = f"{name}_zero_point"
        tensor = self._tensor(keys, "int4", tuple(experts), rows, columns)
        if "zeros" in keys:
            down, across = tensor.part_shape("zeros")
            zeros, shape = self._needed(keys["zeros"], key), (*experts, -(-down // 8), across)
            if (zeros.dtype, zeros.shape) != (torch.int32, shape):
                raise self._misshapen(zeros.name, f"int32 {list(shape)}")
        return tensor

    def _tensor(
        self, keys: dict[str, str], element: Element, experts: Shape, rows: int, columns: int, transposed: bool = False
    ) -> ScaledTensor:
        """The tensor with the one block size of the config that its scales fit."""
        key, zeros, family = keys["codes"], "zeros" in keys, "e4m3" if element in FP8 else element
        encodings = [e for e in self._scheme.encodings if (e.element, e.zeros) == (family, zeros)]
        if not encodings:
            raise InputError(
                f"{key} of {self._origin} is stored as {_describe(self._spec(key))}, which its config does not "
                f"describe. {ONLY_SUPPORTED}"
            )
        scales = self._needed(keys["scales"], key)
        if scales.dtype not in _SCALE_TYPES:
            raise self._misshapen(scales.name, "fp32, bf16, fp16 or E8M0")
        blocks = dict.fromkeys(block for e in encodings for block in _blocks(e, bool(experts), rows, columns))
        packings = [ScaledFormat(element, _SCALE_TYPES[scales.dtype], block, zeros) for block in blocks]
        fitting = [p for p in packings if _is_grid(scales.shape, experts, *p.grid(rows, columns))]
        if not fitting:
            shapes = ([*experts, *packing.grid(rows, columns)] for packing in packings)
            needed = (f"{shape} for blocks of {a} x {b}" for shape, (a, b) in zip(shapes, blocks, strict=True))
            raise self._misshapen(scales.name, ", or ".join(needed))
        if len(fitting) > 1:
            raise InputError(f"{scales.name} of {self._origin} fits more than one of the config's block sizes")
        return ScaledTensor(self._files, keys, fitting[0], experts, rows, columns, transposed)

    def _beside(self, name: str, parts: Sequence[str]) -> list[str]:
        """The stored tensors with these names that belong to a layer's weight, or to a stack of experts."""
        stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        return [stem + part for part in parts if stem + part in self._files]

    def _spec(self, key: str) -> Spec:
        return self._files[key].header.entries[key].spec

    def _needed(self, key: str, by: str) -> Spec:
        if key not in self._files:
            raise InputError(f"{by} of {self._origin} is quantised, and cannot be decoded: {key} is missing")
        return self._spec(key)

    def _matrices(self, key: str) -> Shape:
        if len(shape := self._spec(key).shape) not in (2, 3) or 0 in shape:
            raise self._misshapen(key, "a matrix or a stack of matrices, since it is quantised")
        return shape

    def _misshapen(self, key: str, needed: str) -> InputError:
        return InputError(f"{key} of {self._origin} is {_describe(self._spec(key))}, and must be {needed}")


def _blocks(encoding: Encoding, stacked: bool, rows: int, columns: int) -> Iterator[tuple[int, int]]:
    yield encoding.block_of(rows, columns)
    if stacked and encoding.block == (WHOLE, WHOLE) and rows % 2 == 0:  # A fused gate and up may have a scale each.
        yield rows // 2, columns


def _is_grid(shape: Shape, experts: Shape, down: int, across: int) -> bool:
    """Makers leave out trailing dims of 1, and ModelOpt keeps a 1 for each side of the block."""
    grid = (*experts, down, across)
    if shape == grid[: len(shape)] and math.prod(shape) == math.prod(grid):
        return True
    return shape == (*experts, down, 1, across, 1) or down == across == math.prod(shape) == 1


def _describe(spec: Spec) -> str:
    return f"{str(spec.dtype).removeprefix('torch.')} {list(spec.shape)}"
