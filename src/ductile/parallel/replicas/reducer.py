"""All-reducing the replicas' sums at the end of a window, with retries."""

import logging
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from ductile.layout.grid import Grid
from ductile.parallel.offload.streaming import Row, batches, part_of, stream_batches
from ductile.parallel.replicas.integers import IntegerStage, floats_in
from ductile.parallel.replicas.reduction import ReductionFailure, ReductionPlan
from ductile.parallel.replicas.stage import Stage
from ductile.parallel.replicas.streamed import StreamedStage
from ductile.transport.group import Group

RETRIES = 3
TIMEOUT = timedelta(minutes=10)
CPU_CHUNK, GPU_CHUNK = 1 << 21, 1 << 23  # integer sums in one reduction, whose buffers take up to 14 bytes for each


class _Flats(nn.Module):
    """Flat sums. To a reduction plan they are a module's parameters, which here take no memory."""

    def __init__(self, flats: Sequence[Tensor]) -> None:
        super().__init__()
        self.sums = {str(index): flat for index, flat in enumerate(flats)}
        for name, sums in self.sums.items():
            self.register_parameter(name, nn.Parameter(sums.new_empty((), dtype=torch.float32).expand(len(sums))))


class Replicas:
    """Runs reduction plans over the ranks that hold the same pieces, one in each replica."""

    def __init__(self, model: Any, group: Group, grid: Grid) -> None:
        self._model, self._group, self._grid = model, group, grid
        self._failures = 0
        self._connect()

    def reduce(self, sums: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Collective. Add up floating sums, which are never changed.

        The plan has two stages, each on its own connections: first the other parameters, then owned experts.
        """
        return self._with_retries(lambda: self._plan, sums)

    def reduce_into(self, totals: Sequence[Tensor], flats: Sequence[Tensor]) -> None:
        """Collective. `reduce` for flat sums in host memory, with the results written to `totals` there."""
        module = _Flats(flats)
        named = dict(zip(module.sums, totals, strict=True))
        self._run_stage(module, lambda: StreamedStage(self._across, self._model.state.link, named))

    def reduce_in_place(self, flats: Sequence[Tensor], unit: float) -> None:
        """Collective. Add up int64 sums, and leave their totals x `unit` in `floats_in` each. A chunk is one plan.

        After a `ReductionFailure` they are integer sums again, and reducing them gives the bits of an unbroken call:
        the first replica holds the totals of the chunks that were finished.
        """
        link, length = self._model.state.link, CPU_CHUNK if self._group.device.type == "cpu" else GPU_CHUNK
        rows = [(flat, floats_in(flat)) for flat in flats]  # A chunk's floats overwrite only it and earlier chunks.
        chunks = [[part_of(rows[index], part) for index, part in cut] for cut in batches([*map(len, flats)], length)]
        chunks += [[]] * (max(self._group.gather(len(chunks))) - len(chunks))  # Owners differ in size.
        done = []

        def add_up(number: int, parts: Sequence[Row]) -> None:
            module = _Flats([integers for integers, _ in parts])
            totals = self._run_stage(module, lambda: IntegerStage(self._across, [*module.sums], fp32=True))
            for name, (_, floats) in zip(module.sums, parts, strict=True):
                torch.mul(totals[name], unit, out=floats)
            done.append(chunks[number])

        try:
            stream_batches(link, chunks, ["read", "write"], add_up)
        except ReductionFailure:
            if link:
                link.settle()
            first = self._grid.replica_of(self._group.rank) == 0
            for integers, floats in (row for chunk in reversed(done) for row in chunk):
                integers[:] = floats * (1 / unit) if first else 0
            raise

    def _run_stage(self, module: _Flats, stage: Callable[[], Stage]) -> Mapping[str, Tensor]:
        return self._with_retries(lambda: ReductionPlan(module, [stage()], self._coordinator), module.sums)

    def _with_retries(self, make_plan: Callable[[], ReductionPlan], sums: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Collective. A failed stage runs again from its own input, on new connections."""
        progress, retries = None, RETRIES
        while True:
            failure, plan = None, make_plan()
            try:
                progress = plan.resume(progress) if progress else plan.run([True] * len(plan.contract.stages), sums)
            except ReductionFailure as error:
                progress, failure = error.progress, error
            # A rank may have finished while another failed, so all ranks compare their outcomes.
            reasons = [reason for reason in self._group.gather(failure and str(failure)) if reason]
            if not reasons:
                return progress.gradients
            self._failures += 1
            self._connect()
            if not retries:
                message = f"the replicas' gradients could not be added in {RETRIES + 1} attempts: {reasons[0]}"
                raise ReductionFailure(message, progress) from failure
            retries -= 1
            if self._group.rank == 0:
                logging.getLogger("ductile").warning("Adding the replicas' gradients again: %s", reasons[0])

    def _connect(self) -> None:
        """Collective. A connection that has failed once may hold half a message, so it is never used again."""
        grid, model = self._grid, self._model
        stages = []
        for owned in (False, True):
            names = [n for n, p in model.placements.items() if p.trainable and p.is_owned(model.ownership) == owned]
            label = f"replicas {owned} {self._failures}"
            group = self._group.split(grid.cross_replica_groups(), label=label, timeout=TIMEOUT)
            stages.append(Stage(group, names, fp32=True, missing="zero"))
        # The coordinator's timeout is longer than a stage's, so that a rank that is stuck in one can still report.
        label = f"coordinator {self._failures}"
        self._coordinator = self._group.split([range(grid.ranks)], label=label, timeout=2 * TIMEOUT, connect=False)
        self._across, self._plan = stages[0].group, ReductionPlan(model, stages, self._coordinator)
