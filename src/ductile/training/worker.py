"""One rank's part in `ductile train`."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
import xxhash

from ductile.errors import DuctileError
from ductile.nn.projection import projections_of
from ductile.training import machine
from ductile.training.job import Job, Request, prepare
from ductile.training.journal import note_start
from ductile.training.reporter import Reporter
from ductile.training.resume import flat_keys
from ductile.training.run_folder import RunFolder
from ductile.training.signals import noting_signals
from ductile.training.trackers import with_trackers
from ductile.training.trainer import Trainer
from ductile.transport.group import Group
from ductile.transport.process import start


@dataclass(frozen=True)
class Outcome:
    """The exit code, and what to tell the user."""

    code: int = 0
    message: str | None = None


def quieten_libraries() -> None:
    """Their advice is for people who call them directly, and every rank would repeat it."""
    transformers.logging.set_verbosity_error()


def work(request: Request, make_reporter: Callable[[], Reporter]) -> Outcome:
    """Join the ranks, if there are any, and train. Only rank 0 reports, and only its outcome has the message."""
    quieten_libraries()
    first = os.environ.get("RANK", "0") == "0"
    reporter = with_trackers(make_reporter(), request.recipe) if first else Reporter()
    try:
        with start(request.recipe.device) as group:
            signal = train(request, group, reporter)
    except DuctileError as error:
        return Outcome(error.exit_code, str(error) if first else None)
    finally:
        reporter.close()
    return Outcome(128 + signal if signal else 0)


def train(request: Request, group: Group, reporter: Reporter) -> int:
    """Collective. Returns the signal that stopped the run, or 0."""
    _agree(group, flat_keys(request.recipe) | {"--stop-after-microbatches": request.microbatches})
    with RunFolder(request.recipe.output) as folder:
        with group.together():
            if group.rank == 0:
                folder.claim()
        with group.together():
            job = prepare(request, group.world, group.device, reporter.watch)
        _agree(group, _findings(job))
        if job.finished:
            reporter.say(finished_line(job))
            return 0
        torch.set_num_threads(int(job.recipe.threads))
        trainer = Trainer(job, group, folder, reporter)
        with group.together():
            if group.rank == 0:
                folder.begin(job.recipe, job.position.step)
                note_start(job, group, trainer.window.totals.microbatches)

        with noting_signals() as signals:
            _introduce(job, trainer, group, reporter)
            signal = trainer.run(request, signals)
        if trainer.position.step >= job.about.steps:
            reporter.say(f"Finished {job.about.steps} steps.")
        else:
            reporter.say(f"Stopped {_where(trainer)}. Run the same command to go on, on any number of ranks.")
        return signal


def finished_line(job: Job) -> str:
    return f"The run in {job.recipe.output} is finished: {job.position.step} steps. Raise `steps` to train on."


def _findings(job: Job) -> dict[str, Any]:
    """What each rank found on its own host."""
    return {
        "precision": job.recipe.precision,
        "threads": job.recipe.threads,
        "the model's config": xxhash.xxh3_64_hexdigest(job.description.files["config.json"]),
        "the training data": job.about.data,
        "the evaluation data": job.evaluation and job.evaluation.fingerprint,
        "the position to start from": repr(job.position),
    }


def _agree(group: Group, facts: dict[str, Any]) -> None:
    """Collective. Names the first fact that differs. The facts themselves travel only if one does."""
    if len(set(group.gather(xxhash.xxh3_64_hexdigest(repr(facts).encode())))) > 1:
        with group.together(facts) as vote:
            pass
        vote.agreed_on_each()


def _introduce(job: Job, trainer: Trainer, group: Group, reporter: Reporter) -> None:
    recipe = job.recipe
    values = sum(math.prod(p.piece.shape) for p in trainer.model.placements.values() if p.dtype.is_floating_point)
    values += sum(math.prod(p.shape) for m in job.module.modules() for p in projections_of(m).values() if p.packing)
    ranks = f"{group.world} {group.device.type.upper()} rank{'s' if group.world > 1 else ''}"
    reporter.say(
        f"{recipe.model}: {values:,} parameters in {recipe.precision} on {ranks}; "
        f"{job.order.rows:,} rows, {recipe.batch.step_rows} a step, {job.about.steps} steps."
    )
    for notice in job.notices:
        reporter.say(notice)
    used = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * int(recipe.threads)
    if group.device.type == "cpu" and not job.checkpoint and used * 2 <= machine.cores():
        reporter.say(f"This uses {used} of {machine.cores()} cores. More ranks or `threads` would be faster.")
    if job.checkpoint:
        reporter.say(f"Resuming {_where(trainer)}, from {job.checkpoint}")
    reporter.progress(job.position.step, job.about.steps)


def _where(trainer: Trainer) -> str:
    step, microbatches = trainer.position.step, trainer.window.totals.microbatches
    return f"inside step {step + 1}, after microbatch {microbatches}" if microbatches else f"after step {step}"
