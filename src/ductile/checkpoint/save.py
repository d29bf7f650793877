"""Saving. Each rank writes its own file; rank 0 then writes the manifest and commits the folder by renaming it."""

import json
import math
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ductile.checkpoint.manifest import (
    ATTACHMENTS,
    MANIFEST,
    Manifest,
    OptimizerEntry,
    TensorEntry,
    WindowEntry,
    check_attachment_name,
    seal_of,
    shard_name,
    window_key,
)
from ductile.errors import InputError, NonFiniteError
from ductile.files.durable import (
    PathLike,
    abandon_folder,
    begin_folder,
    commit_folder,
    local_path,
    partial_path,
    write_synced,
    writing,
)
from ductile.files.writer import Seal, write_tensors
from ductile.layout.copy import copy_from_whole
from ductile.layout.piece import Piece
from ductile.optim.norm import largest_magnitudes
from ductile.optim.optimizer import Optimizer
from ductile.parallel.model import ShardedModel
from ductile.parallel.window import Window
from ductile.state.background import background
from ductile.transport.group import Group


def save(
    path: PathLike,
    model: ShardedModel,
    optimizer: Optimizer | None = None,
    window: Window | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
    attachments: Mapping[str, bytes] | None = None,
    adapters_only: bool = False,
) -> Path:
    """Collective. Write a checkpoint to a new folder that all ranks can reach. It appears whole, or not at all.

    `extra` is any JSON data, such as your data position, and `attachments` are small files; rank 0's are kept. State
    that holds an infinity or a NaN raises `NonFiniteError`, and nothing is written. With `adapters_only`, a hash stands
    for the frozen weights, and `load` needs a model that already has them.
    """
    return _write(model.group, *_collect(path, model, optimizer, window, extra, attachments, adapters_only))


def save_in_background(
    path: PathLike,
    model: ShardedModel,
    optimizer: Optimizer | None = None,
    window: Window | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
    attachments: Mapping[str, bytes] | None = None,
    adapters_only: bool = False,
) -> Future[Path]:
    """As `save`, but returns once the state is copied to host memory. Each rank must wait for it before exiting."""
    return background(
        _write, model.group.background, *_collect(path, model, optimizer, window, extra, attachments, adapters_only)
    )


def _collect(
    path: PathLike,
    model: ShardedModel,
    optimizer: Optimizer | None,
    window: Window | None,
    extra: Mapping[str, Any] | None,
    attachments: Mapping[str, bytes] | None,
    adapters_only: bool,
) -> tuple[Path, Manifest, dict[str, Tensor], dict[str, bytes]]:
    group, files = model.group, dict(attachments or {})
    with group.together() as vote:
        folder = local_path(path)
        require_same_model(model, optimizer, window)
        model._require_weights()
        if window is not None:
            window._require_whole()
        for name in files:
            check_attachment_name(name)
        try:
            data = json.loads(json.dumps(dict(extra or {}), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InputError(f"`extra` must be JSON data: {error}") from None
        vote.value = [folder.name, optimizer is not None, window and window.totals.microbatches, adapters_only]
    vote.agreed("what to save, or where")

    tensors = {f"weights/{name}": piece for name, piece in model.pieces.items()}
    trained = {f"weights/{name}": model.pieces[name] for name, p in model.placements.items() if p.trainable}
    base = model._base() if adapters_only else None
    buffers = {} if base else model._buffers()
    for name, buffer in buffers.items():
        piece = Piece(tuple(buffer.shape), model._replica.rank, model._replica.world)
        tensors[f"buffers/{name}"] = buffer.new_zeros(piece.slots)
        # Without `exact` the ranks' buffers may differ, and slices of several would be nobody's.
        copy_from_whole(
            group.broadcast(buffer.clone(memory_format=torch.contiguous_format)), piece.span, tensors[f"buffers/{name}"]
        )
    optimizer_entry = window_entry = None
    if optimizer is not None:
        states = optimizer._view().states
        # In the model's order, so that a checkpoint does not show which parameter was reached first.
        clocks = {name: states[name].clock for name in model.placements if name in states}
        optimizer_entry = OptimizerEntry(optimizer.options, dict(optimizer.roles), clocks)
        trained |= {f"optimizer/{kind}/{name}": t for name in clocks for kind, t in states[name].tensors.items()}
    if window is not None:
        sums = window._view().gradients
        window_entry = WindowEntry(window.dtype, window.scale, window.totals, tuple(sums))
        trained |= {f"window/{name}": piece for name, piece in sums.items()}
    for key, largest in zip(trained, largest_magnitudes(list(trained.values()), group), strict=True):
        if largest == math.inf:
            raise NonFiniteError(f"{key} holds an infinity or a NaN; nothing was saved")

    manifest = Manifest(
        group.world,
        {
            name: TensorEntry(p.piece.shape, p.dtype, p.trainable, p.aliases, p.layer)
            for name, p in model.placements.items()
        },
        {name: TensorEntry(tuple(buffer.shape), buffer.dtype) for name, buffer in buffers.items()},
        optimizer_entry,
        window_entry,
        data,
        ownership=model.ownership,
        base=base,
        replicas=model.grid.replicas,
    )
    tensors |= trained
    mine = {window_key(name, group.rank // manifest.replica_ranks): f"window/{name}" for name in model.placements}
    return folder, manifest, {key: tensors[mine.get(key, key)] for key in manifest.held_by(group.rank)}, files


def require_same_model(model: ShardedModel, optimizer: Optimizer | None, window: Window | None) -> None:
    if any(part is not None and part.model is not model for part in (optimizer, window)):
        raise InputError("the optimizer and the window must be those of the model that is given with them")


@torch.no_grad()
def _write(
    group: Group, folder: Path, manifest: Manifest, tensors: Mapping[str, Tensor], files: Mapping[str, bytes]
) -> Path:
    with group.together():
        if group.rank == 0:
            begin_folder(folder)
    partial = partial_path(folder)
    try:
        with group.together() as vote, writing(folder / shard_name(group.rank)):
            if not partial.is_dir():
                raise InputError(f"{folder.parent} is not the folder that rank 0 sees. All ranks must share it")
            seal = write_tensors(partial / shard_name(group.rank), tensors)
            vote.value = [seal.size, seal.digest]
        with group.together(), writing(folder):
            if group.rank == 0:
                write_manifest(partial, replace(manifest, shards=tuple(Seal(*seal) for seal in vote.values)), files)
                commit_folder(folder)
    finally:
        if group.rank == 0:
            abandon_folder(folder)
    return folder


def write_manifest(folder: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    """The attachments, and then the manifest."""
    for name, data in files.items():
        write_synced(folder / ATTACHMENTS / name, data)
    write_synced(folder / MANIFEST, replace(manifest, attachments={n: seal_of(d) for n, d in files.items()}).encode())
