"""Rewriting a checkpoint for another rank count, in one process and a few megabytes."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ductile.checkpoint.diff import ABOUT
from ductile.checkpoint.manifest import Manifest, Stored, contents_of, shard_name
from ductile.checkpoint.reader import Checkpoint, Progress, no_progress
from ductile.checkpoint.save import write_manifest
from ductile.errors import InputError
from ductile.files.draft import Draft
from ductile.files.durable import require_writable
from ductile.files.header import CHECKSUMS
from ductile.files.location import Location, PathLike, Remote, locate
from ductile.files.sink import part_bytes
from ductile.files.writer import Seal, TensorWriter
from ductile.layout.grid import Grid
from ductile.layout.owners import Ownership
from ductile.layout.piece import Span
from ductile.redaction import redact_all
from ductile.state.placement import expert_counts

MAX_RANKS = 100_000
_FOLDED_ELEMENTS = 1 << 19
_OPEN_FILES = 128  # These are written side by side, so that a source chunk is read once for all the small pieces in it.
_UPLOAD_BYTES = 1 << 26  # what the open files of a remote destination may keep in memory together


def reshard(
    source: PathLike,
    destination: PathLike,
    ranks: int,
    progress: Progress = no_progress,
    *,
    ownership: Ownership | None = None,
    replicas: int | None = None,
) -> Location:
    """Write the checkpoint that `ranks` ranks would have saved, by default with the same owners and replica count.

    Another count of `replicas` adds their pending sums, in order, which for fixed sums changes no bit of the run. The
    source is only read, and the result appears whole.
    """
    if not 1 <= ranks <= MAX_RANKS:
        raise InputError(f"the rank count must be from 1 to {MAX_RANKS:,}, not {ranks}")
    checkpoint, folder = Checkpoint(source), locate(destination)
    check_destination(folder, checkpoint)
    saved = checkpoint.manifest
    grid = Grid(ranks, saved.replicas if replicas is None else replicas)
    manifest = replace(saved, ranks=ranks, ownership=ownership or saved.ownership, replicas=grid.replicas)
    # An earlier release stored the recipe's URLs with their credentials.
    manifest = replace(manifest, extra={key: redact_all(v) if key == ABOUT else v for key, v in saved.extra.items()})
    manifest.ownership.check(expert_counts(manifest.placements().values()), grid.replica_ranks)
    checkpoint.check_files()
    attachments = checkpoint.attachments()
    done, total = 0, sum(stored.nbytes for stored in manifest.tensors().values())
    seals: list[Seal] = []
    with Draft(folder, contents_of(attachments)) as draft:
        while len(seals) < ranks:
            owner = manifest.owner_of(len(seals))
            count = _OPEN_FILES
            if isinstance(folder, Remote):
                count = min(count, _UPLOAD_BYTES // part_bytes(manifest.shard_header(owner.start).file_bytes) or 1)
            batch = range(len(seals), min(len(seals) + count, owner.stop))
            for nbytes in _write_files(checkpoint, manifest, batch, draft.folder, seals):
                done += nbytes
                progress(done, total)
        write_manifest(draft.folder, replace(manifest, shards=tuple(seals)), attachments)
    return folder


def _write_files(
    checkpoint: Checkpoint, manifest: Manifest, ranks: range, folder: Location, seals: list[Seal]
) -> Iterator[int]:
    """Write the files of some ranks of one owner, and append their seals. Yields the bytes copied for each tensor."""
    header, tensors = manifest.shard_header(ranks.start), manifest.tensors()
    with ExitStack() as stack:
        writers = [stack.enter_context(TensorWriter(folder / shard_name(rank), header)) for rank in ranks]
        for key in (key for key in header.entries if key != CHECKSUMS):
            stored = tensors[key]
            piece, copied = manifest.piece(stored, ranks.start), 0
            for rank, writer in enumerate(writers, piece.rank):
                span = piece.span_of(rank)
                for part in _parts(checkpoint, manifest, key, stored, span):
                    writer.write(part)
                if padding := piece.slots - len(span):
                    writer.write(torch.zeros(padding, dtype=stored.dtype))
                copied += len(span) * stored.dtype.itemsize
            yield copied
        seals += [writer.finish() for writer in writers]


def _parts(checkpoint: Checkpoint, manifest: Manifest, key: str, stored: Stored, span: Span) -> Iterator[Tensor]:
    if manifest.replicas == checkpoint.manifest.replicas or not key.startswith("window"):
        return checkpoint.stream(key, span)
    return checkpoint.stream_window(key.partition("/")[2], stored.replica, manifest.replicas, span, _FOLDED_ELEMENTS)


def check_destination(destination: Location, checkpoint: Checkpoint) -> None:
    """Refuse a destination inside the source, or in an object store that cannot be written to."""
    source = checkpoint.folder
    if isinstance(source, Path) and isinstance(destination, Path):
        inside = source.resolve() in destination.resolve().parents
    else:
        inside = str(destination).startswith(f"{source}/")
    if inside:
        raise InputError(f"the destination {destination} lies inside the source {source}")
    if isinstance(destination, Remote):
        require_writable(destination)
