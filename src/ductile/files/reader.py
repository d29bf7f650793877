"""Reading byte ranges of a safetensors file, checked if the file carries checksums."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
import xxhash
from torch import Tensor

from ductile.errors import DamagedError
from ductile.files.header import (
    CHECKSUM_BYTES,
    CHECKSUMS,
    CHUNK_BYTES,
    DIGEST_BYTES,
    MAX_HEADER_BYTES,
    Entry,
    Header,
    checksum_bytes,
    parse_header,
)
from ductile.files.location import PathLike, locate
from ductile.files.ranges import READ_AHEAD_BYTES, open_ranges
from ductile.files.writer import bytes_of

_STAGING_BYTES = 1 << 22


class TensorFile:
    """A reader for one safetensors file. It keeps no file descriptor open, so thousands can exist at once."""

    def __init__(self, path: PathLike, *, checked: bool = True, read_ahead_bytes: int = READ_AHEAD_BYTES) -> None:
        self.path = locate(path)
        self._ranges = open_ranges(self.path, read_ahead_bytes)
        self.header = self._read_header()
        self.digest = ""
        self._checksums: bytes | None = None
        self._edge: tuple[int, bytearray] | None = None  # the last partly read chunk: its index and its bytes
        if checked:
            self._read_checksums()

    def expecting(self, reads: Iterable[tuple[str, int, int]]) -> AbstractContextManager[None]:
        """Announce the reads that a block will make in file order, each as (tensor name, element offset, count).

        A remote file merges them into large requests, and fetches nothing else.
        """
        return self._ranges.expecting(self._chunks_around(*read) for read in reads)

    def _chunks_around(self, name: str, offset: int, count: int) -> tuple[int, int]:
        entry = self.header.entries[name]
        start, stop = offset * entry.spec.dtype.itemsize, (offset + count) * entry.spec.dtype.itemsize
        return entry.offset + start - start % CHUNK_BYTES, entry.offset + min(
            stop + -stop % CHUNK_BYTES, entry.spec.nbytes
        )

    def read(self, name: str, offset: int, out: Tensor) -> None:
        """Fill the flat `out` with the named tensor's elements from `offset` on, converting the dtype if need be."""
        entry = self.header.entries[name]
        dtype = entry.spec.dtype
        assert (offset + out.numel()) * dtype.itemsize <= entry.spec.nbytes
        if out.dtype == dtype and out.device.type == "cpu":
            self._read_checked(entry, offset * dtype.itemsize, bytes_of(out))
            return
        step = _STAGING_BYTES // dtype.itemsize
        for start in range(0, out.numel(), step):
            staged = torch.empty(min(step, out.numel() - start), dtype=dtype, device="cpu")
            self.read(name, offset + start, staged)
            out[start : start + step].copy_(staged)

    def read_bytes(self, name: str, start: int, out: Tensor) -> None:
        """Fill a flat uint8 tensor on the host with the named tensor's bytes from `start` on."""
        entry = self.header.entries[name]
        assert start + len(out) <= entry.spec.nbytes
        self._read_checked(entry, start, bytes_of(out))

    def tensor(self, name: str) -> Tensor:
        spec = self.header.entries[name].spec
        out = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
        self.read(name, 0, out.view(-1))
        return out

    def verify(self) -> None:
        """Check every byte."""
        buffer = memoryview(bytearray(min(_STAGING_BYTES, self.header.file_bytes)))
        entries = [entry for name, entry in self.header.entries.items() if name != CHECKSUMS]
        with self._ranges.expecting((entry.offset, entry.offset + entry.spec.nbytes) for entry in entries):
            for entry in entries:
                for start in range(0, entry.spec.nbytes, _STAGING_BYTES):
                    self._read_checked(entry, start, buffer[: entry.spec.nbytes - start])

    def _read_checked(self, entry: Entry, start: int, out: memoryview) -> None:
        if self._checksums is None:
            self._read_raw(entry.offset + start, out)
            return
        while out:
            chunk, inside = divmod(start, CHUNK_BYTES)
            to_the_end = start + len(out) == entry.spec.nbytes
            length = 0 if inside else len(out) if to_the_end else len(out) // CHUNK_BYTES * CHUNK_BYTES
            if length:
                length = min(length, _STAGING_BYTES)  # so that it is hashed while still in the CPU cache
                self._read_chunks(entry, chunk, out[:length])
            else:
                if self._edge is None or self._edge[0] != entry.first_chunk + chunk:
                    edge = bytearray(min(CHUNK_BYTES, entry.spec.nbytes - chunk * CHUNK_BYTES))
                    self._read_chunks(entry, chunk, memoryview(edge))
                    self._edge = entry.first_chunk + chunk, edge
                length = min(len(out), CHUNK_BYTES - inside)
                out[:length] = self._edge[1][inside : inside + length]
            start += length
            out = out[length:]

    def _read_chunks(self, entry: Entry, first: int, out: memoryview) -> None:
        assert self._checksums is not None
        self._read_raw(entry.offset + first * CHUNK_BYTES, out)
        for chunk, start in enumerate(range(0, len(out), CHUNK_BYTES), first):
            at = (entry.first_chunk + chunk) * CHECKSUM_BYTES
            if xxhash.xxh3_64_digest(out[start : start + CHUNK_BYTES]) != self._checksums[at : at + CHECKSUM_BYTES]:
                raise self._damaged(f"{entry.spec.name} fails its checksum from its byte {chunk * CHUNK_BYTES} on")

    def _read_raw(self, offset: int, out: memoryview) -> None:
        if not self._ranges.read(offset, out):
            raise self._damaged("it is cut short")

    def _read_bytes(self, offset: int, length: int) -> bytes:
        data = bytearray(length)
        self._read_raw(offset, memoryview(data))
        return bytes(data)

    def _read_header(self) -> Header:
        size = self._ranges.size
        length = int.from_bytes(self._read_bytes(0, 8), "little")
        if length > min(MAX_HEADER_BYTES, size - 8):
            raise self._damaged("it is cut short, or is not a safetensors file")
        raw = self._read_bytes(0, 8 + length)
        try:
            header = parse_header(raw)
        except ValueError as error:
            raise self._damaged(str(error)) from None
        if size != header.file_bytes:
            cause = "it is cut short" if size < header.file_bytes else "it is too long"
            raise self._damaged(f"{cause}: {size} bytes, where its header needs {header.file_bytes}")
        return header

    def _read_checksums(self) -> None:
        entries = list(self.header.entries.values())
        if not entries or entries[-1].spec.name != CHECKSUMS:
            raise self._damaged("it has no checksums, so Ductile did not write it")
        table = entries[-1]
        if table.spec.nbytes != checksum_bytes(entry.spec for entry in entries[:-1]):
            raise self._damaged("its checksums do not cover its tensors")
        data = self._read_bytes(table.offset, table.spec.nbytes)
        self._checksums, digest = data[:-DIGEST_BYTES], data[-DIGEST_BYTES:]
        if xxhash.xxh3_128_digest(self.header.raw + self._checksums) != digest:
            raise self._damaged("its header or its checksums were altered")
        self.digest = digest.hex()

    def _damaged(self, cause: str) -> DamagedError:
        return DamagedError(f"{self.path} is damaged: {cause:.500}")
