"""Loading on any rank count. Each rank reads the bytes of its own pieces, and no others."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ductile.checkpoint.manifest import window_key
from ductile.checkpoint.reader import Checkpoint, Read
from ductile.checkpoint.save import require_same_model
from ductile.errors import StateError
from ductile.files.location import PathLike
from ductile.layout.piece import Piece
from ductile.optim.optimizer import Optimizer
from ductile.parallel.model import ShardedModel
from ductile.parallel.offload.link import HostLink
from ductile.parallel.window import Window
from ductile.state.optimizer_record import OptimizerRecord, ParameterState
from ductile.state.placement import require_same_names
from ductile.state.window_record import WindowRecord


def load(
    source: PathLike,
    model: ShardedModel,
    optimizer: Optimizer | None = None,
    window: Window | None = None,
    *,
    accept_options: bool = False,
    fold_replicas: bool = False,
) -> dict[str, Any]:
    """Collective. Restore a checkpoint, or the newest of a run folder, and return its `extra`.

    Everything is read and checked before anything is changed. The window takes the saved loss scale. `accept_options`
    is as for `Optimizer.load`. An open window of several replicas' floating sums fits another count only with
    `fold_replicas`, which adds their parts in order. Fixed sums fit any count, with the same bits.
    """
    with model.group.together() as vote:
        require_same_model(model, optimizer, window)
        checkpoint = Checkpoint(source)
        manifest = checkpoint.manifest
        vote.value = manifest.shards[0].digest
    vote.agreed("which checkpoint to load")

    base = model.state.hash_base() if manifest.base else None
    with model.group.together():
        if manifest.base and base:
            manifest.base.require_same_adapters(base)
        require_same_names(str(checkpoint.folder), manifest.parameters, model.placements)
        for name, placement in manifest.placements().items():
            placement.require_same_parameter(model.placements[name])
        if manifest.base and base:
            manifest.base.require_identity(base.identity)
        else:
            model.state.require_buffer_shapes(
                str(checkpoint.folder), {name: b.shape for name, b in manifest.buffers.items()}
            )
        if optimizer is not None and window is None and manifest.window and manifest.window.totals.microbatches:
            raise StateError(f"{checkpoint.folder} was saved inside a window. Pass a Window, or its gradients are lost")

        reads: list[Read] = []
        if window is not None:
            window_record = _plan_window(checkpoint, window, fold_replicas, reads)
        if optimizer is not None:
            optimizer_record = _plan_optimizer(checkpoint, model, reads)
        saved = [p for p in model.placements.values() if p.trainable or not base]
        weights = {p.name: _plan(checkpoint, f"weights/{p.name}", p.piece, reads) for p in saved}
        buffers = {name: torch.empty(b.shape, dtype=b.dtype, device="cpu") for name, b in manifest.buffers.items()}
        for name, buffer in buffers.items():
            reads.append((f"buffers/{name}", checkpoint.stored[f"buffers/{name}"].whole, buffer.view(-1)))
        checkpoint.read_all(reads)
        del reads  # Without these references, each piece is freed once it is adopted.
        if window is not None:
            window.check_record(window_record)
        if optimizer is not None:
            optimizer.check_record(optimizer_record, accept_options)

    model.adopt(weights, None if base else buffers)
    if optimizer is not None:
        optimizer.adopt(optimizer_record)
    if window is not None:
        window.adopt(window_record)
    return manifest.extra


def _plan(checkpoint: Checkpoint, key: str, piece: Piece, reads: list[Read], link: HostLink | None = None) -> Tensor:
    """Append the read of a piece to `reads`, and return the tensor that it will fill. With `link`, that is pinned."""
    dtype = checkpoint.stored[key].dtype
    out = link.zeros(piece.slots, dtype) if link else torch.empty(piece.slots, dtype=dtype, device="cpu")
    out[len(piece.span) :] = 0
    reads.append((key, piece.span, out))
    return out


def _plan_window(checkpoint: Checkpoint, window: Window, fold: bool, reads: list[Read]) -> WindowRecord:
    if (entry := checkpoint.manifest.window) is None:
        raise StateError(f"{checkpoint.folder} holds no window")
    saved, replicas = checkpoint.manifest.replicas, window.model.grid.replicas
    if entry.present and saved not in (1, replicas) and not (fold or entry.fixed):
        raise StateError(
            f"{checkpoint.folder} holds the pending sums of {saved} replicas, and the model has {replicas}. "
            "Pass fold_replicas=True to add them up, which changes the rounding"
        )
    header = replace(window.header(), totals=entry.totals, dtype=entry.dtype, scale=entry.scale, fixed=entry.fixed)
    sums = {}
    for name in entry.present:
        piece = window.model.placements[name].piece
        if saved == replicas:
            sums[name] = _plan(checkpoint, window_key(name, header.replica or 0), piece, reads)
            continue
        sums[name] = torch.zeros(piece.slots, dtype=entry.stored_dtype, device="cpu")
        checkpoint.read_window(name, header.replica or 0, replicas, piece.span, sums[name])
    return header.join(sums)


def _plan_optimizer(checkpoint: Checkpoint, model: ShardedModel, reads: list[Read]) -> OptimizerRecord:
    if (entry := checkpoint.manifest.optimizer) is None:
        raise StateError(f"{checkpoint.folder} holds no optimizer")
    states = {}
    for name, clock in entry.clocks.items():
        placement = model.placements[name]
        kinds = entry.options.state_dtypes(placement, entry.roles[name])
        tensors = {
            kind: _plan(checkpoint, f"optimizer/{kind}/{name}", placement.piece, reads, model.state.link)
            for kind in kinds
        }
        states[name] = ParameterState(clock, tensors)
    return OptimizerRecord(entry.options, model.state.floating, entry.roles, states)
