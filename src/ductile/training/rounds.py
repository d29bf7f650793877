"""Running an objective on a round's microbatches, to train or to evaluate."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch

from ductile.data.microbatch import Microbatch, collate
from ductile.data.rows import Row
from ductile.errors import InputError
from ductile.nn.projection import projections_of
from ductile.nn.seeds import seed_microbatch
from ductile.objectives.language_model import LanguageModel
from ductile.objectives.objective import Loss
from ductile.objectives.terms import Terms
from ductile.parallel.contribution import Contribution, MicrobatchSummary
from ductile.parallel.window import Window
from ductile.state.window_record import Totals
from ductile.training.job import Job

COUNTS = ("all_tokens", "flops")
"""The window's metrics that are reported as sums, and not as means."""


class Rounds:
    """All methods are collective. A round's microbatches are given in order, each as the places of its rows."""

    def __init__(self, job: Job, model: LanguageModel, window: Window) -> None:
        self._job, self._objective, self._model, self._window = job, job.objective, model, window
        self._in_place = any(any(rows.in_place) for rows in (job.train, *job.evaluation.values()))
        self.terms = Terms(job.module, balance_loss=job.recipe.moe.balance_loss, indexer_loss=job.recipe.indexer_loss)
        if not job.objective.dropout:
            for module in job.module.modules():
                module.training = bool(projections_of(module))  # where it switches only the adapters' dropout

    def train(self, microbatches: Sequence[range], step: int) -> None:
        job, window, turn = self._job, self._window, self._window.turn
        rows = self._rows(microbatches, turn, lambda position: job.train.rows[job.order.row_at(position)])
        if rows:
            batch, self._model.scale = collate(rows), window.scale
            seed_microbatch(job.recipe.seed, step, window.totals.microbatches + turn)
            with self.terms.watch() as seen:
                loss = self._loss(batch)
        if turn >= len(microbatches):
            window.idle()
            return
        auxiliary, tally = self.terms.compute(seen, (self._model.last_batch or batch).tokens, loss.weight)
        metrics = {**loss.metrics, "all_tokens": sum(map(len, rows)), "flops": job.cost.of(rows)}
        window.backward(
            loss.sum, count=batch.count, weight=loss.weight, auxiliary=auxiliary, tally=tally, metrics=metrics
        )

    def weight_of_window(self, position: int) -> float:
        """The weight that the data gives the window which starts there. Each rank reads a share of its rows."""
        job, group = self._job, self._window.model.group
        mine = job.order.rest_of_window(position)[group.rank :: group.world]
        weights = [collate([job.train.rows[job.order.row_at(place)] for place in places]).weight for places in mine]
        # Keeps the bits: `fsum` rounds only once, so its result does not depend on the order.
        return math.fsum(weight for theirs in group.gather(weights) for weight in theirs)

    @torch.no_grad()
    def evaluate(self, data: Sequence[Row], microbatches: Sequence[range]) -> list[Totals]:
        """Return each microbatch's totals."""
        group, grid = self._model.sharded.group, self._model.sharded.grid
        turn = grid.data_rank(group.rank)
        if rows := self._rows(microbatches, turn, data.__getitem__):
            seed_microbatch(self._job.recipe.seed, 0, microbatches[turn % len(microbatches)].start)
            loss = self._loss(batch := collate(rows))
        else:
            self._model.sharded.idle()
        with group.together() as vote:
            if turn < len(microbatches):
                contribution = Contribution(loss.sum, batch.count, loss.weight, None, None, loss.metrics)
                vote.value = contribution.summarise(True, trained=False)[0]
        return [MicrobatchSummary(*fields).totals() for fields in vote.values[:: grid.microbatch_ranks] if fields]

    def _rows(self, microbatches: Sequence[range], turn: int, row_at: Callable[[int], Row]) -> list[Row]:
        """A rank whose turn has no microbatch gets no rows, or one to run for the sake of the others' collectives."""
        places = microbatches[turn] if turn < len(microbatches) else microbatches[0][: not self._objective.one_pass]
        # A token file's rows are checked only as they are read, and a bad one must stop all ranks before the round.
        with self._model.sharded.group.together() if self._in_place else nullcontext():
            return [row_at(place) for place in places]

    def _loss(self, batch: Microbatch) -> Loss:
        if not isinstance(loss := self._objective.loss(batch, self._model), Loss):
            raise InputError(
                f"{type(self._objective).__name__}.loss must return a ductile.Loss, not a {type(loss).__name__}"
            )
        return loss
