"""All-reducing the replicas' sums at the end of a window, with retries."""

import logging
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor

from ductile.layout.grid import Grid
from ductile.parallel.replicas.integers import Chunk, IntegerStage, chunks_of
from ductile.parallel.replicas.reduction import ReductionFailure, ReductionPlan
from ductile.parallel.replicas.stage import Stage
from ductile.transport.group import Group

RETRIES = 3
TIMEOUT = timedelta(minutes=10)
CPU_CHUNK, GPU_CHUNK = 1 << 21, 1 << 23  # integer sums in one reduction, whose buffers take up to 14 bytes for each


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

    def reduce_in_place(self, flats: Sequence[Tensor], unit: float) -> None:
        """Collective. Add up int64 sums, and leave their totals x `unit` in `floats_in` each. A chunk is one plan.

        After a `ReductionFailure` they are integer sums again, and reducing them gives the bits of an unbroken call:
        the first replica holds the totals of the chunks that were finished.
        """
        chunks, done = [*chunks_of(flats, CPU_CHUNK if self._group.device.type == "cpu" else GPU_CHUNK)], []
        chunks += [Chunk([])] * (max(self._group.gather(len(chunks))) - len(chunks))  # Owners differ in size.
        try:
            for chunk in chunks:
                chunk.write(self._add_up(chunk), unit)
                done.append(chunk)
        except ReductionFailure:
            for chunk in reversed(done):
                chunk.unwrite(unit, keep=self._grid.replica_of(self._group.rank) == 0)
            raise

    def _add_up(self, chunk: Chunk) -> Mapping[str, Tensor]:
        def plan() -> ReductionPlan:
            return ReductionPlan(chunk, [IntegerStage(self._across, [*chunk.sums], fp32=True)], self._coordinator)

        return self._with_retries(plan, chunk.sums)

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
