"""Finding out how much memory a rank has."""

import gc

import psutil
import torch

from ductile.estimates.room import CONTEXT_BYTES, Room
from ductile.parallel.buckets.keeping import rank_memory
from ductile.training.rescue.snapshot import free_memory
from ductile.transport.device import available_memory

_HOST = torch.device("cpu")


def room_before_start(device: torch.device, host_ranks: int) -> Room:
    """For ranks that are yet to start on this host. It takes their GPUs to be empty, and creates no context on one."""
    total, host = rank_memory(device, host_ranks), free_memory() / host_ranks
    return Room(
        host_ranks, total, host if device.type == "cpu" else total - CONTEXT_BYTES, _host_total(host_ranks), host
    )


def own_room(device: torch.device, host_ranks: int) -> Room:
    """This rank's, where each of its host's ranks has taken as much for its process as this one."""
    if device.type != "cpu":
        gc.collect()  # An earlier job in this process has left its tensors in reference cycles.
    own = psutil.Process().memory_info()
    host = free_memory() / host_ranks + own.rss - getattr(own, "shared", 0)
    free = host if device.type == "cpu" else available_memory(device)
    return Room(host_ranks, rank_memory(device, host_ranks), free, _host_total(host_ranks), host)


def _host_total(host_ranks: int) -> float:
    return rank_memory(_HOST, host_ranks) + psutil.swap_memory().total / host_ranks
