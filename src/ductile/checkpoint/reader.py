"""Reading any part of any logical tensor of a checkpoint, whatever layout wrote it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ductile.checkpoint.history import find_checkpoint
from ductile.checkpoint.manifest import ATTACHMENTS, MANIFEST, read_manifest, seal_of, shard_name, window_key
from ductile.errors import DamagedError, InputError, nearest
from ductile.files.location import PathLike, is_remote
from ductile.files.ranges import READ_AHEAD_BYTES, read_up_to
from ductile.files.reader import TensorFile
from ductile.files.store import PARALLEL_REQUESTS
from ductile.layout.copy import copy_overlap
from ductile.layout.overlap import overlaps, source_ranks
from ductile.layout.piece import Span
from ductile.parallel.sums import Sums

Progress = Callable[[int, int], None]
"""`progress(bytes done, bytes in all)`."""

Read = tuple[str, Span, Tensor]
"""The arguments of `Checkpoint.read`."""

_PART_BYTES = 1 << 21


def no_progress(done: int, total: int) -> None:
    """The default `Progress`."""


class Checkpoint:
    """A checkpoint folder, or the newest checkpoint of a run folder, opened for reading.

    It needs no ranks and no model. Every byte that is read is verified against its checksum.
    """

    def __init__(self, source: PathLike) -> None:
        self.folder = find_checkpoint(source)
        self.manifest = read_manifest(self.folder)
        self.stored = self.manifest.tensors()
        self._grid = self.manifest.grid
        self._files: dict[int, TensorFile] = {}
        self._header = functools.cache(self.manifest.shard_header)
        self._groups = functools.cache(self.manifest.ownership.groups)

    @property
    def extra(self) -> Mapping[str, Any]:
        """The `extra` that was given to `save`."""
        return self.manifest.extra

    def keys(self) -> list[str]:
        """The keys of the logical tensors.

        They are `weights/NAME`, `buffers/NAME`, `optimizer/KIND/NAME` and `window/NAME`. The pending sums of later
        replicas are `window-1/NAME`, `window-2/NAME` and so on.
        """
        return list(self.stored)

    def tensor(self, key: str) -> Tensor:
        """One whole logical tensor."""
        if key not in self.stored:
            raise InputError(f"{self.folder} holds no {key}.{nearest(key, self.stored)}")
        stored = self.stored[key]
        # The files must confirm the manifest's size before that much memory is allocated.
        self._open_all(rank for rank, _ in self._holders(key, stored.whole))
        out = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.read(key, stored.whole, out.view(-1))
        return out

    def read(self, key: str, span: Span, out: Tensor) -> None:
        """Write a span of a logical tensor to the first slots of the flat `out`, reading only its own bytes."""
        for rank, held in self._holders(key, span):
            copy_overlap(held, functools.partial(self._file(rank).read, key), span, out)

    def read_all(self, reads: Iterable[Read]) -> None:
        """Do many reads, file by file and in file order, which an object store serves in a few large requests."""
        by_rank = defaultdict(list)
        for key, span, out in reads:
            for rank, held in self._holders(key, span):
                by_rank[rank].append((key, held, span, out))
        self._open_all(by_rank)
        for rank, copies in by_rank.items():
            file = self._file(rank)
            copies.sort(key=lambda copy: file.header.entries[copy[0]].offset)
            views = ((key, view) for key, held, span, _ in copies for view, _ in overlaps(held, span))
            with file.expecting((key, view.offset, view.extent) for key, view in views):
                for key, held, span, out in copies:
                    copy_overlap(held, functools.partial(file.read, key), span, out)

    def _holders(self, key: str, span: Span) -> Iterator[tuple[int, Span]]:
        """The ranks whose files hold some of the span, each with the whole span of the tensor that it holds."""
        stored = self.stored[key]
        replica = self._grid.ranks_of_replica(stored.replica)
        for first, piece in self._groups(stored.shape, stored.layer, len(replica)):
            for rank in source_ranks(piece, span):
                yield replica[first + rank], piece.span_of(rank)

    def read_window(self, name: str, replica: int, replicas: int, span: Span, out: Tensor) -> None:
        """Read one replica's part of a pending sum. If the replica count changes, replica 0 gets all parts, added."""
        same = replicas == self.manifest.replicas
        if replica and not same:
            out[: len(span)] = 0
            return
        self.read(window_key(name, replica), span, out)
        for other in () if same else range(1, self.manifest.replicas):
            self.read(window_key(name, other), span, part := torch.empty_like(out[: len(span)]))
            Sums.fold(out[: len(span)], part)

    def stream_window(self, name: str, replica: int, replicas: int, span: Span, length: int) -> Iterator[Tensor]:
        """Like `read_window`, in flat parts of that length."""
        for offset in range(0, len(span), length):
            part = span.part(offset, length)
            out = torch.empty(len(part), dtype=self.stored[window_key(name, 0)].dtype, device="cpu")
            self.read_window(name, replica, replicas, part, out)
            yield out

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
        self._open_all(range(self.manifest.ranks))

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

    def _open_all(self, ranks: Iterable[int]) -> None:
        if not is_remote(self.folder):
            for rank in ranks:
                self._file(rank)
            return
        with ThreadPoolExecutor(PARALLEL_REQUESTS, "ductile-open") as threads:
            list(threads.map(self._file, ranks))

    def _file(self, rank: int) -> TensorFile:
        if rank not in self._files:
            self._files[rank] = self._open(rank, READ_AHEAD_BYTES // self.manifest.ranks)
        return self._files[rank]

    def _open(self, rank: int, read_ahead_bytes: int = READ_AHEAD_BYTES) -> TensorFile:
        file = TensorFile(self.folder / shard_name(rank), read_ahead_bytes=read_ahead_bytes)
        if file.digest != self.manifest.shards[rank].digest:
            for other, seal in enumerate(self.manifest.shards):
                if seal.digest == file.digest:
                    raise DamagedError(f"{file.path} is mixed up: it holds what {shard_name(other)} should")
            raise DamagedError(f"{file.path} is foreign: it belongs to another checkpoint")
        try:
            expected = self._header(self.manifest.owner_of(rank).start)
        except ValueError as error:
            raise DamagedError(f"{self.folder / MANIFEST} is damaged: {error!s:.500}") from None
        if file.header.raw != expected.raw or expected.file_bytes != self.manifest.shards[rank].size:
            raise DamagedError(f"{file.path} does not hold the tensors that the manifest lists")
        return file
