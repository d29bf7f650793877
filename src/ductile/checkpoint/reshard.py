"""Rewriting a checkpoint for another rank count, in one process and a few megabytes."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from ductile.checkpoint.manifest import shard_name
from ductile.checkpoint.reader import Checkpoint, Progress, no_progress
from ductile.checkpoint.save import write_manifest
from ductile.errors import InputError
from ductile.files.durable import PathLike, local_path, new_folder
from ductile.files.header import CHECKSUMS
from ductile.files.writer import Seal, TensorWriter

MAX_RANKS = 100_000
_OPEN_FILES = 128  # written side by side, so that a source chunk is read once for all the small pieces in it


def reshard(source: PathLike, destination: PathLike, ranks: int, progress: Progress = no_progress) -> Path:
    """Write the checkpoint that `ranks` ranks would have saved. The source is only read; the result appears whole."""
    if not 1 <= ranks <= MAX_RANKS:
        raise InputError(f"the rank count must be from 1 to {MAX_RANKS:,}, not {ranks}")
    checkpoint, folder = Checkpoint(source), local_path(destination)
    require_outside(folder, checkpoint)
    checkpoint.check_files()
    attachments = checkpoint.attachments()
    manifest = replace(checkpoint.manifest, ranks=ranks)
    header, tensors = manifest.shard_header(), manifest.tensors()
    done, total = 0, sum(stored.nbytes for stored in tensors.values())
    seals: list[Seal] = []
    with new_folder(folder) as partial:
        for first in range(0, ranks, _OPEN_FILES):
            with ExitStack() as stack:
                batch = range(first, min(first + _OPEN_FILES, ranks))
                writers = [stack.enter_context(TensorWriter(partial / shard_name(rank), header)) for rank in batch]
                for key in (key for key in header.entries if key != CHECKSUMS):
                    piece, slots = tensors[key].piece, tensors[key].piece.slots
                    for rank, writer in zip(batch, writers, strict=True):
                        span = piece.span_of(rank)
                        for part in checkpoint.stream(key, span):
                            writer.write(part)
                            done += part.nbytes
                        if len(span) < slots:
                            writer.write(torch.zeros(slots - len(span), dtype=tensors[key].dtype))
                    progress(done, total)
                seals += [writer.finish() for writer in writers]
        write_manifest(partial, replace(manifest, shards=tuple(seals)), attachments)
    return folder


def require_outside(destination: Path, checkpoint: Checkpoint) -> None:
    if checkpoint.folder.resolve() in destination.resolve().parents:
        raise InputError(f"the destination {destination} lies inside the source {checkpoint.folder}")
