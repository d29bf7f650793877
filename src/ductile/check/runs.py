"""The two runs of one recipe, and their comparison. They use `ductile train`'s code, in the check's own processes."""

import gc
import shutil
import uuid
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ductile.check.recipes import confined
from ductile.checkpoint.diff import Difference, differing_facts, differing_tensor
from ductile.checkpoint.reader import Checkpoint
from ductile.estimates.levels import Levels, allowed_levels
from ductile.hub.sharing import sharing
from ductile.launch.elastic import fit_layout, hosts_of, room_of
from ductile.launch.worker import train
from ductile.recipe.keys import Recipe
from ductile.recipe.ownership import grid_of
from ductile.training.callbacks.reporter import Reporter
from ductile.training.fitting.settle import with_open_levels
from ductile.training.flops import peak
from ductile.training.job import Request
from ductile.training.prepare import prepare
from ductile.training.watchdog import Guard
from ductile.transport.group import Group

STEPS = 4
_WARM_UP_STEPS = 2  # These are not timed, since the run stops and resumes in the second.
_LOGGED = "loss", "grad_norm"
_HOST_BYTES_A_GPU_BYTE = 1.5  # Offloaded state also has rounded weights, and a save may copy its sums.


class Interrupted(Exception):
    """A signal has stopped a run. The argument is its number."""


@dataclass
class Record(Reporter):
    """What one run has reported."""

    verdicts: dict[str, str | None] = field(default_factory=dict)
    lines: list[Mapping[str, Any]] = field(default_factory=list)

    def kernels(self, verdicts: Mapping[str, str | None]) -> None:
        self.verdicts |= verdicts

    def step(self, metrics: Mapping[str, Any], steps: int) -> None:
        self.lines.append(metrics)


class _WithoutRescue(Guard):
    """A watchdog with only its timeouts. The check needs no rescue checkpoint, which would keep a model in memory."""

    rescues = False

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def timing(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._guard.timing()


class Runs:
    """One run on all ranks that stops and resumes, and one on fewer ranks that does not."""

    def __init__(self, recipe: Recipe, folder: Path, group: Group, guard: Guard, reporter: Reporter) -> None:
        """Collective. Reads the model's config and the data."""
        self._folder, self._group, self._guard = folder, group, _WithoutRescue(guard)
        self._room = room_of(group)
        request = Request(confined(recipe, folder), hosts=hosts_of(group), room=self._room)
        with sharing(group.gather(uuid.uuid4().hex)[0]), group.together():
            self._job = job = prepare(request, group.world, group.device, reporter.watch)
        # The recipe keeps its length, so that the learning rates are those of its real first steps.
        length = {"steps": max(job.about.steps, STEPS), "epochs": None}
        self.recipe = with_open_levels(job.recipe, recipe).model_copy(update=length)
        self.starts_selective = recipe.recompute == "auto" and job.recipe.recompute is False
        """Whether the first run has selective recompute until its stop. Those steps are not timed."""
        self._windows = [job.order.rest_of_window(0)]
        while len(self._windows) < STEPS:
            self._windows.append(job.order.rest_of_window(self._windows[-1][-1].stop))
        self.stopped, self.unbroken = Record(), Record()
        # The second run is the next smaller one that must give the same bits, in little or no more memory.
        grid = grid_of(self.recipe.layout, group.world)
        self._replicas = grid.replicas - 1 if self.recipe.sums == "fixed" and grid.replicas > 1 else grid.replicas
        left_out = grid.replica_ranks if self._replicas < grid.replicas else grid.microbatch_ranks * grid.replicas
        self.fewer_ranks = group.world - left_out or group.world

    @property
    def stop(self) -> str:
        """Where the first run stops, in words for the user."""
        inside = len(self._windows[1]) > 1
        return "a stop inside step 2" if inside else "a stop after step 1, since step 2 has one microbatch"

    def train_with_a_stop(self) -> None:
        """Collective. Train to the middle of step 2, save, resume, and finish."""
        recipe = self.recipe.model_copy(update={"output": str(self._folder / "stopped")})
        first = len(self._windows[0]) + len(self._windows[1]) // 2
        selective = Levels("selective", Levels.of(self._job.recipe).offload)
        early = self._at(selective, recipe) if self.starts_selective else recipe
        self._train(early, first, self._group, self.stopped)
        self._train(recipe, sum(map(len, self._windows)) - first, self._group, self.stopped)

    def other_levels(self) -> Levels | None:
        """After the first run: the leanest levels that the recipe allows, unless host memory may not hold them."""
        on_cpu, first = self._group.device.type == "cpu", Levels.of(self._job.recipe)
        leanest = allowed_levels(self.recipe, on_cpu)[-1]
        # The GPU's peak bounds what the host must hold only if nothing was there already.
        offloaded = first.offload != "none" or first.recompute == "offload"
        held = self.stopped.lines[-1]["peak_memory_mb"] * 1e6 * self._group.world / self.fewer_ranks
        fits = on_cpu or (not offloaded and _HOST_BYTES_A_GPU_BYTE * held <= self._room.host_usable)
        return leanest if fits and leanest != first else None

    def train_unbroken(self, fewer: Group) -> None:
        """Collective in `fewer`. It saves once on the way, as a long run would."""
        layout = self.recipe.layout.model_copy(update={"replicas": self._replicas})
        changes = {
            "output": str(self._folder / "unbroken"),
            "layout": fit_layout(layout, fewer.world).layout,
            "checkpoint": self.recipe.checkpoint.model_copy(update={"every_steps": STEPS - 1}),
        }
        recipe = self._at(levels, self.recipe) if (levels := self.other_levels()) else self.recipe
        self._train(recipe.model_copy(update=changes), sum(map(len, self._windows)), fewer, self.unbroken)

    def _at(self, levels: Levels, recipe: Recipe) -> Recipe:
        """Nothing is estimated for levels that are set, so `keep_gathered` stays off if `auto` has turned it off."""
        return recipe.model_copy(update=asdict(levels) | {"keep_gathered": self._job.recipe.keep_gathered})

    def _train(self, recipe: Recipe, microbatches: int, group: Group, record: Record) -> None:
        signal = train(Request(recipe, microbatches), group, record, self._guard).signal
        gc.collect()  # A sharded model has reference cycles, and the next one needs its memory.
        if signal:
            raise Interrupted(signal)

    def speed(self) -> str:
        """A line with the throughput, MFU and peak memory of the run on all ranks, after its warm-up steps."""
        job, lines = self._job, self.stopped.lines
        positions = [at for window in self._windows[_WARM_UP_STEPS:] for rows in window for at in rows]
        rows = [job.train.rows[job.order.row_at(at)] for at in positions]
        seconds = sum(line["seconds"] for line in lines[_WARM_UP_STEPS:])
        most, source = peak(self._group.device, self.recipe.precision)
        used = job.cost.of(rows) / seconds / self._group.world / most
        rate = sum(map(len, rows)) / seconds
        return (
            f"{rate:,.0f} tokens/s, {rate / self._group.world:,.0f} a rank; MFU {used:.1%} of {most / 1e12:.3g} "
            f"TFLOP/s in {self.recipe.precision} ({source}); peak memory {lines[-1]['peak_memory_mb'] / 1e3:.1f} GB"
        )

    def first_difference(self) -> str | None:
        """Collective. Describe the first difference between the runs, if there is one, and remove their files.

        Each rank compares a share of the tensors.
        """
        group = self._group
        with group.together() as vote:
            left, right = Checkpoint(self._folder / "stopped"), Checkpoint(self._folder / "unbroken")
            keys = sorted({**left.stored, **right.stored}, key=lambda key: not key.startswith("weights/"))
            places = range(group.rank, len(keys), group.world)
            found = ((place, differing_tensor(left, right, keys[place])) for place in places)
            vote.value = next(([place, _describe(difference)] for place, difference in found if difference), None)
            others = [*map(_describe, differing_facts(left, right)), *self._differing_metrics()]
        differences = [text for _, text in sorted(filter(None, vote.values))] + group.gather(others[:1])[0]
        if group.rank == 0:
            shutil.rmtree(self._folder, ignore_errors=True)
        return differences[0] if differences else None

    def _differing_metrics(self) -> list[str]:
        """The logged values that differ. A rank that took no part in the second run finds none."""
        return [
            f"the {key} of step {ours['step']} ({ours[key]} and {theirs[key]})"
            for ours, theirs in zip(self.stopped.lines, self.unbroken.lines, strict=False)
            for key in _LOGGED
            if repr(ours[key]) != repr(theirs[key])
        ]


def _describe(difference: Difference) -> str:
    return f"{difference.key} ({difference.description})"
