"""The optimizer step at a window's end, and the line of metrics that describes it."""

import time
from dataclasses import replace
from typing import Any

from ductile.errors import InputError, NonFiniteError
from ductile.objectives.terms import Terms
from ductile.optim.optimizer import Optimizer
from ductile.parallel.window import Window
from ductile.run.evaluations import MARKS
from ductile.run.resume import Position
from ductile.run.stall import Stall
from ductile.state.window_record import Totals
from ductile.training import flops, machine
from ductile.training.job import Job
from ductile.training.rounds import COUNTS
from ductile.training.watchdog import Guard
from ductile.transport.device import synchronize


class Steps:
    def __init__(self, job: Job, optimizer: Optimizer, window: Window, terms: Terms, guard: Guard) -> None:
        """Collective."""
        self._job, self._optimizer, self._window, self._terms, self._guard = job, optimizer, window, terms, guard
        self._group, recipe = window.model.group, job.recipe
        self._schedule = recipe.optimizer.schedule_over(job.about.steps)
        self.scaled = recipe.precision == "fp16"
        self.may_skip = self.scaled or recipe.optimizer.non_finite == "skip"
        given = recipe.logging.peak_tflops
        self._peak = sum(
            self._group.gather(given * 1e12 if given else flops.peak(self._group.device, recipe.precision)[0])
        )

    def take(self, position: Position, seconds: float) -> tuple[Position, dict[str, Any]]:
        """Collective. Return the position after the step, and its metrics. The window's rounds took `seconds`.

        It makes no collective call once the weights have changed, so `peak_memory_mb` is this rank's own.
        """
        started, step = time.perf_counter(), position.step + 1
        totals, scale, factor = self._window.totals, self._window.scale, self._schedule(step)
        with self._guard.timing():
            norm = self._update(step, factor, spoiled=position.spoiled)
            synchronize(self._group.device)
            self._group.require_no_failure()
        update_seconds, skipped = time.perf_counter() - started, norm is None and totals.weight > 0
        loss_scale = (
            position.loss_scale.after(overflow=skipped) if self.scaled and totals.weight else position.loss_scale
        )
        stall = (position.stall or Stall()).after(skipped=skipped) if norm is None else None
        position = replace(position, step=step, loss_scale=loss_scale, spoiled=False, complete=False, stall=stall)
        forecast = self._window.forecast if self._window.sums == "fixed" else None
        position = replace(position, forecast=forecast, first_row=None)

        all_tokens, work = (totals.metrics.get(name, (0.0,))[0] for name in COUNTS)
        metrics: dict[str, Any] = {
            "step": step,
            "loss": totals.mean_loss,
            "grad_norm": norm,
            "lr": self._optimizer.options.adamw.lr * factor,
            "tokens": totals.count,
            "weight": totals.weight,
            "all_tokens": int(all_tokens),
            "epoch": position.row / self._job.order.rows,
            "seconds": round(seconds + update_seconds, 6),
            "update_seconds": round(update_seconds, 6),
            "peak_memory_mb": round(machine.peak_memory_mb(self._group.device), 1),
            "mfu": round(work / (seconds + update_seconds) / self._peak, 6),
        }
        metrics |= ({"loss_scale": scale} if self.scaled else {}) | ({"skipped": True} if skipped else {})
        metrics |= self._terms.means(totals)
        if totals.tally:
            metrics["expert_load"] = loads = self._terms.routers.loads(totals.tally)
            position = replace(position, loads=_recent(loads, position.loads))
            if norm is not None and (rate := self._job.recipe.moe.bias_rate):
                self._terms.routers.move_biases(totals.tally, rate)
        return position, metrics | _own_metrics(totals, metrics)

    def _update(self, step: int, factor: float, *, spoiled: bool) -> float | None:
        """Return the gradient norm, or None if the window changed nothing."""
        if spoiled:  # Keeps the bits: the rest of its gradients must not shape the next window's grid.
            self._window.clear()
            return None
        gradients = self._window.finish()
        if not gradients.totals.weight:
            return None
        try:
            return self._optimizer.step(gradients, lr_factor=factor)
        except NonFiniteError as error:
            if not self.may_skip:
                raise with_advice(error, step) from None
            return None


def with_advice(error: NonFiniteError, step: int) -> NonFiniteError:
    return NonFiniteError(f"step {step}: {error}. To skip such steps, set optimizer.non_finite=skip")


def _recent(loads: dict[int, list[int]], before: dict[int, list[int]]) -> dict[int, list[int]]:
    return {
        layer: [new + old * 7 // 8 for new, old in zip(counts, before.get(layer, [0] * len(counts)), strict=True)]
        for layer, counts in loads.items()
    }


def _own_metrics(totals: Totals, taken: dict[str, Any]) -> dict[str, float | None]:
    """Return the means of the objective's metrics."""
    means = {name: mean for name, mean in totals.means.items() if name not in COUNTS}
    for name in (name for name in means if name in taken or name.startswith("eval_") or name in MARKS):
        raise InputError(f"the objective has a metric named {name}, which the trainer logs itself. Rename it")
    return means
