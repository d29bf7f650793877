"""All-reducing the replicas' sums at the end of a window, with retries."""

import logging
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from torch import Tensor

from ductile.layout.grid import Grid
from ductile.parallel.replicas.reduction import ReductionFailure, ReductionPlan
from ductile.parallel.replicas.stage import Stage
from ductile.transport.group import Group

RETRIES = 3
TIMEOUT = timedelta(minutes=10)


class Replicas:
    """A reduction plan of two stages, each on its own connections: first the other parameters, then owned experts."""

    def __init__(self, model: Any, group: Group, grid: Grid) -> None:
        self._model, self._group, self._grid = model, group, grid
        self._failures = 0
        self._plan = self._connect()

    def reduce(self, sums: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Collective. A failed stage runs again from its own input, on new connections. `sums` is never changed."""
        progress, retries = None, RETRIES
        while True:
            failure = None
            try:
                progress = self._plan.resume(progress) if progress else self._plan.run([True, True], sums)
            except ReductionFailure as error:
                progress, failure = error.progress, error
            # A rank may have finished while another failed, so all ranks compare their outcomes.
            reasons = [reason for reason in self._group.gather(failure and str(failure)) if reason]
            if not reasons:
                return progress.gradients
            self._failures += 1
            self._plan = self._connect()
            if not retries:
                message = f"the replicas' gradients could not be added in {RETRIES + 1} attempts: {reasons[0]}"
                raise ReductionFailure(message, progress) from failure
            retries -= 1
            if self._group.rank == 0:
                logging.getLogger("ductile").warning("Adding the replicas' gradients again: %s", reasons[0])

    def _connect(self) -> ReductionPlan:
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
        coordinator = self._group.split([range(grid.ranks)], label=label, timeout=2 * TIMEOUT, connect=False)
        return ReductionPlan(model, stages, coordinator)
