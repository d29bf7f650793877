"""Your own module and loop. Stop it, start it again on another number of ranks, and it ends on the same bits.

    torchrun --standalone --nproc-per-node 2 examples/own_loop.py runs/own 23
    torchrun --standalone --nproc-per-node 3 examples/own_loop.py runs/own 100

The arguments are the run folder, and the microbatch to stop at.
"""

import sys

import torch
from torch import nn

import ductile

MICROBATCHES_A_STEP = 5


class Regression(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(8, 64), nn.Linear(64, 1)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1)) for _ in range(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        for layer in self.layers:
            x = x + layer(x)
        return self.last(x)[:, 0]


def microbatch(number: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and targets that depend on the microbatch's number, never on the rank."""
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(number))
    return x, x.sin().sum(dim=1)


def main(run: str, stop_at: int) -> None:
    with ductile.start() as group:
        with torch.device("meta"):
            module = Regression()
        model = ductile.shard(module, group, weights=ductile.random_weights(module, seed=0))
        optimizer = ductile.Optimizer(model, ductile.AdamW(lr=1e-2), clip=1.0)
        window = ductile.Window(model)
        history = ductile.History(run)
        done = resumed_at = ductile.load(run, model, optimizer, window)["done"] if history.newest() else 0

        while done < stop_at:
            step, within = divmod(done, MICROBATCHES_A_STEP)
            in_round = min(group.world, MICROBATCHES_A_STEP - within, stop_at - done)
            if group.rank < in_round:
                x, y = (tensor.to(group.device) for tensor in microbatch(done + group.rank))
                ductile.seed_microbatch(0, step, within + group.rank)
                window.backward((model(x) - y).square().sum(), count=len(y))
            else:
                window.idle()
            done += in_round
            if done % MICROBATCHES_A_STEP == 0:
                loss = window.totals.mean_loss
                optimizer.step(window.finish())
                if group.rank == 0:
                    print(f"step {step + 1}: loss {loss}")

        if done > resumed_at:
            ductile.save(
                history.path(*divmod(done, MICROBATCHES_A_STEP)), model, optimizer, window, extra={"done": done}
            )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
