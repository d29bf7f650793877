"""What the peers' ranks share: the device, and a training loop that logs what `ductile train` logs."""

import json
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.harness.devices import CUDA, now
from benchmarks.harness.work import Work
from ductile.training.machine import peak_memory_mb

CLIP = 1.0


def take_device() -> torch.device:
    torch.set_num_threads(1)
    if not CUDA:
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    return device


def compiled(function: Any, device: torch.device) -> Any:
    """A rehearsal on a CPU traces the same graphs, and generates no code for them."""
    return torch.compile(function, dynamic=False, backend="inductor" if device.type == "cuda" else "aot_eager")


def train(
    work: Work, device: torch.device, gradients: Callable[[Tensor], Iterable[Tensor]], update: Callable[[], None]
) -> list[dict[str, float]]:
    """Collective. `gradients` runs this rank's [microbatches, 1, length] forward and backward, and yields each loss."""
    rows = torch.tensor([json.loads(line)["input_ids"] for line in work.data.read_text().splitlines()], device=device)
    return train_on(rows[:, None], work.step_rows * (work.length - 1), work, device, gradients, update)


def train_on(
    microbatches: Any,
    targets: int,
    work: Work,
    device: torch.device,
    gradients: Callable[[Any], Iterable[Tensor]],
    update: Callable[[], None],
) -> list[dict[str, float]]:
    """Collective. Like `train`, given all ranks' microbatches and their number of targets."""
    mine, steps = microbatches[dist.get_rank() :: work.ranks], []
    for _ in range(work.steps):
        started = now(device)
        total = sum(loss.detach().float() for loss in gradients(mine))
        dist.all_reduce(total)
        updating = now(device)
        update()
        ended = now(device)
        memory = torch.tensor(peak_memory_mb(device), device=device)
        dist.all_reduce(memory, dist.ReduceOp.MAX)
        steps.append(
            {
                "loss": total.item() / work.step_rows,
                "tokens": targets,
                "seconds": ended - started,
                "update_seconds": ended - updating,
                "peak_memory_mb": memory.item(),
            }
        )
    dist.destroy_process_group()
    return steps
