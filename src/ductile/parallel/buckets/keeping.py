"""Deciding whether the gathered weights are small enough to keep for a whole window."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import torch

from ductile.parallel.buckets.bucket import Bucket
from ductile.transport.device import total_memory
from ductile.transport.group import Group

_SHARE = 0.1
_LIMITS = {"": "/sys/fs/cgroup{}/memory.max", "memory": "/sys/fs/cgroup/memory{}/memory.limit_in_bytes"}


def worth_keeping(gathered_bytes: float, memory: float) -> bool:
    return gathered_bytes <= _SHARE * memory


def rank_memory(device: torch.device, host_ranks: int) -> float:
    """A rank's bytes of memory: its GPU's, or an equal share of its host's.

    This is the total and not the free memory, so that the answer is the same each time.
    """
    if device.type != "cpu":
        return total_memory(device)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _limit_files():
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(path).read_text()))
    return memory / host_ranks


def _limit_files() -> Iterator[str]:
    """The memory limit files of this process's cgroup and its ancestors, which a container or Slurm may set."""
    with suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in _LIMITS:
                yield from map(_LIMITS[controller].format, (group, *Path(group).parents))


def agree_on_keeping(buckets: Iterable[Bucket], group: Group) -> bool:
    """Collective. Keeping changes the schedule of collectives, so it is on for all ranks or for none."""
    memory = rank_memory(group.device, int(os.environ.get("LOCAL_WORLD_SIZE", group.world)))
    return all(group.gather(worth_keeping(sum(bucket.gathered_bytes for bucket in buckets), memory)))
