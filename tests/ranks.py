"""A pool of live processes that run a test's function as real gloo ranks, under a deadline."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback

DEADLINE_SECONDS = 150


def _serve(connection):
    import torch.distributed as dist

    import ductile

    while True:
        try:
            store, rank, world, job = pickle.loads(connection.recv_bytes())
        except EOFError:
            return
        try:
            function, args, kwargs = pickle.loads(job)
            dist.init_process_group("gloo", store=dist.FileStore(store, world), rank=rank, world_size=world)
            with ductile.start("cpu") as group:
                reply = pickle.dumps((True, function(group, *args, **kwargs)))
            dist.barrier()
            dist.destroy_process_group()
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(reply)


class RankPool:
    def __init__(self):
        self._workers = []

    def run(self, world, function, *args, **kwargs):
        """Each rank's result of `function(group, *args, **kwargs)`."""
        context = multiprocessing.get_context("spawn")
        while len(self._workers) < world:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,), daemon=True)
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
        deadline = time.monotonic() + DEADLINE_SECONDS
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
