"""The formats that a model's matrices should be stored in, judged from its config alone, for estimates of memory."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ductile.models.formats.schemes import Scheme, scheme_of
from ductile.models.lora.adaptation import packing_for
from ductile.models.matrices import Matrix
from ductile.nn.projection import QuantFormat
from ductile.nn.quant.scaled import ScaledFormat, ScaleType

_compiled = functools.cache(re.compile)  # A config may list more modules than the cache of `re` holds.


def expected_packings(quantization: Mapping[str, Any], matrices: Iterable[Matrix]) -> dict[str, QuantFormat]:
    """The layers' matrices that the config does not exclude, by name. An unknown format counts as floating point."""
    scheme = scheme_of(quantization)
    found = {matrix.name: _packing(scheme, matrix) for matrix in matrices if matrix.group and not matrix.tied}
    return {name: packing for name, packing in found.items() if packing}


def _packing(scheme: Scheme, matrix: Matrix) -> QuantFormat | None:
    projection = matrix.projection
    names = [matrix.name]
    if projection.experts:  # A config may name one expert's layers.
        names.append(matrix.full(f"0.{(projection.halves or [projection.weight])[0]}"))

    def matches(patterns: Iterable[str]) -> bool:
        return any(_compiled(pattern).match(name) for pattern in patterns for name in names)

    if matches(scheme.ignored):
        return None
    if scheme.needs_lora:  # AWQ takes about as much space as NF4.
        return packing_for(matrix, "nf4")
    for encoding in (encoding for encoding in scheme.encodings if matches(encoding.targets)):
        block = encoding.block_of(projection.outputs, projection.inputs)
        return ScaledFormat(encoding.element, _usual_scales(scheme, encoding.element), block, encoding.zeros)
    return None


def _usual_scales(scheme: Scheme, element: str) -> ScaleType:
    if element == "e2m1" or scheme.method == "mxfp8":
        return "e8m0"
    return "bf16" if scheme.method == "compressed-tensors" else "fp32"
