"""Streaming tensors into a safetensors file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
import xxhash
from torch import Tensor

from ductile.files.header import CHECKSUMS, CHUNK_BYTES, Header, Spec, plan_header
from ductile.files.location import Location, PathLike, locate
from ductile.files.sink import open_sink

_BLOCK_BYTES = 1 << 21  # small enough to be still in the CPU cache when it is hashed


@dataclass(frozen=True)
class Seal:
    """A file's size and digest, by which a manifest identifies it."""

    size: int
    digest: str


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, not copied."""
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())


class TensorWriter:
    """Writes a header's tensors in file order. Each tensor may be passed in any number of parts."""

    def __init__(self, path: Location, header: Header) -> None:
        self._header = header
        self._checked = CHECKSUMS in header.entries
        self._sizes = (e.spec.nbytes for name, e in header.entries.items() if e.spec.nbytes and name != CHECKSUMS)
        self._left = 0  # bytes until the end of the tensor
        self._filled = 0  # bytes hashed so far in the current chunk
        self._hash = xxhash.xxh3_64()
        self._checksums = bytearray()
        self._file = open_sink(path, header.file_bytes)

    def __enter__(self) -> Self:
        try:
            self._file.write(self._header.raw)
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write(self, part: Tensor) -> None:
        data = bytes_of(part.detach().cpu().contiguous())
        if not data:
            return
        self._left = self._left or next(self._sizes)
        assert len(data) <= self._left, "a part runs past the end of its tensor"
        for start in range(0, len(data), _BLOCK_BYTES):
            self._file.write(data[start : start + _BLOCK_BYTES])
            self._add(data[start : start + _BLOCK_BYTES])

    def _add(self, data: memoryview) -> None:
        while data:
            taken = min(len(data), CHUNK_BYTES - self._filled)
            if self._checked:
                self._hash.update(data[:taken])
            data = data[taken:]
            self._filled += taken
            self._left -= taken
            if self._filled == CHUNK_BYTES or not self._left:
                self._checksums += self._hash.digest()
                self._hash.reset()
                self._filled = 0

    def finish(self) -> Seal:
        """Write the checksums and sync."""
        digest = xxhash.xxh3_128_digest(self._header.raw + self._checksums)
        assert not self._left and next(self._sizes, None) is None, "a tensor was left out"
        if self._checked:
            self._file.write(bytes(self._checksums) + digest)
        self._file.finish()
        return Seal(self._header.file_bytes, digest.hex())


def write_tensors(path: PathLike, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> Seal:
    header = plan_header((Spec(name, t.dtype, tuple(t.shape)) for name, t in tensors.items()), metadata)
    with TensorWriter(locate(path), header) as writer:
        for name in header.entries:
            if name != CHECKSUMS:
                writer.write(tensors[name])
        return writer.finish()
