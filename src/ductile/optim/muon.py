"""Muon on flat pieces.

Each exchange of the plan has four phases:

1. Every rank moves the momentum of its own slots, and forms their update direction.
2. An all-to-all brings each matrix's direction, whole, to its one worker.
3. Each worker orthogonalises its matrices.
4. An all-to-all takes the results back, and every rank updates its own slots.

Keeps the bits: phases 1 and 4 use only plain products and sums, never `alpha=` or `lerp`, whose fused multiply-add
rounds differently in a kernel's vector loop and its scalar tail.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ductile.kernels.cpu.library import call
from ductile.kernels.cpu.state import are_flat
from ductile.layout.chunks import chunks
from ductile.optim.adamw import cautiously
from ductile.optim.muon_plan import Matrix
from ductile.optim.newton_schulz import orthogonalise
from ductile.state.options import Muon, Role
from ductile.transport.group import Group


@dataclass(frozen=True, eq=False)
class MuonParameter:
    weight: Tensor
    gradient: Tensor
    momentum: Tensor
    first: bool  # this is its first update
    role: Role


def muon_update(
    parameters: Mapping[str, MuonParameter], plan: Sequence[Sequence[Matrix]], options: Muon, lr: float, group: Group
) -> None:
    """Collective."""
    for exchange in plan:
        matrices = sorted(exchange, key=lambda matrix: matrix.worker)
        lengths = [matrix.local.stop - matrix.local.start for matrix in matrices]
        sent, received = [0] * group.world, [0] * group.world
        outgoing = torch.empty(sum(lengths), dtype=options.dtype, device=group.device)
        for matrix, out in zip(matrices, outgoing.split(lengths), strict=True):
            _direction(parameters[matrix.name], matrix.local, options, out)
            sent[matrix.worker] += len(out)
        mine = [matrix for matrix in matrices if matrix.worker == group.rank]
        for rank, length in (part for matrix in mine for part in matrix.parts()):
            received[rank] += length

        incoming = group.all_to_all(outgoing, sent, received).wait()
        unread = list(incoming.split(received))
        for matrix in mine:
            fragments = []
            for rank, length in matrix.parts():
                fragments.append(unread[rank][:length])
                unread[rank] = unread[rank][length:]
            whole = torch.cat(fragments)
            for part in _parts(whole.view(matrix.piece.shape[-2:]), parameters[matrix.name].role):
                part.copy_(orthogonalise(part, options))
            for fragment, values in zip(fragments, whole.split([len(f) for f in fragments]), strict=True):
                fragment.copy_(values)
        updates = group.all_to_all(incoming, received, sent).wait()

        for matrix, update in zip(matrices, updates.split(lengths), strict=True):
            parameter = parameters[matrix.name]
            decay = options.weight_decay if parameter.role.decay else 0.0
            rate = lr * _scaling(matrix.piece.shape, parameter.role, options)
            _apply(parameter.weight[matrix.local], update, rate, lr * decay, options.cautious)


def _direction(parameter: MuonParameter, slots: slice, options: Muon, out: Tensor) -> None:
    beta = options.momentum
    if are_flat(wide := [parameter.momentum[slots], parameter.gradient[slots]], [out]):
        damped = 1.0 if parameter.first else 1 - options.dampening
        kept, ahead = (1 - beta, 1 - beta) if options.form == "ema" else (damped, 1.0)
        return call("muon_direction", *wide, out, len(out), beta, kept, ahead, options.nesterov)
    for stored, gradient, direction in chunks(parameter.momentum[slots], parameter.gradient[slots], out):
        gradient = gradient.float()
        if options.form == "ema":
            added = gradient = gradient * (1 - beta)
        else:
            added = gradient if parameter.first or not options.dampening else gradient * (1 - options.dampening)
        momentum = stored.float().mul_(beta).add_(added)
        if momentum is not stored:
            stored.copy_(momentum)
        direction.copy_((momentum * beta).add_(gradient) if options.nesterov else momentum)


def _parts(matrix: Tensor, role: Role) -> list[Tensor]:
    """Views of the logical [out, in] matrices that a stored matrix holds."""
    matrix = matrix.T if role.transposed else matrix
    return (
        [matrix[index :: role.parts] for index in range(role.parts)]
        if role.interleaved
        else [*matrix.chunk(role.parts)]
    )


def _scaling(shape: tuple[int, ...], role: Role, options: Muon) -> float:
    rows, columns = shape[-2:][:: -1 if role.transposed else 1]
    rows //= role.parts
    return 0.2 * math.sqrt(max(rows, columns)) if options.scaling == "adamw" else math.sqrt(max(1, rows / columns))


def _apply(weight: Tensor, update: Tensor, rate: float, decay: float, cautious: bool) -> None:
    if not (decay and cautious) and are_flat([weight], [update]):
        return call("muon_apply", weight, update, len(weight), 1 - decay, rate)
    for stored, direction in chunks(weight, update):
        values = stored.float()
        if decay and cautious:
            values.sub_(cautiously(values * decay, direction))
        elif decay:
            values.mul_(1 - decay)
        values.sub_(direction.to(torch.float32, copy=True).mul_(rate))
        if values is not stored:
            stored.copy_(values)
