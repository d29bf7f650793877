"""Saving and loading SmolLM2-135M with its AdamW state, beside PyTorch's distributed checkpoint (DCP)."""

import functools
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

import ductile
from benchmarks.harness.case import Case
from benchmarks.harness.devices import most_ranks, now
from benchmarks.harness.models import shrunk
from benchmarks.harness.processes import on_ranks, serve
from benchmarks.harness.work import Work
from benchmarks.page.markdown import blocks, count, digits, speedup, table
from benchmarks.peers import dcp
from ductile.training.machine import cores

OURS, TRIES = "Ductile", 3
_MEASURES = {"stall": "stall of a background save", "save": "durable save", "load": "load on another rank count"}


def measure(quick: bool = False) -> dict[str, Any]:
    saving = most_ranks(2)
    loading = 3 if most_ranks(3) == 3 else 1
    with tempfile.TemporaryDirectory() as folder:
        job = {"folder": folder, "model": (shrunk(Work(folder), "llama") if quick else Work(folder)).model}
        saved = on_ranks("benchmarks.cases.checkpoint", saving, job | {"task": "save"})
        loaded = on_ranks("benchmarks.cases.checkpoint", loading, job | {"task": "load"})
    return saved | loaded | {"saving_ranks": saving, "loading_ranks": loading}


def faults(result: dict[str, Any]) -> list[str]:
    sums = result["saved_sums"], result["loaded_sums"]
    return [f"{side} did not load what it saved" for side in sums[0] if sums[0][side] != sums[1][side]]


class Rank:
    """One rank of the benchmark. It holds the same state twice: as Ductile's, and as FSDP2's for DCP."""

    def __init__(self, group: ductile.Group, folder: str, name: str) -> None:
        self.group, self.folder = group, Path(folder)
        self.times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        opened = ductile.open_model(name)
        self.model = ductile.shard(opened.module, group, weights=lambda _name, _span, out: out.zero_())
        self.optimizer = ductile.Optimizer(self.model, ductile.AdamW(1e-4))
        self.peer = dcp.ShardedState(opened.module.config, group.device)

    def ours(self) -> list[torch.Tensor]:
        states = self.optimizer.view().states
        tensors = [*self.model.pieces.items(), *((n, t) for n, state in states.items() for t in state.tensors.values())]
        return [tensor[: len(self.model.placements[name].piece.span)] for name, tensor in tensors]

    def sums(self) -> dict[str, int]:
        """Return a checksum of each side's state that does not depend on the layout."""

        def total(tensors: Iterable[torch.Tensor]) -> int:
            return sum(self.group.gather(sum(int(t.detach().view(torch.int32).sum()) for t in tensors)))

        return {OURS: total(self.ours()), "DCP": total(self.peer.tensors())}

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
            _sync(path.parent)  # Otherwise the next side's sync would pay for the deletion.
        self.group.gather(None)

    def stall(self, side: str, path: Path, start: Callable[[], Any]) -> None:
        for _ in range(TRIES):
            self.remove(path)
            self.timed("stall", side, start).result()

    def save(self) -> dict[str, Any]:
        self.optimizer.step(
            ductile.Gradients(self.model.pieces, ductile.Totals(1.0, 1, 1))
        )  # This allocates the moments.
        noise = torch.rand(max(t.numel() for t in (*self.ours(), *self.peer.tensors())), device=self.group.device)
        for tensor in (*self.ours(), *self.peer.tensors()):
            tensor.detach().view(-1).copy_(noise[: tensor.numel()])

        ours, theirs = self.folder / OURS, self.folder / "DCP"
        for side in dcp.STAGERS:  # Each one frees its buffers before the next starts.
            self.stall(side, theirs, self.peer.background_saver(side, theirs))
        self.stall(OURS, ours, lambda: ductile.save_in_background(ours, self.model, self.optimizer))

        for _ in range(TRIES):
            for threads in sorted({1, min(cores() // self.group.world, 8) or 1}):
                self.remove(theirs)
                self.timed("save", f"DCP, `thread_count={threads}`", functools.partial(self.peer.save, theirs, threads))
            self.remove(ours)
            self.timed("save", OURS, lambda: ductile.save(ours, self.model, self.optimizer))
        size = sum(path.stat().st_size for path in ours.iterdir())
        return {**self.times, "saved_sums": self.sums(), "bytes": size}

    def load(self) -> dict[str, Any]:
        loads = {
            "DCP": lambda: self.peer.load(self.folder / "DCP"),
            OURS: lambda: ductile.load(self.folder / OURS, self.model, self.optimizer),
        }
        for _ in range(TRIES):
            for side, action in loads.items():
                self.optimizer = ductile.Optimizer(self.model, self.optimizer.options.adamw)  # as at a resume
                for path in (self.folder / side).iterdir():
                    _sync(path, evict=True)
                self.timed("load", side, action)
        return {**self.times, "loaded_sums": self.sums()}


def _sync(path: Path, evict: bool = False) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if evict:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


def _rank(folder: str, model: str, task: str) -> dict[str, Any]:
    with ductile.start() as group:
        rank = Rank(group, folder, model)
        return rank.save() if task == "save" else rank.load()


def section(result: dict[str, Any]) -> str:
    rows = []
    for key, label in _MEASURES.items():
        tries = dict(result[key])
        ours = tries.pop(OURS)
        rows.append([label, OURS, ", ".join(map(digits, ours)), ""])
        rows += [
            ["", side, ", ".join(map(digits, taken)), speedup(min(taken) / min(ours))] for side, taken in tries.items()
        ]
    return blocks(
        f"""`python -m benchmarks checkpoint`: SmolLM2-135M with its AdamW state, {result["bytes"] / 1e9:.2f} GB, saved
        on {count(result["saving_ranks"], "rank")} and loaded on {result["loading_ranks"]}, beside PyTorch's distributed
        checkpoint (DCP). Both sides sync their files, and load with none of them in the page cache. Only Ductile writes
        and verifies checksums, and checks for infinities. Each time is that of the slowest rank, and the speed compares
        the best tries.""",
        table(["Measure", "Side", "Each try, in seconds", "Ductile's speed over it"], rows),
        """The sides run in the same processes, and DCP is given a state dict that was built beforehand. The stall is
        the time for which a background save blocks training. A side's first stall also allocates its staging buffers.
        Once a side reuses them, its stall is mostly one copy of the state.""",
    )


CASE = Case("Checkpoints", 90, 1.4, measure, section, faults)

if __name__ == "__main__":
    serve(_rank)
