"""A pool of live processes that run a test's function as real gloo ranks, under a deadline."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
from contextlib import contextmanager

DEADLINE_SECONDS = 150
# Importing these takes a process several seconds, so ranks are forked from a server that has done it once.
multiprocessing.set_forkserver_preload(["pytest", "ductile.launch.worker"])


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


def _serve(connection, join, environment):
    os.environ.clear()
    os.environ.update(environment)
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
    def __init__(self, join=joined, deadline_seconds=DEADLINE_SECONDS):
        """`join` is a function like `joined`, which a new process can import."""
        self._join, self.deadline_seconds, self._workers = join, deadline_seconds, []

    def run(self, world, function, *args, **kwargs):
        """Each rank's result of `function(group, *args, **kwargs)`."""
        # A GPU, real or simulated, must be set up before the libraries look for one, so its ranks start afresh.
        context = multiprocessing.get_context("forkserver" if self._join is joined else "spawn")
        while len(self._workers) < world:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._join, dict(os.environ)), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        try:
            with tempfile.TemporaryDirectory() as folder:
                return self._collect(os.path.join(folder, "store"), world, pickle.dumps((function, args, kwargs)))
        except BaseException:
            self.close()  # the survivors may be stuck in a collective
            raise

    def _collect(self, store, world, job):
        waiting = {connection: rank for rank, (_, connection) in enumerate(self._workers[:world])}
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
        for process, connection in self._workers:
            process.kill()
            process.join()
            connection.close()
        self._workers = []
