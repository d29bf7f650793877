"""Reading any part of any logical tensor of a checkpoint, whatever layout wrote it."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ductile.checkpoint.history import find_checkpoint
from ductile.checkpoint.manifest import ATTACHMENTS, read_manifest, seal_of, shard_name, window_key
from ductile.errors import DamagedError, InputError, nearest
from ductile.files.durable import PathLike
from ductile.files.ranges import WINDOW_BYTES, read_up_to
from ductile.files.reader import TensorFile
from ductile.layout.copy import copy_overlap
from ductile.layout.overlap import source_ranks
from ductile.layout.piece import Span

Progress = Callable[[int, int], None]
"""`progress(bytes done, bytes in all)`."""

_PART_BYTES = 1 << 21


def no_progress(done: int, total: int) -> None:
    """The default `Progress`."""


class Checkpoint:
    """A checkpoint folder, or the newest checkpoint of a run folder, opened for reading. It needs no ranks and no
    model.

    Every byte that is read is checked.
    """

    def __init__(self, source: PathLike) -> None:
        self.folder: Any = find_checkpoint(source)  # a Location
        self.manifest = read_manifest(self.folder)
        self.stored = self.manifest.tensors()
        self._files: dict[int, TensorFile] = {}
        self._header = functools.cache(self.manifest.shard_header)
        self._groups = functools.cache(self.manifest.ownership.groups)

    @property
    def extra(self) -> Mapping[str, Any]:
        """What was given to `save`."""
        return self.manifest.extra

    def keys(self) -> list[str]:
        """`weights/NAME`, `buffers/NAME`, `optimizer/KIND/NAME` and `window/NAME`; for later replicas, `window-1/NAME`
        on."""
        return list(self.stored)

    def tensor(self, key: str) -> Tensor:
        """One whole logical tensor."""
        if key not in self.stored:
            raise InputError(f"{self.folder} holds no {key}.{nearest(key, self.stored)}")
        stored = self.stored[key]
        out = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.read(key, stored.whole, out.view(-1))
        return out

    def read(self, key: str, span: Span, out: Tensor) -> None:
        """Write a span of a logical tensor to the first slots of the flat `out`, reading only its own bytes."""
        stored, size = self.stored[key], self.manifest.replica_ranks
        for first, piece in self._groups(stored.shape, stored.layer, size):
            first += stored.replica * size
            for rank in source_ranks(piece, span):
                copy_overlap(piece.span_of(rank), functools.partial(self._file(first + rank).read, key), span, out)

    def read_window(self, name: str, replica: int, replicas: int, span: Span, out: Tensor) -> None:
        """One replica's part of a pending sum. For another replica count, the first gets all parts, added in order."""
        same = replicas == self.manifest.replicas
        if replica and not same:
            out[: len(span)] = 0
            return
        self.read(window_key(name, replica), span, out)
        for other in () if same else range(1, self.manifest.replicas):
            self.read(window_key(name, other), span, part := torch.empty_like(out[: len(span)]))
            out[: len(span)] += part

    def stream(self, key: str, span: Span | None = None, length: int | None = None) -> Iterator[Tensor]:
        """A span (by default all) of a logical tensor, in small flat parts. Each part is valid until the next."""
        stored = self.stored[key]
        span = stored.whole if span is None else span
        length = length or _PART_BYTES // stored.dtype.itemsize
        buffer = torch.empty(min(length, len(span)), dtype=stored.dtype, device="cpu")
        for offset in range(0, len(span), length):
            part = span.part(offset, length)
            out = buffer if len(part) == len(buffer) else buffer[: len(part)]
            self.read(key, part, out)
            yield out

    def attachment(self, name: str) -> bytes:
        if name not in self.manifest.attachments:
            raise InputError(f"{self.folder} has no attachment {name}")
        path, seal = self.folder / ATTACHMENTS / name, self.manifest.attachments[name]
        data = read_up_to(path, seal.size)
        if data is None or seal_of(data) != seal:
            raise DamagedError(f"{path} is damaged: it fails its checksum")
        return data

    def attachments(self) -> dict[str, bytes]:
        return {name: self.attachment(name) for name in self.manifest.attachments}

    def check_files(self) -> None:
        """A quick check that each shard file is there, whole, and the right one. It reads no values."""
        for rank in range(self.manifest.ranks):
            self._file(rank)

    def verify(self, progress: Progress = no_progress) -> list[str]:
        """Check every checksum. Returns what is wrong with each damaged file, so an empty list if all is well."""
        problems = []
        seals = [*self.manifest.shards, *self.manifest.attachments.values()]
        checks: list[Callable[[], object]] = [
            *(functools.partial(self._verify_shard, rank) for rank in range(self.manifest.ranks)),
            *(functools.partial(self.attachment, name) for name in self.manifest.attachments),
        ]
        done, total = 0, sum(seal.size for seal in seals)
        for check, seal in zip(checks, seals, strict=True):
            try:
                check()
            except DamagedError as error:
                problems.append(str(error))
            done += seal.size
            progress(done, total)
        return problems

    def _verify_shard(self, rank: int) -> None:
        self._open(rank).verify()

    def _file(self, rank: int) -> TensorFile:
        if rank not in self._files:
            self._files[rank] = self._open(rank, WINDOW_BYTES // self.manifest.ranks)
        return self._files[rank]

    def _open(self, rank: int, window_bytes: int = WINDOW_BYTES) -> TensorFile:
        file = TensorFile(self.folder / shard_name(rank), window_bytes=window_bytes)
        if file.digest != self.manifest.shards[rank].digest:
            for other, seal in enumerate(self.manifest.shards):
                if seal.digest == file.digest:
                    raise DamagedError(f"{file.path} is mixed up: it holds what {shard_name(other)} should")
            raise DamagedError(f"{file.path} is foreign: it belongs to another checkpoint")
        if file.header.raw != self._header(self.manifest.owner_of(rank).start).raw:
            raise DamagedError(f"{file.path} does not hold the tensors that the manifest lists")
        return file
