"""The training loop. It trains through the library's public calls and nothing else."""

import itertools
import time
from dataclasses import replace
from typing import Any

import torch

from ductile.checkpoint.load import load
from ductile.data.order import Microbatch, collate
from ductile.errors import DuctileError, NonFiniteError, StorageError
from ductile.kernels.trials.proof import identify
from ductile.models.deepseek_v4.indexers import Indexers
from ductile.models.moe.routers import Routers
from ductile.nn.seeds import seed_microbatch
from ductile.objectives.causal import CausalLoss
from ductile.optim.optimizer import Optimizer
from ductile.parallel.replicas.reduction import ReductionFailure
from ductile.parallel.shard import shard
from ductile.parallel.window import Window
from ductile.run.folder import RunFolder
from ductile.run.resume import to_extra
from ductile.run.stall import Stall
from ductile.state.window_record import Totals
from ductile.training import machine
from ductile.training.callbacks.reporter import Reporter
from ductile.training.evaluation import evaluate
from ductile.training.job import Job, Request
from ductile.training.saving import Saver
from ductile.training.stop import Stop
from ductile.training.survivor import Survivor
from ductile.training.watchdog import Guard
from ductile.transport.device import synchronize
from ductile.transport.group import Group


class Trainer:
    def __init__(self, job: Job, group: Group, folder: RunFolder, reporter: Reporter, guard: Guard) -> None:
        """Collective. Shards the model, and writes nothing."""
        recipe, settings = job.recipe, job.recipe.optimizer
        self.group, self.folder, self.reporter, self.guard = group, folder, reporter, guard
        self.model = shard(
            job.module,
            group,
            storage_dtype=torch.float32 if settings.masters else None,
            weights=job.weights,
            recompute=recipe.recompute,
            prefetch=recipe.prefetch,
            keep_gathered=recipe.keep_gathered,
            exact=recipe.exact,
            owners=job.ownership,
            replicas=recipe.layout.replicas,
            tensor_degree=recipe.layout.tensor,
        )
        self.loss = CausalLoss(self.model)
        self.routers = Routers(job.module)
        self.indexers = Indexers(job.module if recipe.indexer_loss else torch.nn.Module())
        self.window = Window(self.model)
        self.optimizer = Optimizer(
            self.model,
            settings.adamw_options(),
            muon=settings.muon_options(recipe.precision),
            roles=job.roles,
            clip=settings.clip_options(),
            masters=settings.masters,
        )
        self.job = job = job.with_kernels(identify(group.device, self.model.kernels))
        self.schedule = settings.schedule_over(job.about.steps)
        self.position = self._last_step = job.position
        self.saver = Saver(job, self.optimizer, self.window, folder, reporter, guard)
        self.unevaluated = False
        """The last step's evaluation was cut short."""
        self._scaled = recipe.precision == "fp16"
        self._may_skip = self._scaled or settings.non_finite == "skip"
        self._seconds = job.about.seconds  # spent on the open window
        self._survivor: Survivor | None = None

    def load(self) -> None:
        """Collective. `prepare` has already reviewed any change of settings."""
        if self.job.checkpoint:
            with self.guard.timing():
                state = self.model, self.optimizer, self.window
                load(self.job.checkpoint, *state, accept_options=True, fold_replicas=True)

    def run(self, request: Request, stop: Stop) -> None:
        """Collective. Train until the end or a reason to stop, and save."""
        if self.model.grid.replicas > 1:
            self._survivor = Survivor(self.job, self.optimizer, self.window, self.folder)
            self.guard.arm(self._survivor.write)
        try:
            self._finish_evaluation(stop)
            self._train(self._microbatches_left(request), stop)
            self._save(last=True)
        except NonFiniteError:
            self._save_last_step()
            raise
        except DuctileError:
            self.saver.drain()
            raise

    def _train(self, left: int | None, stop: Stop) -> None:
        steps, every, stepped = self.job.about.steps, self.job.recipe.checkpoint.every_steps, False
        if self.position.complete:
            self._step(stop)
        while self.position.step < steps and left != 0:
            due, writing = stop.vote(self.saver.due(), self.saver.busy())
            if stop.wanted:
                break
            if not writing:
                self.saver.finish()
            if due or self.saver.failed or (stepped and every and self.position.step % every == 0):
                self._save()

            pending = self.job.order.rest_of_window(self.position.row)
            taken = pending[: self.model.grid.data_ranks][:left]
            with self.guard.timing():
                self._round(taken)
            left = None if left is None else left - len(taken)
            if stepped := len(taken) == len(pending):
                self._step(stop)
            done = self.window.totals.microbatches
            self.reporter.progress(
                self.position.step + (0 if stepped else done / (done + len(pending) - len(taken))), steps
            )

    def _microbatches_left(self, request: Request) -> int | None:
        """After a restart, those that are in the checkpoint have been done."""
        left, row = request.microbatches, request.counted_from
        while left and row is not None and row < self.position.row:
            done = [rows for rows in self.job.order.rest_of_window(row) if rows.start < self.position.row]
            left, row = max(0, left - len(done)), done[-1].stop
        return left

    def _round(self, microbatches: list[range]) -> None:
        started, job, window = time.perf_counter(), self.job, self.window
        if not window.totals.microbatches:
            window.scale = self.position.loss_scale.scale if self._scaled else 1.0
        if window.turn < len(microbatches):
            batch = collate([job.train.rows[job.order.row_at(position)] for position in microbatches[window.turn]])
            seed_microbatch(job.recipe.seed, self.position.step + 1, window.totals.microbatches + window.turn)
            with self.routers.watch() as routes, self.indexers.watch() as seen:
                loss = self._loss_of(batch)
            tally = self.routers.tally(routes, batch.tokens) if self.routers else None
            auxiliary = None
            if tally is not None and (strength := job.recipe.moe.balance_loss):
                auxiliary = self.routers.balance(routes, batch.tokens, tally) * (strength * batch.weight)
            if self.indexers:
                term = self.indexers.loss(seen, batch.tokens) * (job.recipe.indexer_loss * batch.weight)
                auxiliary = torch.stack([torch.zeros_like(term) if auxiliary is None else auxiliary, term])
            window.backward(loss, count=batch.count, weight=batch.weight, auxiliary=auxiliary, tally=tally)
        else:
            window.idle()
        self.position = replace(self.position, row=microbatches[-1].stop)
        self._seconds += time.perf_counter() - started

    def _loss_of(self, batch: Microbatch) -> torch.Tensor:
        return self.loss(
            batch.input_ids, batch.labels, batch.weights, scale=self.window.scale, positions=batch.positions
        )

    def _step(self, stop: Stop) -> None:
        started, step, logging = time.perf_counter(), self.position.step + 1, self.job.recipe.logging
        totals, scale, factor = self.window.totals, self.window.scale, self.schedule(step)
        with self.guard.timing():
            norm = self._update(step, factor)
            synchronize(self.group.device)
            self.group.require_no_failure()
        update_seconds = time.perf_counter() - started
        skipped = norm is None and totals.weight > 0
        loss_scale = self.position.loss_scale
        if self._scaled and totals.weight:
            loss_scale = loss_scale.after(overflow=skipped)
        stall = (self.position.stall or Stall()).after(skipped=skipped) if norm is None else None
        self.position = replace(
            self.position, step=step, loss_scale=loss_scale, spoiled=False, complete=False, stall=stall
        )

        metrics: dict[str, Any] = {
            "step": step,
            "loss": totals.mean_loss,
            "grad_norm": norm,
            "lr": self.optimizer.options.adamw.lr * factor,
            "tokens": totals.count,
            "weight": totals.weight,
            "seconds": round(self._seconds + update_seconds, 6),
            "update_seconds": round(update_seconds, 6),
            "peak_memory_mb": round(machine.peak_memory_mb(self.group.device), 1),
        }
        self._seconds = 0.0
        if self._scaled:
            metrics["loss_scale"] = scale
        if skipped:
            metrics["skipped"] = True
        if totals.tally:
            metrics |= self._balance(totals, updated=norm is not None)
        if strength := self.job.recipe.indexer_loss:
            metrics["indexer_loss"] = (
                totals.terms[1] / totals.weight / strength if totals.weight and totals.terms else None
            )
        if self._survivor:  # before the next collective, in which another rank's death may show
            synchronize(self.group.device)  # A rescue reads on another stream, and the routers' biases have just moved.
            self._survivor.finished(self.position, metrics, self.saver.durable_step)
        metrics["peak_memory_mb"] = max(self.group.gather(metrics["peak_memory_mb"]))
        if self._evaluation_due():
            metrics |= self._evaluate(stop)
        with self.guard.timing(), self.group.together():
            if self.group.rank == 0:
                self.folder.log(metrics)
        if step == self.job.about.steps or skipped or "eval_loss" in metrics or step % logging.every_steps == 0:
            self.reporter.step(metrics, self.job.about.steps)
        self._last_step = self.position
        if stall and skipped:
            stall.raise_if_stuck(step, scale if self._scaled else None)
        if stall and step == self.job.about.steps and not self._has_learned():
            raise stall.nothing_learned()

    def _has_learned(self) -> bool:
        """From its present data."""
        stall = self.position.stall
        return not stall or stall.steps < self.position.step - self.job.about.data_after

    def _balance(self, totals: Totals, *, updated: bool) -> dict[str, Any]:
        """The routers' part of a step. Returns its metrics."""
        moe, loads = self.job.recipe.moe, self.routers.loads(totals.tally)
        if updated and moe.bias_rate:
            self.routers.move_biases(totals.tally, moe.bias_rate)
        recent = {
            layer: [
                new + old * 7 // 8
                for new, old in zip(counts, self.position.loads.get(layer, [0] * len(counts)), strict=True)
            ]
            for layer, counts in loads.items()
        }
        self.position = replace(self.position, loads=recent)
        total = totals.terms[0] if totals.terms else totals.auxiliary
        term = total / totals.weight / moe.balance_loss if moe.balance_loss and totals.weight else None
        return {**({"balance_loss": term} if moe.balance_loss else {}), "expert_load": loads}

    def _update(self, step: int, factor: float) -> float | None:
        """The gradient norm, or None if the window changed nothing."""
        try:
            gradients = self.window.finish()
        except ReductionFailure:  # The ranks can still agree, and the window is whole.
            self.position = replace(self.position, complete=True)
            self._save(last=True)
            raise
        if not gradients.totals.weight or self.position.spoiled:
            return None
        try:
            return self.optimizer.step(gradients, lr_factor=factor)
        except NonFiniteError as error:
            if not self._may_skip:
                raise _with_advice(error, step) from None
            return None

    def _evaluation_due(self) -> bool:
        step, every = self.position.step, self.job.recipe.logging.eval_every_steps
        return bool(self.job.evaluation and (step == self.job.about.steps or (every and step % every == 0)))

    def _evaluate(self, stop: Stop) -> dict[str, float | None]:
        """Its part of the metrics. A reason to stop does not wait for it."""
        assert self.job.evaluation
        totals = evaluate(
            self.model, self._loss_of, self.job.evaluation, self.job.order.micro_rows, stop.now, self.guard
        )
        self.unevaluated = totals is None
        return {} if totals is None else {"eval_loss": totals.mean_loss}

    def _finish_evaluation(self, stop: Stop) -> None:
        """If the job before this one was stopped in it."""
        if not self._evaluation_due():
            return
        with self.group.together() as vote:
            if self.group.rank == 0:
                vote.value = self.folder.metrics.line_of(self.position.step)
        if (line := vote.values[0]) and "eval_loss" not in line and (found := self._evaluate(stop)):
            with self.group.together():
                if self.group.rank == 0:
                    self.folder.metrics.amend(line | found)
            self.reporter.step(line | found, self.job.about.steps)

    def _save_last_step(self) -> None:
        """Before a non-finite gradient ends the job. The weights and the optimizer's state are still that step's."""
        self.saver.finish()
        self.position = self._last_step
        if self.position.step > self.saver.durable_step and self._has_learned():
            self.window.clear()
            try:
                self.saver.save(
                    self.position.step, to_extra(self.position, replace(self.job.about, seconds=0.0)), last=True
                )
            except (NonFiniteError, StorageError) as error:
                self.reporter.warn(f"step {self.position.step} could not be saved: {error}")

    def _save(self, *, last: bool = False) -> None:
        for attempt in itertools.count():
            extra = to_extra(self.position, replace(self.job.about, seconds=self._seconds))
            try:
                return self.saver.save(self.position.step, extra, last=last)
            except NonFiniteError as error:
                if attempt or not self._may_skip:
                    raise _with_advice(error, self.position.step + 1) from None
                # This window is going to be skipped. Save that fact, with its totals, in place of its sums.
                self.window.load(self.window.header().join({}))
                self.position = replace(self.position, spoiled=True)


def _with_advice(error: NonFiniteError, step: int) -> NonFiniteError:
    return NonFiniteError(f"step {step}: {error}. To skip such steps, set optimizer.non_finite=skip")
