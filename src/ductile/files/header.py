"""The header of a safetensors file.

Ductile reads and writes the format itself because the safetensors package can neither stream a tensor into a file nor
check a byte range as it reads it.
"""

import functools
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ductile.files.dtypes import DTYPE_NAMES, DTYPES

MAX_HEADER_BYTES = 100_000_000  # the limit of the format
MAX_DIMS = 64
MAX_VALUES = 1 << 21  # in a header or a manifest; a parsed value takes up to 30 times its bytes
CHUNK_BYTES = 1 << 16
CHECKSUM_BYTES = 8
DIGEST_BYTES = 16
CHECKSUMS = "__checksums__"
"""The last tensor of a checked file: a checksum for each chunk of each other tensor, then the file's digest."""
_FP4, _FP4_PAIRS = "F4", torch.float4_e2m1fn_x2  # A header's shape counts the values, and torch's counts the pairs.


@dataclass(frozen=True)
class Spec:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Entry:
    spec: Spec
    offset: int  # in bytes, from the start of the file
    first_chunk: int


@dataclass(frozen=True)
class Header:
    raw: bytes  # with its length prefix
    entries: Mapping[str, Entry]  # in file order
    metadata: Mapping[str, str]
    file_bytes: int


def require_few_values(text: bytes) -> None:
    """Raises ValueError, without parsing the JSON, if parsing it could take gigabytes."""
    if sum(map(text.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise ValueError(f"its JSON has over {MAX_VALUES:,} values")


def chunks_in(nbytes: int) -> int:
    return -(-nbytes // CHUNK_BYTES)


def checksum_bytes(specs: Iterable[Spec]) -> int:
    return sum(chunks_in(spec.nbytes) for spec in specs) * CHECKSUM_BYTES + DIGEST_BYTES


def plan_header(specs: Iterable[Spec], metadata: Mapping[str, str] | None = None, *, checked: bool = True) -> Header:
    """Lay tensors out in a file, wider dtypes first so that each is aligned."""
    ordered = sorted(specs, key=lambda spec: -spec.dtype.itemsize)
    if checked:
        ordered.append(Spec(CHECKSUMS, torch.uint8, (checksum_bytes(ordered),)))
    table: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for spec in ordered:
        end = offset + spec.nbytes
        if spec.dtype == _FP4_PAIRS:
            dtype, shape = _FP4, (*spec.shape[:-1], 2 * spec.shape[-1])
        else:
            dtype, shape = DTYPE_NAMES[spec.dtype], spec.shape
        table[spec.name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return parse_header(len(text).to_bytes(8, "little") + text)


# The shard files of a checkpoint have identical headers, so the cache parses and stores just one.
@functools.lru_cache(maxsize=8)
def parse_header(raw: bytes) -> Header:
    """Parse a header with its length prefix. Raises ValueError with the reason if it is invalid."""
    require_few_values(raw)
    try:
        table = json.loads(raw[8:].decode())
    except (ValueError, RecursionError):
        raise ValueError("its header is not JSON") from None
    if not isinstance(table, dict):
        raise ValueError("its header is not a JSON object")
    metadata = table.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not a map of strings")
    placed = sorted((_parse_entry(*item) for item in table.items()), key=lambda pair: (pair[0], pair[1].nbytes))
    entries = {}
    offset = chunk = 0
    for start, spec in placed:
        if start != offset:
            raise ValueError(f"tensor {spec.name} starts at byte {start}, not {offset}")
        entries[spec.name] = Entry(spec, len(raw) + offset, chunk)
        offset += spec.nbytes
        chunk += chunks_in(spec.nbytes)
    return Header(raw, entries, metadata, len(raw) + offset)


def _parse_entry(name: str, fields: object) -> tuple[int, Spec]:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(stop)]} if len(
            shape
        ) <= MAX_DIMS and all(type(n) is int and 0 <= n < 2**63 for n in shape):
            if dtype == _FP4 and shape and shape[-1] % 2 == 0:
                spec = Spec(name, _FP4_PAIRS, (*shape[:-1], shape[-1] // 2))
            elif dtype in DTYPES:
                spec = Spec(name, DTYPES[dtype], tuple(shape))
            else:
                raise ValueError(f"tensor {name} has the unknown dtype {dtype}")
            if math.prod(max(n, 1) for n in shape) * spec.dtype.itemsize >= 2**63:
                raise ValueError(f"the shape of tensor {name} does not fit in 64 bits")
            if stop - start != spec.nbytes:
                raise ValueError(f"tensor {name} has {stop - start} bytes, and its shape needs {spec.nbytes}")
            return start, spec
    raise ValueError(f"the header's entry for {name} is malformed")
