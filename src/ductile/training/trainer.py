"""The training loop: rounds, steps, evaluations and saves, in the same order on every rank."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ductile.checkpoint.load import load
from ductile.errors import DuctileError, GridError, NonFiniteError, StorageError
from ductile.estimates.levels import Levels
from ductile.kernels.trials.proof import identify
from ductile.objectives.language_model import FrozenModel, LanguageModel
from ductile.optim.optimizer import Optimizer
from ductile.parallel.replicas.reduction import ReductionFailure
from ductile.parallel.shard import shard
from ductile.parallel.window import Window
from ductile.run.evaluations import is_evaluated
from ductile.run.folder import RunFolder
from ductile.run.resume import About
from ductile.training.callbacks.hooks import Callbacks, Run
from ductile.training.callbacks.reporter import Reporter
from ductile.training.evaluation import Evaluator
from ductile.training.inputs.frozen import shard_second
from ductile.training.job import Job, Request
from ductile.training.rescue.survivor import Survivor
from ductile.training.rounds import Rounds
from ductile.training.saving import Saver
from ductile.training.steps import Steps, with_advice
from ductile.training.stop import Stop
from ductile.training.watchdog import Guard
from ductile.transport.group import Group


class Trainer:
    def __init__(
        self,
        job: Job,
        group: Group,
        folder: RunFolder,
        reporter: Reporter,
        guard: Guard,
        callbacks: Sequence[object] = (),
    ) -> None:
        """Collective. Shards the models, and writes nothing."""
        recipe, settings, levels = job.recipe, job.recipe.optimizer, Levels.of(job.recipe)
        self.group, self.folder, self.reporter, self.guard = group, folder, reporter, guard
        self.model = shard(
            job.module,
            group,
            storage_dtype=torch.float32 if settings.masters else None,
            weights=job.weights,
            recompute=levels.recompute,
            offload=levels.offload,
            prefetch=recipe.prefetch,
            keep_gathered=recipe.keep_gathered,
            exact=recipe.exact,
            owners=job.ownership,
            replicas=int(recipe.layout.replicas),
            tensor_degree=recipe.layout.tensor,
            context_degree=recipe.layout.context,
        )
        frozen = FrozenModel(self.model, adapters_off=True) if job.objective.frozen else None
        if job.second:
            frozen, identity = shard_second(job.second, recipe, self.model)
            job = job.with_frozen(identity)
        elif frozen:
            job = job.with_frozen(None)
        self.window = Window(self.model, sums=recipe.sums)
        self.optimizer = Optimizer(
            self.model,
            settings.adamw_options(),
            muon=settings.muon_options(recipe.precision),
            roles=job.roles,
            clip=settings.clip_options(),
            masters=settings.masters,
        )
        self.job = job = job.with_arithmetic(identify(group.device, self.model.kernels), self.model.tensor_split)
        self._rounds = Rounds(job, LanguageModel(self.model, frozen), self.window)
        self._steps = Steps(job, self.optimizer, self.window, self._rounds.terms, guard)
        self._evaluator = Evaluator(job, self.model, self._rounds, guard)
        self._run = Run(recipe, self.model, self.optimizer, job.description, job.about.steps, job.position.step)
        self._callbacks = Callbacks(callbacks, self._run)
        self.saver = Saver(job, self.optimizer, self.window, folder, reporter, guard, self._callbacks)
        self.position = self._last_step = job.position
        self.evaluations = job.about.evaluations
        self.metrics: dict[str, Any] = {}
        """The last line that this job has logged."""
        self._unevaluated = False  # the last step's evaluation was cut short
        self._seconds = job.about.seconds  # spent on the open window
        self._survivor = Survivor(job, self.optimizer, self.window, folder)

    @property
    def finished(self) -> bool:
        return not self._has_steps_left() and not self._unevaluated

    def load(self) -> None:
        """Collective. `prepare` has already reviewed any change of settings."""
        if self.job.checkpoint:
            with self.guard.timing():
                state = self.model, self.optimizer, self.window
                load(self.job.checkpoint, *state, accept_options=True, fold_replicas=True)
            self._callbacks.load(self.job.about.callbacks)

    def run(self, request: Request, stop: Stop) -> None:
        """Collective. Train until the end or a reason to stop, and save."""
        with self._survivor.protecting(self.guard, request.grace):
            self._train_and_save(request, stop)
        self._callbacks.call("on_end")

    def _train_and_save(self, request: Request, stop: Stop) -> None:
        try:
            self._callbacks.call("on_start")
            self._catch_up_on_evaluation(stop)
            self._train(self._microbatches_left(request), stop)
            self._save(blocking=True)
            if stop.refusal:
                raise stop.refusal
        except NonFiniteError:
            self._save_last_step()
            raise
        except Exception as error:
            if isinstance(error, DuctileError) or not self.guard.ends_the_process:
                self.saver.drain()
            raise

    def _has_steps_left(self) -> bool:
        return self.position.step < self.job.about.steps and not self.evaluations.out_of_patience(self.job.recipe)

    def _train(self, left: int | None, stop: Stop) -> None:
        every, stepped, run = self.job.recipe.checkpoint.every_steps, False, self._run
        if self.position.complete:
            self._step(stop)
        while self._has_steps_left() and left != 0:
            asked, run.save_wanted = run.save_wanted, False
            due, writing, asked_to_stop = stop.vote(asked or self.saver.due(), self.saver.busy(), run.stop_wanted)
            if stop.wanted or asked_to_stop:
                break
            if not writing:
                self.saver.finish()
            if due or self.saver.failed or (stepped and every and self.position.step % every == 0):
                self._save()

            pending = self.job.order.rest_of_window(self.position.row)
            taken = pending[: self.model.grid.data_ranks][:left]
            with stop.at_a_bad_row(), self.guard.timing():
                self._round(taken)
            if stop.refusal:
                break
            left = None if left is None else left - len(taken)
            if stepped := len(taken) == len(pending):
                self._step(stop)
            done = self.window.totals.microbatches
            fraction = 0 if stepped else done / (done + len(pending) - len(taken))
            self.reporter.progress(self.position.step + fraction, self.job.about.steps)

    def _microbatches_left(self, request: Request) -> int | None:
        """Return how many more microbatches to run. After a restart, those in the checkpoint count as done."""
        left, row = request.microbatches, request.counted_from
        while left and row is not None and row < self.position.row:
            done = [rows for rows in self.job.order.rest_of_window(row) if rows.start < self.position.row]
            left, row = max(0, left - len(done)), done[-1].stop
        return left

    def _round(self, microbatches: list[range]) -> None:
        started = time.perf_counter()
        if not self.window.totals.microbatches:
            self.window.scale = self.position.loss_scale.scale if self._steps.scaled else 1.0
            if self.window.sums == "fixed":
                self.window.expect(self._rounds.weight_of_window(self.position.row), self.position.forecast)
                self.position = replace(self.position, first_row=self.position.row)
        self._rounds.train(microbatches, self.position.step + 1)
        self.position = replace(self.position, row=microbatches[-1].stop)
        self._seconds += time.perf_counter() - started

    def _update(self) -> dict[str, Any]:
        """Take the optimizer step, and return its metrics. A window that did not suit its grid first runs again.

        Nothing is saved meanwhile: a checkpoint's name says how far the run has come, so it must never go back.
        """
        while True:
            try:
                self.position, metrics = self._steps.take(self.position, self._seconds)
                return metrics
            except GridError:
                self.reporter.warn(f"step {self.position.step + 1} runs again, with a grid that suits its gradients")
            row = min(self.position.first_row or 0, self.position.row)  # New data starts again from row 0.
            self.position = replace(self.position, row=row, forecast=self.window.forecast)
            pending, size = self.job.order.rest_of_window(row), self.model.grid.data_ranks
            for first in range(0, len(pending), size):
                with self.guard.timing():
                    self._round(pending[first : first + size])

    def _step(self, stop: Stop) -> None:
        if not self._survivor.may_step():  # A signal has come, so the window is saved as it is.
            self.position = replace(self.position, complete=True)
            stop.wanted = True  # even if a callback has replaced the handler that notes signals
            return
        try:
            metrics = self._update()
        except ReductionFailure:  # The ranks can still agree, and the window is whole.
            self.position = replace(self.position, complete=True)
            self._save(blocking=True)
            raise
        self._seconds, self._run.step = 0.0, self.position.step
        if self.evaluations.initial:
            metrics["initial"], self.evaluations = self.evaluations.initial, replace(self.evaluations, initial=None)
        if not self._callbacks.have_state:  # before the next collective, in which another rank's death may show
            self._remember_step(metrics)
        metrics["peak_memory_mb"] = max(self.group.gather(metrics["peak_memory_mb"]))
        self._callbacks.add_metrics("on_step", metrics)
        if self._callbacks.have_state:
            self._remember_step(metrics)
        if self._evaluator.due(self.position):
            self._evaluate(metrics, stop)
        with self.guard.timing(), self.group.together():
            if self.group.rank == 0:
                self.folder.log(metrics)
        step, stall, skipped = self.position.step, self.position.stall, "skipped" in metrics
        if (
            not self._has_steps_left()
            or skipped
            or is_evaluated(metrics)
            or step % self.job.recipe.logging.every_steps == 0
        ):
            self.reporter.step(metrics, self.job.about.steps)
        self._last_step, self.metrics = self.position, metrics
        if stall and skipped:
            stall.raise_if_stuck(step, metrics.get("loss_scale"))
        if stall and step == self.job.about.steps and not self._has_learned():
            raise stall.nothing_learned()
        self._keep_if_best()

    def _remember_step(self, metrics: dict[str, Any]) -> None:
        if self._survivor.active:
            self._survivor.finished(self.position, self._about(0.0), metrics, self.saver.durable_step)

    def _has_learned(self) -> bool:
        """Whether any step on the present data has changed the weights."""
        stall = self.position.stall
        return not stall or stall.steps < self.position.step - self.job.about.data_after

    def _evaluate(self, metrics: dict[str, Any], stop: Stop) -> None:
        """Add the evaluation to a step's metrics, unless they have it. A reason to stop does not wait for it."""
        found = None
        with stop.at_a_bad_row():
            found = {} if is_evaluated(metrics) else self._evaluator.run(stop.now)
        self._unevaluated = found is None
        if found is not None:
            metrics |= found
            self._callbacks.add_metrics("on_evaluation", metrics)
            name = self.saver.path(self.position.step).name
            self.evaluations = self.evaluations.after(self.position.step, name, metrics, self.job.recipe)

    def _catch_up_on_evaluation(self, stop: Stop) -> None:
        """Evaluate before the first step, or where the job that wrote the checkpoint was stopped before it could."""
        step, counted = self.position.step, self.evaluations.step
        if not self._evaluator.due(self.position):
            return
        with self.group.together() as vote:
            if self.group.rank == 0 and step:
                vote.value = self.folder.metrics.line_of(step)
        line = vote.values[0]
        if counted == step and (not line or is_evaluated(line)):
            return
        metrics = dict(line or {"step": step})
        self._evaluate(metrics, stop)
        if self._unevaluated or metrics == line:
            self._keep_if_best()
            return
        with self.group.together():
            if self.group.rank == 0 and line:
                self.folder.metrics.amend(metrics)
        self.reporter.step(metrics, self.job.about.steps)
        self.metrics = metrics
        self._keep_if_best()

    def _keep_if_best(self) -> None:
        """The save is blocking, so that no later checkpoint can name a best one that was never completed."""
        best = self.evaluations.best_for(self.job.recipe)
        if (
            best
            and best.checkpoint == self.saver.path(self.position.step).name
            and self.job.recipe.checkpoint.keep_best
        ):
            self._save(blocking=True)

    def _about(self, seconds: float) -> About:
        """Collective. A callback that this job lacks keeps its saved state."""
        states = self.job.about.callbacks | self._callbacks.states()
        return replace(self.job.about, seconds=seconds, evaluations=self.evaluations, callbacks=states)

    def _save_last_step(self) -> None:
        """Before a non-finite gradient ends the job. The weights and the optimizer's state are still that step's."""
        self.saver.finish()
        self.position = self._last_step
        if self.position.step > self.saver.durable_step and self._has_learned():
            self.window.clear()
            try:
                self.saver.save(self.position, self._about(0.0), blocking=True)
            except (NonFiniteError, StorageError) as error:
                self.reporter.warn(f"step {self.position.step} could not be saved: {error}")

    def _save(self, *, blocking: bool = False) -> None:
        self.saver.finish()  # Its `on_save` may change a callback's state.
        for attempt in itertools.count():
            try:
                return self.saver.save(self.position, self._about(self._seconds), blocking=blocking)
            except NonFiniteError as error:
                if attempt or not self._steps.may_skip:
                    raise with_advice(error, self.position.step + 1) from None
                # This window is going to be skipped. Save that fact, with its totals, in place of its sums.
                self.window.load(self.window.header().join({}))
                self.position = replace(self.position, spoiled=True)
