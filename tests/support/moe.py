"""A small mixture of experts for the library, and its twin in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn

import ductile
from tests.support.toy import INNER, WIDTH, Block, Toy

EXPERTS = 5


def one_expert(weights, rows, dropout=0.0):
    inner = F.dropout(F.silu(F.linear(rows, weights["up"], weights["bias"])), dropout)
    return F.linear(inner, weights["down"]) * (weights["packed"] % 3 + 1).to(rows.dtype)


class OurExperts(ductile.Experts):
    dropout = 0.0

    def expert(self, weights, rows):
        return one_expert(weights, rows, self.dropout)


class PlainExperts(nn.Module):
    def forward(self, tokens, chosen, weights):
        torch.randint(2**62, ())  # Ductile draws the experts' seed here, which moves later dropout
        visits = tokens[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1)
        outputs = torch.zeros_like(visits)
        for expert in range(EXPERTS):
            (rows,) = (chosen.flatten() == expert).nonzero(as_tuple=True)
            own = {name: stack[expert].clone() for name, stack in self.named_parameters()}
            outputs = outputs.index_copy(0, rows, one_expert(own, visits.index_select(0, rows)))
        return (outputs.view(*chosen.shape, -1) * weights[..., None]).sum(dim=1)


class MoeBlock(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.router, self.shared, self.experts = nn.Linear(WIDTH, EXPERTS), Block(0.1), kind()
        self.experts.up = nn.Parameter(torch.randn(EXPERTS, INNER, WIDTH) / 3)
        self.experts.bias = nn.Parameter(torch.randn(EXPERTS, INNER) / 3)
        self.experts.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, INNER) / 9)
        self.experts.packed = nn.Parameter(torch.randint(256, (EXPERTS, WIDTH), dtype=torch.uint8), requires_grad=False)

    def forward(self, x):
        weights, chosen = (self.router(x) * 9).softmax(dim=1).topk(2)
        return self.shared(x) + self.experts(x * 1, chosen, weights)


def mixture(kind=OurExperts, seed=0):
    """Layers 0 and 2 have experts."""
    module = Toy(seed=seed)
    module.blocks[0], module.blocks[2] = MoeBlock(kind), MoeBlock(kind)
    return module


def degree_of(owners):
    lists = [
        edges for edges in (owners.values() if isinstance(owners, dict) else [owners]) if edges not in ("local", None)
    ]
    return len(lists[0]) - 1 if lists else 1


def shard(module, group, owners, **options):
    return ductile.shard(module, group, expert_degree=degree_of(owners), owners=owners, **options)
