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

CHANGING = ("all", "optimizer"), ("optimizer", "all", "all")
"""The level of each round of two windows. A checkpoint carries the state from one level to the next."""
UNCHANGED = ("none", "none"), ("none", "none", "none")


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


def run_round(window, seed=0, *, full=True):
    """A round that is not `full` has one microbatch, which skips a unit."""
    model = window.model
    batches = microbatches(range(3, 3 + model.grid.data_ranks), seed) if full else microbatches([5], seed, [[0, 2]])
    if mine := batches[window.turn :]:
        tokens, use, seed = mine[0]
        torch.manual_seed(seed)
        window.backward(model(tokens.to(model.group.device, non_blocking=True), use), count=len(tokens) - 1)
    else:
        window.idle()


def train(group, setup, windows, folder):
    """Returns the state, the last clipped gradients, the norms, and the loss of a last forward pass."""
    level, numbers = windows[0][0], []
    with small_batches():
        model, optimizer, window = state = setup.build(group, level)
        for step, levels in enumerate(windows):
            for number, wanted in enumerate(levels):
                if wanted != level:
                    path, level = ductile.save(folder / f"step {step}", *state), wanted
                    model, optimizer, window = state = setup.build(group, level)
                    ductile.load(path, *state)
                run_round(window, 10 * step + number, full=number != 1)
            numbers.append(optimizer.step(gradients := window.finish()))
        clipped = {f"gradient/{name}": piece.cpu().clone() for name, piece in gradients.pieces.items()}
        with torch.no_grad():
            numbers.append(model(torch.arange(4, device=group.device)).item())
    return whole_state(model, optimizer) | clipped | {"numbers": torch.tensor(numbers, dtype=torch.float64)}


def stack(group, offload, layers=3, width=16, **options):
    """A model whose units are one matrix each, in fp32 and computed in bf16, with its optimizer and its window."""
    torch.manual_seed(0)
    module = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(layers)))
    model = ductile.shard(module, group, compute_dtype=torch.bfloat16, offload=offload, **options)
    return model, ductile.Optimizer(model, clip=0.01), ductile.Window(model)


def feed(window):
    """One round of a `stack`."""
    width = window.model.module[0].in_features
    window.backward(window.model(torch.ones(1, width, device=window.model.group.device)).float().sum(), count=3)
