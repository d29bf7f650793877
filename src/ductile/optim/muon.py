"""Muon on flat pieces.

Each exchange of the plan has four phases:

1. Every rank updates the momentum of its own elements, and computes their update direction.
2. An all-to-all brings each matrix's direction, whole, to the one rank that is its worker.
3. Each worker orthogonalises its matrices.
4. An all-to-all takes the results back, and every rank updates its own elements.

Every rank makes both all-to-alls, even if it has no elements or no matrices in the exchange.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ductile.kernels.updates import MomentumPiece, UpdatePiece, apply_updates, move_momentum
from ductile.layout.piece import Shape
from ductile.optim.muon_exchange import Exchange, MatrixBatch
from ductile.optim.newton_schulz import orthogonalise_all
from ductile.optim.step_gradients import StepGradients
from ductile.parallel.offload.streaming import Row, part_of, stream_batches
from ductile.state.options import Muon, Role
from ductile.transport.group import Group


@dataclass(frozen=True, eq=False)
class MuonParameter:
    weight: Tensor
    gradient: Tensor
    momentum: Tensor
    copy: Tensor | None  # the stored 16-bit piece, if `weight` is its fp32 master
    factor: float  # multiplies the gradient, to clip it
    first: bool  # whether this is the parameter's first update
    shape: Shape
    role: Role


def muon_update(
    parameters: Mapping[str, MuonParameter],
    gradients: StepGradients,
    plan: Sequence[Exchange],
    options: Muon,
    lr: float,
    group: Group,
) -> None:
    """Collective. Apply one Muon step to the parameters, in place. State in host memory travels by exchange."""
    rows = {name: (p.weight, p.gradient, p.momentum, p.copy) for name, p in parameters.items()}

    def update(number: int, parts: Sequence[Row]) -> None:
        names = [name for name, _ in plan[number].slots]
        held = [
            replace(parameters[name], weight=weight, gradient=gradient, momentum=momentum, copy=copy)
            for name, (weight, gradient, momentum, copy) in zip(names, parts, strict=True)
        ]
        gradients.prepare(names, [p.gradient for p in held])
        _run_exchange(plan[number], held, options, lr, group)

    batched = [[part_of(rows[name], slots) for name, slots in exchange.slots] for exchange in plan]
    stream_batches(gradients.link, batched, ["update", "read", "update", "write"], update)


def _run_exchange(exchange: Exchange, held: Sequence[MuonParameter], options: Muon, lr: float, group: Group) -> None:
    """Collective. The tensors of `held` are the exchange's slots of each parameter."""
    lookahead = None if not options.nesterov else 1 - options.momentum if options.form == "ema" else 1.0
    lengths = [len(p.weight) for p in held]
    outgoing = torch.empty(sum(lengths), dtype=options.dtype, device=group.device)
    moving = [
        MomentumPiece(p.momentum, p.gradient, direction, p.factor, _gradient_weight(p, options))
        for p, direction in zip(held, outgoing.split_with_sizes(lengths), strict=True)
    ]
    move_momentum(moving, options.momentum, lookahead)

    incoming = group.all_to_all(outgoing, exchange.sent, exchange.received).wait()
    for batch in exchange.batches:
        _orthogonalise(incoming, batch, options)
    updates = group.all_to_all(incoming, exchange.received, exchange.sent).wait()

    changing = []
    for p, update in zip(held, updates.split_with_sizes(lengths), strict=True):
        rate, decay = lr * _scaling(p.shape, p.role, options), lr * options.weight_decay if p.role.decay else 0.0
        changing.append(UpdatePiece(p.weight, update, p.copy, rate, decay))
    apply_updates(changing, options.cautious)


def _gradient_weight(parameter: MuonParameter, options: Muon) -> float:
    """The gradient's weight in the momentum."""
    if options.form == "ema":
        return 1 - options.momentum
    return 1.0 if parameter.first else 1 - options.dampening


def _orthogonalise(incoming: Tensor, batch: MatrixBatch, options: Muon) -> None:
    """Orthogonalise a batch's matrices where they lie in `incoming`."""
    fragments = [incoming[fragment] for fragment in batch.fragments]
    whole = torch.cat(fragments) if len(fragments) > 1 else fragments[0]
    orthogonalise_all(_parts(whole.view(-1, *batch.shape), batch.role), options)
    if len(fragments) > 1:
        torch.split_with_sizes_copy(whole, [len(fragment) for fragment in fragments], out=fragments)


def _parts(stored: Tensor, role: Role) -> Tensor:
    """A view [count, parts, out, in] of the logical matrices that a batch of stored matrices holds."""
    stored = stored.mT if role.transposed else stored
    if role.interleaved:
        return stored.unflatten(1, (-1, role.parts)).transpose(1, 2)
    return stored.unflatten(1, (role.parts, -1))


def _scaling(shape: Shape, role: Role, options: Muon) -> float:
    """The factor on the learning rate for a matrix of this shape."""
    rows, columns = shape[-2:][:: -1 if role.transposed else 1]
    rows //= role.parts
    return 0.2 * math.sqrt(max(rows, columns)) if options.scaling == "adamw" else math.sqrt(max(1, rows / columns))
