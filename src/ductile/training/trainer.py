"""The training loop. It uses the library's public calls and nothing else."""

import itertools
import time
from dataclasses import replace
from typing import Any

import torch

from ductile.checkpoint.load import load
from ductile.checkpoint.save import save
from ductile.data.order import Microbatch, collate
from ductile.errors import NonFiniteError
from ductile.models.causal_lm import CausalLoss
from ductile.models.indexers import Indexers
from ductile.models.routers import Routers
from ductile.nn.seeds import seed_microbatch
from ductile.optim.optimizer import Optimizer
from ductile.optim.schedule import Schedule
from ductile.parallel.reduction import ReductionFailure
from ductile.parallel.shard import shard
from ductile.parallel.window import Window
from ductile.state.window_record import Totals
from ductile.training import machine
from ductile.training.job import Job, Request
from ductile.training.reporter import Reporter
from ductile.training.resume import to_extra
from ductile.training.run_folder import RunFolder
from ductile.transport.group import Group


class Trainer:
    def __init__(self, job: Job, group: Group, folder: RunFolder, reporter: Reporter) -> None:
        """Collective. Shards the model and loads its state, and writes nothing."""
        recipe, settings = job.recipe, job.recipe.optimizer
        self.job, self.group, self.folder, self.reporter = job, group, folder, reporter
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
        self.schedule = Schedule(
            settings.schedule, job.about.steps, settings.warmup_steps, settings.decay_steps, settings.final_lr_factor
        )
        if job.checkpoint:  # `prepare` has already reviewed any change of settings
            load(job.checkpoint, self.model, self.optimizer, self.window, accept_options=True, fold_replicas=True)
        self.position = job.position
        self._scaled = recipe.precision == "fp16"
        self._may_skip = self._scaled or settings.non_finite == "skip"
        self._seconds = job.about.seconds  # spent on the open window
        self._saved = job.checkpoint
        self._saved_at = time.monotonic()

    def run(self, request: Request, signals: list[int]) -> int:
        """Collective. Train until the end or a reason to stop, and save. Returns the signal that stopped it, or 0."""
        steps, saving = self.job.about.steps, self.job.recipe.checkpoint
        left, received, stepped = request.microbatches, 0, False
        if self.position.complete:
            self._step()
        while self.position.step < steps and left != 0:
            # Clocks and signals differ between ranks, so they vote.
            late = request.deadline is not None and time.time() >= request.deadline
            due = saving.every_minutes is not None and time.monotonic() - self._saved_at >= saving.every_minutes * 60
            votes = self.group.gather([max(signals, default=0), late, due])
            received, late, due = (max(column) for column in zip(*votes, strict=True))
            if received or late:
                break
            if due or (stepped and saving.every_steps and self.position.step % saving.every_steps == 0):
                self._save()

            waiting = self.job.order.rest_of_window(self.position.row)
            taken = waiting[: self.model.grid.data_ranks][:left]
            self._round(taken)
            left = None if left is None else left - len(taken)
            if stepped := len(taken) == len(waiting):
                self._step()
            done = self.window.totals.microbatches
            self.reporter.progress(
                self.position.step + (0 if stepped else done / (done + len(waiting) - len(taken))), steps
            )
        self._save()
        return received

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

    def _step(self) -> None:
        started, step, logging = time.perf_counter(), self.position.step + 1, self.job.recipe.logging
        totals, scale, factor = self.window.totals, self.window.scale, self.schedule(step)
        norm = self._update(step, factor)
        if self.group.device.type == "cuda":
            torch.cuda.synchronize()
        update_seconds = time.perf_counter() - started
        skipped = norm is None and totals.weight > 0
        loss_scale = self.position.loss_scale
        if self._scaled and totals.weight:
            loss_scale = loss_scale.after(overflow=skipped)
        self.position = replace(self.position, step=step, loss_scale=loss_scale, spoiled=False, complete=False)

        metrics: dict[str, Any] = {
            "step": step,
            "loss": totals.mean_loss,
            "grad_norm": norm,
            "lr": self.optimizer.options.adamw.lr * factor,
            "tokens": totals.count,
            "weight": totals.weight,
            "seconds": round(self._seconds + update_seconds, 6),
            "update_seconds": round(update_seconds, 6),
            "peak_memory_mb": round(max(self.group.gather(machine.peak_memory_mb(self.group.device))), 1),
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
        last = step == self.job.about.steps
        if self.job.evaluation and (last or (logging.eval_every_steps and step % logging.eval_every_steps == 0)):
            metrics["eval_loss"] = self._evaluate()
        with self.group.together():
            if self.group.rank == 0:
                self.folder.log(metrics)
        if last or skipped or "eval_loss" in metrics or step % logging.every_steps == 0:
            self.reporter.step(metrics, self.job.about.steps)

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
            self._save()
            raise
        if not gradients.totals.weight or self.position.spoiled:
            return None
        try:
            return self.optimizer.step(gradients, lr_factor=factor)
        except NonFiniteError as error:
            if not self._may_skip:
                raise _with_advice(error, step) from None
            return None

    @torch.no_grad()
    def _evaluate(self) -> float | None:
        assert self.job.evaluation
        rows, size, group = self.job.evaluation.rows, self.job.order.micro_rows, self.group
        loss = weight = 0.0
        self.model.module.eval()
        grid = self.model.grid
        for first in range(0, len(rows), size * grid.data_ranks):
            if mine := rows[first + group.rank // grid.tensor * size :][:size]:
                batch = collate(mine)
                result = [self._loss_of(batch).item(), batch.weight]
            else:
                self.model.idle()
                result = None
            # Keeps the bits: in the rows' order.
            for one_loss, one_weight in filter(None, group.gather(result)[:: grid.tensor]):
                loss, weight = loss + one_loss, weight + one_weight
        self.model.module.train()
        return Totals(weight=weight, loss=loss).mean_loss

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        path = self.folder.history.path(self.position.step, self.window.totals.microbatches)
        if path == self._saved:
            return
        with self.group.together():
            if self.group.rank == 0:
                self.folder.sync()
        for attempt in itertools.count():
            extra = to_extra(self.position, replace(self.job.about, seconds=self._seconds))
            try:
                files, lora = self.job.description.files, self.job.recipe.lora is not None
                save(path, self.model, self.optimizer, self.window, extra=extra, attachments=files, adapters_only=lora)
                break
            except NonFiniteError as error:
                if attempt or not self._may_skip:
                    raise _with_advice(error, self.position.step + 1) from None
                # This window is going to be skipped. Save that fact, with its totals, in place of its sums.
                self.window.load(self.window.header().join({}))
                self.position = replace(self.position, spoiled=True)
        self._saved, self._saved_at = path, time.monotonic()
        with self.group.together():
            if self.group.rank == 0:
                self.folder.history.prune(self.job.recipe.checkpoint.keep)
        self.reporter.say(f"Saved {path}")


def _with_advice(error: NonFiniteError, step: int) -> NonFiniteError:
    return NonFiniteError(f"step {step}: {error}. To skip such steps, set optimizer.non_finite=skip")
