"""Driving a sharded model from a test."""

import torch
from torch import nn

import ductile


def run_rounds(model, window, batches, per_round=None):
    per_round = per_round or model.group.world
    for first in range(0, len(batches), per_round):
        if mine := batches[first : first + per_round][model.group.rank :]:
            tokens, use, seed = mine[0]
            torch.manual_seed(seed)
            window.backward(model(tokens.to(model.group.device), use), count=len(tokens) - 1)
        else:
            window.idle()


def whole(model, pieces=None):
    """Collective. Each parameter's full tensor on the host, from the model's own pieces or from `pieces`."""
    pieces = pieces or model.pieces
    return dict(zip(pieces, _assemble(model, [*pieces.items()]), strict=True))


def whole_state(model, optimizer):
    """Collective. The weights, and every kind of optimizer state with its clock."""
    states = optimizer.record().states
    pieces = {name: (name, piece) for name, piece in model.pieces.items()}
    pieces |= {f"{kind}/{name}": (name, t) for name, held in states.items() for kind, t in held.tensors.items()}
    clocks = {f"clock/{name}": torch.tensor(held.clock) for name, held in states.items()}
    return dict(zip(pieces, _assemble(model, [*pieces.values()]), strict=True)) | clocks


def _assemble(model, pieces):
    """Like `model.full_tensor` for each (name, piece), but in a few collectives, which saves most of the time."""
    replica, mine = model.state.groups.replica, []
    for name, piece in pieces:
        model.placements[name].require_fits("piece", piece, piece.dtype)
        held = piece.detach().cpu()[: len(model.placements[name].piece.span)]
        mine.append(held.clone(memory_format=torch.contiguous_format).view(torch.uint8))
    names, sizes = zip(*replica.gather([[name for name, _ in pieces], [*map(len, mine)]]), strict=True)
    assert all(theirs == names[0] for theirs in names), "the ranks hold pieces of different parameters"
    padding = torch.zeros(max(map(sum, sizes)) + 1 - sum(map(len, mine)), dtype=torch.uint8)
    rows = replica.all_gather(torch.cat([*mine, padding])).wait()
    by_rank = [row[: sum(lengths)].split(lengths) for row, lengths in zip(rows, sizes, strict=True)]
    return [  # Owners hold consecutive experts, so a tensor is always its ranks' pieces in rank order.
        torch.cat([parts[index] for parts in by_rank]).view(piece.dtype).view(model.placements[name].piece.shape)
        for index, (name, piece) in enumerate(pieces)
    ]


def piece_of(tensor, rank, world):
    """The flat layout, written out independently."""
    slots = -(-tensor.numel() // world)
    padded = torch.cat([tensor.flatten(), tensor.new_zeros(slots * world - tensor.numel())])
    return padded[rank * slots : (rank + 1) * slots].clone()


def bag(group, tensors, **options):
    """A sharded model that is nothing but these parameters."""
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_parameter(name, nn.Parameter(tensor.clone()))
    return ductile.shard(module, group, **options)


def as_gradients(group, tensors):
    pieces = {name: piece_of(tensor, group.rank, group.world).to(group.device) for name, tensor in tensors.items()}
    return ductile.Gradients(pieces, ductile.Totals(1.0, 1, 1))
