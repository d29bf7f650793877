"""Noticing at once that another rank's process has ended.

Between the GPUs of one host, NCCL never notices: its kernels wait for ever. But the operating system closes a dead
process's sockets. So each rank waits, on a gloo connection, for a message that the rank before it never sends.
"""

import threading
import time
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from ductile.transport.group import Group

_FOR_EVER = timedelta(days=3650)


class Lifeline:
    def __init__(self, group: Group) -> None:
        """Collective. The group needs at least two ranks. Call `close` at the end."""
        self._connections = group.new_host_group()
        self._neighbour = (group.rank - 1) % group.world
        self.lost_at: float | None = None
        """When, by the monotonic clock, the neighbour ended or closed its own lifeline."""
        self._thread = threading.Thread(target=self._hold, name="ductile-lifeline", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._receive(1, timedelta(milliseconds=1))  # On a timeout gloo closes all connections, which wakes the thread.
        self._thread.join()
        del self._connections

    def _hold(self) -> None:
        self._receive(0, _FOR_EVER)
        self.lost_at = time.monotonic()

    def _receive(self, tag: int, timeout: timedelta) -> None:
        with suppress(RuntimeError):
            byte = torch.empty(1, dtype=torch.uint8, device="cpu")
            work = dist.irecv(byte, group=self._connections, tag=tag, group_src=self._neighbour)
            assert work is not None
            work.wait(timeout)
