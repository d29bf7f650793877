"""Saving. Each rank writes its own file; rank 0 then writes the manifest and commits the folder."""

import functools
import json
import math
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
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
    contents_of,
    seal_of,
    shard_name,
    window_key,
)
from ductile.checkpoint.staging import Loan, Staging, surely_finite
from ductile.errors import InputError, NonFiniteError, StorageError
from ductile.files.draft import Draft
from ductile.files.durable import names_in, replace_file, writing
from ductile.files.location import Location, PathLike, locate
from ductile.files.writer import Seal, write_tensors
from ductile.layout.copy import copy_from_whole
from ductile.layout.piece import Piece
from ductile.optim.norm import largest_magnitudes
from ductile.optim.optimizer import Optimizer
from ductile.parallel.model import ShardedModel
from ductile.parallel.window import Window
from ductile.state.background import background
from ductile.state.fixed_point import FixedPoint
from ductile.state.window_record import Totals
from ductile.transport.device import synchronize
from ductile.transport.group import Group

_STAGING: weakref.WeakKeyDictionary[ShardedModel, Staging] = weakref.WeakKeyDictionary()


def save(
    path: PathLike,
    model: ShardedModel,
    optimizer: Optimizer | None = None,
    window: Window | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
    attachments: Mapping[str, bytes] | None = None,
    adapters_only: bool = False,
    before_commit: Callable[[], None] = lambda: None,
) -> Location:
    """Collective. Write a checkpoint to a new folder that all ranks can reach. It appears whole, or not at all.

    `extra` is any JSON data, such as your data position, and `attachments` are small files; rank 0's are kept. State
    that holds an infinity or a NaN raises `NonFiniteError`, and nothing is written. With `adapters_only`, a hash stands
    for the frozen weights, and `load` needs a model that already has them. Rank 0 calls `before_commit` once all
    shards are written, and an exception from it cancels the save.
    """
    collected = _collect(path, model, optimizer, window, extra, attachments, adapters_only)
    return _write(model.group, *collected, before_commit)


def save_in_background(
    path: PathLike,
    model: ShardedModel,
    optimizer: Optimizer | None = None,
    window: Window | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
    attachments: Mapping[str, bytes] | None = None,
    adapters_only: bool = False,
    before_commit: Callable[[], None] = lambda: None,
) -> Future[Location]:
    """Like `save`, but returns once the state is checked and copied. Each rank must wait for the result before exiting.

    The copy goes to host buffers that live as long as the model. If an earlier save still needs them, this waits.
    Weights and optimizer state that are offloaded are not copied: the next optimizer step waits until they are written.
    """
    staging = _STAGING.setdefault(model, Staging())
    collected = _collect(path, model, optimizer, window, extra, attachments, adapters_only, staging)
    loan = Loan(_offloaded(model, collected[2]))
    # `background` copies its tensor arguments, so the partial hides these from it.
    write = functools.partial(_write, model.group.background, *collected, before_commit, loan.give_back)
    staging.user = future = background(write)
    if model.state.link:
        model.state.being_saved = returned = loan.returned
        future.add_done_callback(lambda _: returned.set())  # if it fails before it reads
    return future


def _collect(
    path: PathLike,
    model: ShardedModel,
    optimizer: Optimizer | None,
    window: Window | None,
    extra: Mapping[str, Any] | None,
    attachments: Mapping[str, bytes] | None,
    adapters_only: bool,
    staging: Staging | None = None,
) -> tuple[Location, Manifest, dict[str, Tensor], dict[str, bytes]]:
    """Collective. Check the state, and return the folder, the manifest, this rank's tensors and the attachments."""
    group, files = model.group, dict(attachments or {})
    with group.together() as vote:
        folder = locate(path)
        require_same_model(model, optimizer, window)
        model.state.require_weights()
        if window is not None:
            window.require_intact()
        for name in files:
            check_attachment_name(name)
        _as_json(extra)
        vote.value = [folder.name, optimizer is not None, window and window.totals.microbatches, adapters_only]
    vote.agreed("what to save, or where")

    if adapters_only:
        model.state.hash_base()
    # Without `exact` the ranks' buffers may differ. Save rank 0's, not a mixture of slices from several ranks.
    buffers = {
        name: group.broadcast(buffer.clone(memory_format=torch.contiguous_format))
        for name, buffer in ({} if adapters_only else model.saved_buffers()).items()
    }
    with group.together() as vote:
        manifest, tensors = describe(model, optimizer, window, extra, adapters_only, buffers=buffers)
        trained = unseen = _trained(model, optimizer, window)
        finite = True
        if staging is not None:
            lent = _offloaded(model, tensors)
            copies, finite = staging.copy({key: tensor for key, tensor in tensors.items() if key not in lent}, trained)
            tensors |= copies
            unseen = {key: piece for key, piece in trained.items() if key not in copies}
        vote.value = finite and surely_finite(unseen.values())
        synchronize(group.device)
        group.require_no_failure()
    if not all(vote.values):
        for key, largest in zip(trained, largest_magnitudes(list(trained.values()), group), strict=True):
            if largest == math.inf:
                raise NonFiniteError(f"{key} holds an infinity or a NaN; nothing was saved")
    return folder, manifest, tensors, files


def _offloaded(model: ShardedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of a GPU rank's tensors that are in host memory, and stay as they are until the next optimizer step."""
    steady = ("weights/", "optimizer/") if model.state.link else ()
    return {key: tensor for key, tensor in tensors.items() if key.startswith(steady) and tensor.is_cpu}


def describe(
    model: ShardedModel,
    optimizer: Optimizer | None,
    window: Window | None,
    extra: Mapping[str, Any] | None,
    adapters_only: bool,
    *,
    one_replica: bool = False,
    buffers: Mapping[str, Tensor] | None = None,
) -> tuple[Manifest, dict[str, Tensor]]:
    """The manifest, still without its files, and the live tensors of this rank's shard file. It does not communicate.

    With `one_replica`, the checkpoint is that of this rank's replica alone, with an empty window; the live one may be
    half way through a backward pass. `adapters_only` needs an earlier call of `model.state.hash_base()`. `buffers` are
    saved in place of this rank's own.
    """
    grid, base = model.grid, None
    ranks, replicas = (grid.replica_ranks, 1) if one_replica else (grid.ranks, grid.replicas)
    rank = grid.rank_in_replica(model.group.rank) if one_replica else model.group.rank
    if adapters_only:
        base, buffers = model.state.hashed_base(), {}
    elif buffers is None:
        buffers = model.saved_buffers()

    tensors = {f"weights/{name}": piece for name, piece in model.pieces.items()}
    tensors |= _trained(model, optimizer, None if one_replica else window)
    for name, buffer in buffers.items():
        piece = Piece(tuple(buffer.shape), grid.rank_in_replica(rank), grid.replica_ranks)
        tensors[f"buffers/{name}"] = buffer.new_zeros(piece.slots)
        copy_from_whole(buffer, piece.span, tensors[f"buffers/{name}"])
    optimizer_entry = window_entry = None
    if optimizer is not None:
        states = optimizer.view().states
        # The clocks are in the model's order, so that a checkpoint does not show which parameter was reached first.
        clocks = {name: states[name].clock for name in model.placements if name in states}
        optimizer_entry = OptimizerEntry(optimizer.options, dict(optimizer.roles), clocks)
    if window is not None:
        present = tuple(name for name in model.placements if f"window/{name}" in tensors)
        window_entry = _window_entry(window, present, empty=one_replica)

    manifest = Manifest(
        ranks,
        {
            name: TensorEntry(p.piece.shape, p.dtype, p.trainable, p.aliases, p.layer)
            for name, p in model.placements.items()
        },
        {name: TensorEntry(tuple(buffer.shape), buffer.dtype) for name, buffer in buffers.items()},
        optimizer_entry,
        window_entry,
        _as_json(extra),
        ownership=model.ownership,
        base=base,
        replicas=replicas,
    )
    mine = {window_key(name, grid.replica_of(rank)): f"window/{name}" for name in model.placements}
    return manifest, {key: tensors[mine.get(key, key)] for key in manifest.held_by(rank)}


def _window_entry(window: Window, present: tuple[str, ...], *, empty: bool) -> WindowEntry:
    if empty:
        fixed = FixedPoint(window.forecast) if window.sums == "fixed" else None
        return WindowEntry(window.dtype, window.scale, Totals(), (), fixed)
    fixed = window.header().fixed
    for name in (name for name in present if fixed and fixed.peaks[name] == math.inf):  # Integers cannot show it.
        raise NonFiniteError(f"window/{name} holds an infinity or a NaN; nothing was saved")
    return WindowEntry(window.dtype, window.scale, window.totals, present, fixed)


def _trained(model: ShardedModel, optimizer: Optimizer | None, window: Window | None) -> dict[str, Tensor]:
    """The pieces that training changes, in the same order on every rank."""
    pieces = {f"weights/{name}": model.pieces[name] for name, p in model.placements.items() if p.trainable}
    states = optimizer.view().states if optimizer is not None else {}
    for name in (name for name in model.placements if name in states):
        pieces |= {f"optimizer/{kind}/{name}": tensor for kind, tensor in states[name].tensors.items()}
    if window is not None:
        pieces |= {f"window/{name}": piece for name, piece in window.view().gradients.items()}
    return pieces


def _as_json(extra: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(extra or {}), allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"`extra` must be JSON data: {error}") from None


def require_same_model(model: ShardedModel, optimizer: Optimizer | None, window: Window | None) -> None:
    if any(part is not None and part.model is not model for part in (optimizer, window)):
        raise InputError("the optimizer and the window must be those of the model that is given with them")


@torch.no_grad()
def _write(
    group: Group,
    folder: Location,
    manifest: Manifest,
    tensors: Mapping[str, Tensor],
    files: Mapping[str, bytes],
    before_commit: Callable[[], None],
    after_reading: Callable[[], None] = lambda: None,
) -> Location:
    draft = Draft(folder, contents_of(files))
    with group.together():
        if group.rank == 0:
            draft.begin()
    try:
        with group.together() as vote, writing(folder / shard_name(group.rank)):
            if not draft.is_visible():
                raise InputError(f"{folder.parent} is not the folder that rank 0 sees. All ranks must share it")
            seal = write_tensors(draft.folder / shard_name(group.rank), tensors)
            after_reading()
            vote.value = [seal.size, seal.digest]
        with group.together(), writing(folder):
            if group.rank == 0:
                before_commit()
                if not {*map(shard_name, range(group.world))} <= {*names_in(draft.folder)}:
                    raise StorageError(f"could not write {folder}: its files were removed before it was whole")
                write_manifest(draft.folder, replace(manifest, shards=tuple(Seal(*s) for s in vote.values)), files)
                draft.commit()
    finally:
        if group.rank == 0:
            draft.abandon()
    return folder


def write_manifest(folder: Location, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    """Write the attachments, and then the manifest. Each file appears atomically."""
    for name, data in files.items():
        replace_file(folder / ATTACHMENTS / name, data)
    replace_file(folder / MANIFEST, replace(manifest, attachments={n: seal_of(d) for n, d in files.items()}).encode())
