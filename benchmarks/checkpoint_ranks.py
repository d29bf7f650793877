"""One rank of the checkpoint benchmark. It holds the same state twice: as Ductile's, and as FSDP2's for DCP."""

import functools
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed._state_dict_utils import _create_cpu_state_dict
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ductile
from benchmarks.checkpoint import DEFAULT, OURS
from benchmarks.common import CUDA, now, serve
from ductile.training.machine import cores

TRIES = 3
_CACHED, _KEPT = "DCP, `cache_staged_state_dict`", "DCP, a kept `DefaultStager`"
_STAGERS = DEFAULT, _CACHED, _KEPT


class Rank:
    def __init__(self, group: ductile.Group, folder: str, name: str) -> None:
        self.group, self.folder = group, Path(folder)
        self.times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        opened = ductile.open_model(name)
        self.model = ductile.shard(opened.module, group, weights=lambda _name, _span, out: out.zero_())
        self.optimizer = ductile.Optimizer(self.model, ductile.AdamW(1e-4))

        with torch.device("meta"):
            peer = transformers.AutoModelForCausalLM.from_config(opened.module.config, dtype=torch.float32)
        mesh = init_device_mesh(group.device.type, (group.world,))
        for unit in (*peer.model.layers, peer):
            fully_shard(unit, mesh=mesh)
        peer.to_empty(device=group.device)
        weights, moments = get_state_dict(peer, torch.optim.AdamW(peer.parameters(), fused=True))
        if peer.config.tie_word_embeddings:  # or DCP would write the matrix twice
            del weights["lm_head.weight"]
        self.state = {"model": weights, "optimizer": moments}

    def ours(self) -> list[torch.Tensor]:
        states = self.optimizer._view().states
        tensors = [*self.model.pieces.items(), *((n, t) for n, state in states.items() for t in state.tensors.values())]
        return [tensor[: len(self.model.placements[name].piece.span)] for name, tensor in tensors]

    def theirs(self) -> list[torch.Tensor]:
        moments = (s[kind] for s in self.state["optimizer"]["state"].values() for kind in ("exp_avg", "exp_avg_sq"))
        return [tensor.to_local() for tensor in (*self.state["model"].values(), *moments)]

    def sums(self) -> dict[str, int]:
        """Of all bits, whatever the layout."""

        def total(tensors: Iterable[torch.Tensor]) -> int:
            return sum(self.group.gather(sum(int(t.detach().view(torch.int32).sum()) for t in tensors)))

        return {OURS: total(self.ours()), "DCP": total(self.theirs())}

    def timed(self, measure: str, side: str, action: Callable[[], Any]) -> Any:
        self.group.gather(None)
        started = now(self.group.device)
        result = action()
        self.times[measure][side].append(max(self.group.gather(now(self.group.device) - started)))
        return result

    def remove(self, path: Path) -> None:
        self.group.gather(None)
        if self.group.rank == 0 and path.exists():
            shutil.rmtree(path)
            _sync(path.parent)  # so that no side's sync pays for this
        self.group.gather(None)

    def stager(self, side: str, path: Path) -> Callable[[], Any]:
        start = functools.partial(dcp.async_save, self.state, process_group=dist.new_group(backend="gloo"))
        if side == DEFAULT:
            return functools.partial(start, checkpoint_id=path)
        # Syncing comes after the stall, so it would only make the benchmark longer.
        writer = dcp.FileSystemWriter(path, sync_files=False, cache_staged_state_dict=side == _CACHED)
        if side == _CACHED and not CUDA:  # Its own cache is pinned, which needs a GPU. This is the same, unpinned.
            writer.state_dict_cache = _create_cpu_state_dict(self.state)
        kept = DefaultStager(StagingOptions(CUDA, False, False, CUDA)) if side == _KEPT else None
        return functools.partial(start, storage_writer=writer, async_stager=kept)

    def stall(self, side: str, path: Path, start: Callable[[], Any]) -> None:
        for _ in range(TRIES):
            self.remove(path)
            self.timed("stall", side, start).result()

    def save(self) -> dict[str, Any]:
        self.optimizer.step(ductile.Gradients(self.model.pieces, ductile.Totals(1.0, 1, 1)))  # which makes the moments
        noise = torch.rand(max(t.numel() for t in (*self.ours(), *self.theirs())), device=self.group.device)
        for tensor in (*self.ours(), *self.theirs()):
            tensor.detach().view(-1).copy_(noise[: tensor.numel()])

        ours, theirs = self.folder / OURS, self.folder / "DCP"
        for side in _STAGERS:  # one after another, so that each can free its buffers for the next
            self.stall(side, theirs, self.stager(side, theirs))
        self.stall(OURS, ours, lambda: ductile.save_in_background(ours, self.model, self.optimizer))

        def save_theirs(threads: int) -> None:
            writer = dcp.FileSystemWriter(theirs, sync_files=True, thread_count=threads)
            dcp.save(self.state, storage_writer=writer, planner=dcp.DefaultSavePlanner(enable_plan_caching=True))

        for _ in range(TRIES):
            for threads in sorted({1, min(cores() // self.group.world, 8) or 1}):
                self.remove(theirs)
                self.timed("save", f"DCP, `thread_count={threads}`", functools.partial(save_theirs, threads))
            self.remove(ours)
            self.timed("save", OURS, lambda: ductile.save(ours, self.model, self.optimizer))
        size = sum(path.stat().st_size for path in ours.iterdir())
        return {**self.times, "saved_sums": self.sums(), "bytes": size}

    def load(self) -> dict[str, Any]:
        loads = {
            "DCP": lambda: dcp.load(self.state, checkpoint_id=self.folder / "DCP"),
            OURS: lambda: ductile.load(self.folder / OURS, self.model, self.optimizer),
        }
        for _ in range(TRIES):
            for side, action in loads.items():
                self.optimizer = ductile.Optimizer(self.model, self.optimizer.options.adamw)  # as at a resume
                for path in (self.folder / side).iterdir():
                    _sync(path, forget=True)
                self.timed("load", side, action)
        return {**self.times, "loaded_sums": self.sums()}


def _sync(path: Path, forget: bool = False) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if forget:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def main(folder: str, model: str, task: str) -> dict[str, Any]:
    with ductile.start() as group:
        rank = Rank(group, folder, model)
        return rank.save() if task == "save" else rank.load()


if __name__ == "__main__":
    serve(main)
