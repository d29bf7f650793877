"""A little training on a GPU's ranks with the library, whose offload level may change inside a window."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch

import ductile
from ductile.optim import muon_plan
from ductile.parallel.offload import streaming
from ductile.parallel.replicas import reducer
from tests.support import moe
from tests.support.sharded import whole_state
from tests.support.toy import Toy, microbatches

LEVELS = "none", "optimizer", "all"
BATCHES = microbatches([5, 9, 3], uses=[None, [0, 2], None])
"""Those of each window. One of them skips a unit."""


@dataclass(frozen=True)
class Setup:
    mixture: bool = False
    muon: bool = False
    owners: list | None = None
    sharding: dict = field(default_factory=lambda: {"compute_dtype": torch.bfloat16})
    window: dict = field(default_factory=dict)
    optimizer: dict = field(default_factory=lambda: {"clip": 0.5})

    def build(self, group, offload):
        module = moe.mixture() if self.mixture else Toy(dropout=0.1)
        module.blocks[1].norm.requires_grad_(False)
        matrices = {n: p.ndim for n, p in module.named_parameters() if n.endswith(("up.weight", "experts.down"))}
        roles = {name: ductile.Role("muon", stack=dims == 3) for name, dims in matrices.items()}
        model = moe.shard(module, group, self.owners, offload=offload, **self.sharding)
        muon = {"muon": ductile.Muon(steps=1), "roles": roles}
        optimizer = ductile.Optimizer(model, **self.optimizer, **muon if self.muon else {})
        return model, optimizer, ductile.Window(model, **self.window)


@contextmanager
def small_batches():
    """So that a tensor spans several batches, and a batch holds several tensors."""
    with (
        mock.patch.object(streaming, "BATCH_ELEMENTS", 3001),
        mock.patch.object(reducer, "GPU_CHUNK", 5003),
        mock.patch.object(muon_plan, "GPU_EXCHANGE_ELEMENTS", 1000),
    ):
        yield


def run_microbatches(window, batches):
    model = window.model
    for first in range(0, len(batches), model.grid.data_ranks):
        if mine := batches[first : first + model.grid.data_ranks][window.turn :]:
            tokens, use, seed = mine[0]
            torch.manual_seed(seed)
            window.backward(model(tokens.to(model.group.device, non_blocking=True), use), count=len(tokens) - 1)
        else:
            window.idle()


def train(group, setup, first, second=None, folder=None):
    """Two steps. With `second`, a checkpoint carries the second window to that level, before its last microbatch."""
    with small_batches():
        model, optimizer, window = state = setup.build(group, first)
        run_microbatches(window, BATCHES)
        norms = [optimizer.step(window.finish())]
        run_microbatches(window, BATCHES[:2])
        if second:
            ductile.save(folder / f"{first} to {second}", *state)
            model, optimizer, window = state = setup.build(group, second)
            ductile.load(folder / f"{first} to {second}", *state)
        run_microbatches(window, BATCHES[2:])
        norms.append(optimizer.step(gradients := window.finish()))
        clipped = {f"gradient/{name}": piece.cpu().clone() for name, piece in gradients.pieces.items()}
    return whole_state(model, optimizer) | clipped | {"norms": torch.tensor(norms, dtype=torch.float64)}
