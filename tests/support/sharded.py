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
    return {name: model.full_tensor(name, piece).cpu() for name, piece in (pieces or model.pieces).items()}


def whole_state(model, optimizer):
    """Weights, and every kind of optimizer state with its clock."""
    state = whole(model)
    for name, held in optimizer.record().states.items():
        state[f"clock/{name}"] = torch.tensor(held.clock)
        state.update({f"{kind}/{name}": model.full_tensor(name, t).cpu() for kind, t in held.tensors.items()})
    return state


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
