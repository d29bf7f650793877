"""Recognising a token file, and finding where its tokens are."""

import io
import math
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ductile.data.readers.locate import DataFile, reading
from ductile.data.source import Source
from ductile.data.token_files.mapped import MappedFile
from ductile.data.token_files.megatron import MegatronIndex
from ductile.errors import InputError

_NUMPY = b"\x93NUMPY"
_NUMPY_HEADER_BYTES = 1 << 14
# llm.c's files begin with 256 int32: a magic number, a version and the number of tokens.
_LLM_C: dict[bytes, np.dtype[Any]] = {
    struct.pack("<2i", 20240520, 1): np.dtype("<u2"),
    struct.pack("<2i", 20240801, 7): np.dtype("<u4"),
}
_LLM_C_HEADER_BYTES = 1024
_NOT_RAW = {
    b"\x1f\x8b\x08": "it is compressed with gzip. Unpack it",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd. Unpack it",
    b"PK\x03\x04": "it is a zip archive, as from `numpy.savez` or `torch.save`. Write it with `numpy.save`",
    b"version https://git-lfs": "it is a Git LFS pointer. Fetch the file itself",
}


@dataclass(frozen=True, eq=False)
class TokenFile:
    name: str
    kind: str  # its format, for `ductile data`
    data: MappedFile
    dtype: np.dtype[Any]
    offset: int  # of the first token, in bytes
    width: int = 0  # the length of each row of a two-dimensional array
    index: MegatronIndex | None = None

    @property
    def count(self) -> int:
        return (self.data.size - self.offset) // self.dtype.itemsize

    def tokens(self, start: int, stop: int) -> NDArray[Any]:
        return self.data.array(self.offset, self.dtype, start, stop)

    def was_touched(self) -> bool:
        return self.data.was_touched() | bool(self.index and self.index.file.was_touched())


def holds_tokens(source: Source, files: Sequence[DataFile]) -> bool:
    """Whether a source's files are token files. Raises if only some of them are."""
    if source.names_tokens or source.format != "auto":
        return source.names_tokens
    tokens = [file for file in files if _is_token_file(file)]
    if tokens and len(tokens) < len(files):
        other = next(file for file in files if file not in tokens)
        raise InputError(
            f"{source.path} matches the token file {tokens[0].name}, and also {other.name}. "
            "Set the source's `format: tokens`, or write a source for each kind"
        )
    return bool(tokens)


def _is_token_file(file: DataFile) -> bool:
    """A `.bin` that has no header and no index may as well be JSON, so it counts only if the source gives a dtype."""
    if file.suffix != ".bin" or file.is_remote:
        return file.suffix in (".npy", ".idx")
    with file.open() as stream, reading(file.name):
        start = stream.read(8)
    return start in _LLM_C or start.startswith(_NUMPY) or os.path.isfile(_index_path(file.name))


def open_token_file(file: DataFile, dtype: str | None) -> TokenFile:
    """Read a file's header. `dtype` is the source's key."""
    if file.is_remote:
        raise InputError(f"the token file {file.name} is at a URL, and cannot be memory-mapped. Copy it to a disk")
    with reading(file.name):
        found = _parse(file.name, MappedFile(file.name), np.dtype(dtype).newbyteorder("<") if dtype else None)
        if dtype and found.dtype.name != dtype:
            raise ValueError(f"it holds {found.dtype.name}, and the source's `dtype` is {dtype}. Leave that key out")
    return found


def _parse(name: str, data: MappedFile, dtype: np.dtype[Any] | None) -> TokenFile:
    start = data.bytes(0, 32)
    if start.startswith(_NUMPY):
        return _numpy_file(name, data)
    if name.endswith(".bin") and os.path.isfile(_index_path(name)):
        index = MegatronIndex(MappedFile(_index_path(name)), data.size)
        return TokenFile(name, "Megatron", data, index.dtype, 0, index=index)
    if known := _LLM_C.get(start[:8]):
        _require_size(data, _LLM_C_HEADER_BYTES + int.from_bytes(start[8:12], "little") * known.itemsize)
        return TokenFile(name, "llm.c", data, known, _LLM_C_HEADER_BYTES)
    for magic, what in _NOT_RAW.items():
        if start.startswith(magic):
            raise ValueError(what)
    if name.endswith(".idx"):
        raise ValueError("it is an index, and there is no .bin beside it")
    if dtype is None:
        raise ValueError("it has no header and no index. Set the source's `dtype`, such as uint16 or uint32")
    if data.size % dtype.itemsize:
        raise ValueError(f"its {data.size:,} bytes are no whole number of {dtype.name}. Is it cut short?")
    return TokenFile(name, "raw", data, dtype, 0)


def _numpy_file(name: str, data: MappedFile) -> TokenFile:
    stream, npy = io.BytesIO(data.bytes(0, _NUMPY_HEADER_BYTES)), np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, by_columns, dtype = read_header(stream)
    if dtype.kind not in "iu":
        raise ValueError(f"it holds {dtype.name}, and token ids are integers. Save one flat array of them")
    if len(shape) not in (1, 2):
        raise ValueError(f"it has the shape {shape}. Save a flat array, or one of rows")
    if by_columns and min(shape) > 1 and len(shape) == 2:
        raise ValueError("it is stored column by column. Save `numpy.ascontiguousarray` of it")
    _require_size(data, stream.tell() + math.prod(shape) * dtype.itemsize)
    is_flat = len(shape) == 1 or 1 in shape  # as a tokenizer's [1, length] is
    return TokenFile(name, "NumPy", data, dtype, stream.tell(), 0 if is_flat else shape[1])


def _require_size(data: MappedFile, size: int) -> None:
    if data.size != size:
        raise ValueError(f"it has {data.size:,} bytes, and its header says {size:,}")


def _index_path(name: str) -> str:
    return os.path.expanduser(name)[: -len(".bin")] + ".idx"
