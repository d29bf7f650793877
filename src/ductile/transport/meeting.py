"""The rendezvous: finding the other ranks that a launcher started, before there is a process group."""

import os
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from ductile.errors import RankError, some

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Meeting:
    store: dist.Store  # has no keys from earlier attempts
    rank: int
    world: int
    timeout: timedelta | None = None  # for collectives; None means the backend's default


def meet(timeout: timedelta | None = None) -> Meeting | None:
    """Meet the other ranks. Returns None if no launcher started this process, or if it has a process group already."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ or dist.is_initialized():
        return None
    patience = timeout or dist.default_pg_timeout
    try:
        store, rank, world = next(dist.rendezvous("env://", timeout=patience))
        attempt = _announce_attempt(store, world, patience) if rank == 0 else _learn_attempt(store, rank)
    except dist.DistError as error:
        where = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        raise RankError(f"the ranks did not meet at {where}: {str(error).splitlines()[0]}") from None
    return Meeting(dist.PrefixStore(attempt, store), rank, world, timeout)


# After a restart, the launcher's store still holds the addresses of dead ranks, so each attempt needs its own name.
# The launcher's restart count will not do: hosts that joined at different times disagree on it. So rank 0 picks a
# random name, and writes it to a random key that each other rank has picked for itself.


def _announce_attempt(store: dist.Store, world: int, patience: timedelta) -> str:
    attempt, deadline = uuid.uuid4().hex, time.monotonic() + patience.total_seconds()
    absent = list(range(1, world))
    while absent := [rank for rank in absent if not store.check([f"{attempt}/here/{rank}"])]:
        if time.monotonic() > deadline:
            raise RankError(f"waited {patience.total_seconds():.0f} s for rank {some(map(str, absent))} to start")
        for rank in absent:
            if store.check([key := f"ductile/reply-to/{rank}"]):
                store.set(store.get(key).decode(), attempt)
        time.sleep(_POLL_SECONDS)
    return attempt


def _learn_attempt(store: dist.Store, rank: int) -> str:
    store.set(f"ductile/reply-to/{rank}", key := uuid.uuid4().hex)
    attempt = store.get(key).decode()
    store.set(f"{attempt}/here/{rank}", "")
    return attempt
