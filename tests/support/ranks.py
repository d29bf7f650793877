"""A pool of live processes that run a test's function as real gloo ranks, under a deadline."""

import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from datetime import timedelta

from tests.support.forks import PRELOADED, ForkServer

DEADLINE_SECONDS = 150


@contextmanager
def joined(store, rank, world, backend="gloo", device="cpu"):
    """A rank's group for one job. `store` is the path of a file to meet through."""
    import torch.distributed as dist

    import ductile

    dist.init_process_group(backend, store=dist.FileStore(store, world), rank=rank, world_size=world)
    with ductile.start(device) as group:
        yield group
    dist.barrier()
    dist.destroy_process_group()


def cut_connections(group):
    """Close this rank's gloo connections in a group, so that its peers fail at once instead of after a timeout."""
    import torch
    import torch.distributed as dist

    with suppress(RuntimeError):  # gloo closes all of them when a wait times out.
        never_sent = dist.irecv(torch.empty(1), group=group._host, tag=99, group_src=(group.rank + 1) % group.world)
        never_sent.wait(timedelta(milliseconds=1))


def _serve(connection, join):
    while True:
        try:
            store, rank, world, job = pickle.loads(connection.recv_bytes())
        except EOFError:
            return
        try:
            with join(store, rank, world) as group:
                function, args, kwargs = pickle.loads(job)
                reply = pickle.dumps((True, function(group, *args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(reply)


class RankPool:
    def __init__(self, join=joined, deadline_seconds=DEADLINE_SECONDS, server=None):
        """`join` is a function like `joined`, which a new process can import. The ranks are forks of `server`."""
        # A GPU must be set up before the libraries look for one, so by default its ranks do their own imports.
        self._server = server or (PRELOADED if join is joined else ForkServer())
        self._join, self.deadline_seconds, self._workers = join, deadline_seconds, []

    def run(self, world, function, *args, **kwargs):
        """Each rank's result of `function(group, *args, **kwargs)`."""
        while len(self._workers) < world:
            self._workers.append(self._server.fork(_serve, self._join))
        try:
            with tempfile.TemporaryDirectory() as folder:
                return self._collect(os.path.join(folder, "store"), world, pickle.dumps((function, args, kwargs)))
        except BaseException:
            self.close()  # the survivors may be stuck in a collective
            raise

    def _collect(self, store, world, job):
        waiting = {worker.connection: rank for rank, worker in enumerate(self._workers[:world])}
        for connection, rank in waiting.items():
            connection.send_bytes(pickle.dumps((store, rank, world, job)))
        results = [None] * world
        deadline = time.monotonic() + self.deadline_seconds
        while waiting:
            ready = multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())
            assert ready, f"ranks {sorted(waiting.values())} hang"
            for connection in ready:
                rank = waiting.pop(connection)
                passed, results[rank] = pickle.loads(connection.recv_bytes())
                assert passed, f"rank {rank} failed:\n{results[rank]}"
        return results

    def close(self):
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.wait()
            worker.connection.close()
        self._workers = []
