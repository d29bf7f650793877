"""What each rank of `ductile train` does: join the others, lock the run folder, resume, and train."""

import gc
import math
import os
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
import transformers
import xxhash

from ductile.checkpoint.manifest import MANIFEST
from ductile.errors import DamagedError
from ductile.files.durable import exists
from ductile.hub.sharing import sharing
from ductile.kernels.trials.proof import lacks_a_compiler
from ductile.launch.elastic import advice_on_launcher, dismiss_spares, fit_layout, hosts_of, room_of, wait_as_spare
from ductile.launch.watched import Watch
from ductile.layout.owners import describe_owners
from ductile.nn.projection import projections_of
from ductile.objectives.objective import Objective
from ductile.run.folder import RunFolder
from ductile.run.journal import note_start
from ductile.run.resume import flat_keys
from ductile.run.status import confirm_finished
from ductile.run.writers import POLL_SECONDS
from ductile.training import machine
from ductile.training.callbacks.reporter import Reporter
from ductile.training.callbacks.trackers import close_quickly, with_trackers
from ductile.training.fitting.settle import with_open_levels
from ductile.training.job import Job, Request
from ductile.training.outcome import Outcome, Result
from ductile.training.prepare import prepare
from ductile.training.shortage import MemorySettings
from ductile.training.signals import noting_signals
from ductile.training.stop import Stop
from ductile.training.trainer import Trainer
from ductile.training.watchdog import Guard, outcome_of
from ductile.transport.group import Group
from ductile.transport.process import own_device


def quieten_libraries() -> None:
    """Turn off the warnings of transformers. They are for people who call it directly, and every rank repeats them."""
    transformers.logging.set_verbosity_error()


def work(
    request: Request,
    make_reporter: Callable[[], Reporter],
    leave: Callable[[Outcome], NoReturn],
    note: Callable[[str, str], None] = lambda topic, text: None,
) -> Outcome:
    """Join the other ranks, if a launcher started any, and train. Only rank 0 reports.

    After a fault, the watchdog calls `leave` to end the process. It calls `note` to tell the launcher of an event.
    """
    quieten_libraries()
    first = os.environ.get("RANK", "0") == "0"
    reporter = make_reporter() if first else Reporter()

    def close_and_leave(outcome: Outcome) -> NoReturn:
        close_quickly(reporter, outcome.code)
        leave(outcome)

    watch = Watch(request.timeout, request.grace, close_and_leave, note)
    meeting_with_spares, outcome, guard = None, Outcome(1), Guard()
    try:
        device = own_device(request.recipe.device)
        meeting = watch.meet()
        if meeting and request.elastic:
            fit = fit_layout(request.recipe.layout, meeting.world)
            if meeting.rank >= fit.ranks:
                return wait_as_spare(meeting)
            meeting_with_spares = meeting if first and fit.ranks < meeting.world else None
            meeting = replace(meeting, world=fit.ranks)
            request = replace(
                request,
                recipe=request.recipe.model_copy(update={"layout": fit.layout}),
                fitted_to_one_replica=fit.layout.replicas == 1 != request.recipe.layout.replicas,
            )
            if fit.notice:
                reporter.say(fit.notice)
            if advice := advice_on_launcher():
                reporter.warn(advice)
        reporter = with_trackers(reporter, request.recipe) if first else reporter
        with watch.join(meeting, device, exact=request.recipe.exact) as (group, guard):
            code = train(request, group, reporter, guard).exit_code
        outcome = Outcome(code)
    except Exception as error:
        outcome = outcome_of(error, guard.memory)
    finally:
        reporter.close(outcome.code)
    if meeting_with_spares:
        dismiss_spares(meeting_with_spares, outcome)
    return outcome


def train(
    request: Request,
    group: Group,
    reporter: Reporter,
    guard: Guard | None = None,
    *,
    objective: Objective | None = None,
    callbacks: Sequence[object] = (),
) -> Result:
    """Collective. Train on ranks that have joined already."""
    given = {"the objective and the callbacks": [type(one).__name__ for one in (objective, *callbacks)]}
    _require_agreement(group, flat_keys(request.recipe) | given | {"--stop-after-microbatches": request.microbatches})
    guard, name = guard or Guard(), group.gather(uuid.uuid4().hex)[0]
    with guard.explaining_shortage(group.rank), RunFolder(request.recipe.output, job=name) as folder:
        _claim(folder, request, group, reporter)
        trainer = _resume(request, group, folder, reporter, guard, objective, callbacks)
        job = trainer.job
        if job.finished:
            if group.rank == 0:
                confirm_finished(folder.path)
            reporter.say(finished_line(job))
            return replace(_result(trainer, 0), metrics=folder.metrics.line_of(job.position.step) or {})
        with noting_signals() as signals:
            with trainer.guard.timing(), group.together():
                if group.rank == 0:
                    resolved = with_open_levels(job.recipe, request.recipe)
                    if earlier := folder.begin(resolved, job.position.step, job.damaged):
                        reporter.say(f"Earlier steps left no checkpoint here. Their metrics are kept in {earlier}.")
                    _note_start(job, group, trainer.window.totals.microbatches, request.shortages)
            if job.recipe.checkpoint.background:
                # Creating this process group needs the launcher's store, which may be gone by the last save.
                _ = group.background
            _report_start(job, trainer, group, reporter)
            trainer.run(request, stop := Stop(group, signals, request.deadline))
        result, best = _result(trainer, stop.signal), trainer.evaluations.best_for(job.recipe)
        if result.finished and best and result.step < result.steps:
            reporter.say(f"Finished early after {result.step} steps: {job.recipe.best.metric} has stopped improving.")
        elif result.finished:
            reporter.say(f"Finished {job.about.steps} steps.")
        else:
            where = _describe_position(trainer)
            reporter.say(f"Stopped {where}. Run the same command to go on, on any number of ranks.")
        if result.best and best:
            reporter.say(f"The best step is {best.step}, with {job.recipe.best.metric} {best.value:.4f}: {result.best}")
        return result


def _result(trainer: Trainer, signal: int) -> Result:
    """Collective."""
    recipe, steps = trainer.job.recipe, trainer.job.about.steps
    best = trainer.evaluations.best_for(recipe) if recipe.checkpoint.keep_best else None
    path = trainer.folder.history.folder / best.checkpoint if best else None
    if path:  # The step may be from before `keep_best` was set, or from the run that this one branched from.
        with trainer.group.together() as vote:
            vote.value = trainer.group.rank == 0 and exists(path / MANIFEST)
        path = path if vote.values[0] else None
    return Result(trainer.finished, trainer.position.step, steps, trainer.saver.newest, path, trainer.metrics, signal)


def _claim(folder: RunFolder, request: Request, group: Group, reporter: Reporter) -> None:
    """Collective. Lock the run folder, once no earlier job's rescue checkpoint is being written.

    An elastic job also waits for the lock, because a host that was cut off holds it until its own watchdog ends it.
    """
    deadline, told = time.monotonic() + (request.timeout + request.grace if request.elastic else 0), None
    while True:
        with group.together() as vote:
            if group.rank == 0:
                vote.value = folder.try_to_claim(patient=request.elastic or request.counted_from is not None)
                if vote.value == "in use" and time.monotonic() >= deadline:
                    raise folder.in_use()
        if (state := vote.values[0]) == "claimed":
            return
        if state != told:
            reporter.say(folder.waiting_line(told := state))
        time.sleep(POLL_SECONDS)


def _resume(
    request: Request,
    group: Group,
    folder: RunFolder,
    reporter: Reporter,
    guard: Guard,
    objective: Objective | None,
    callbacks: Sequence[object],
) -> Trainer:
    """Collective. Returns a trainer that has loaded the newest undamaged checkpoint, if there is one."""
    damaged: dict[str, str] = {}
    if "auto" in (request.recipe.recompute, request.recipe.offload):
        request = replace(request, room=room_of(group))
    if request.recipe.layout.replicas == "auto":
        request = replace(request, hosts=hosts_of(group))
    while True:
        with sharing(group.gather(uuid.uuid4().hex)[0]), group.together():
            job = prepare(request, group.world, group.device, reporter.watch, damaged, objective)
        _require_agreement(group, _local_facts(job))
        torch.set_num_threads(int(job.recipe.threads))
        guard.note_memory(memory := MemorySettings.of(request.recipe, job.recipe, group.world, group.device))
        trainer = Trainer(job, group, folder, reporter, guard, callbacks)
        try:
            trainer.load()
        except DamagedError as error:
            damaged = job.damaged | {str(job.checkpoint): str(error)}
        else:
            for problem in job.damaged.values():
                reporter.warn(f"{problem}. That checkpoint is skipped, and kept")
            guard.note_memory(replace(memory, loaded=True, keep_gathered=trainer.model.rounds.keeps_gathered))
            return trainer
        del job, trainer  # The older checkpoint may have another recipe, so everything is built again.
        gc.collect()


def _note_start(job: Job, group: Group, microbatches: int, shortages: Sequence[str]) -> None:
    layout: dict[str, int | str] = {"ranks": group.world, "device": group.device.type}
    layout |= {key: size for key in ("tensor", "context", "replicas") if (size := getattr(job.recipe.layout, key)) > 1}
    if job.ownership.degree > 1:
        layout["expert owners"] = describe_owners(job.ownership.layers)
    notices = [*shortages, *job.notices]
    note_start(job.recipe.output, job.position.step, microbatches, job.checkpoint is not None, layout, notices)


def finished_line(job: Job) -> str:
    if job.position.step < job.about.steps:
        advice = "Raise early_stopping.patience to train on"
        return f"The run in {job.recipe.output} finished early, after {job.position.step} steps. {advice}."
    length = "epochs" if job.recipe.epochs else "steps"
    return f"The run in {job.recipe.output} is finished: {job.position.step} steps. Raise `{length}` to train on."


def _local_facts(job: Job) -> dict[str, Any]:
    """What a rank works out from its own host's hardware and files. It must be the same on every rank."""
    return {
        "precision": job.recipe.precision,
        "threads": job.recipe.threads,
        "the settings that fit in memory": [job.recipe.recompute, job.recipe.offload, job.recipe.keep_gathered],
        "the replica count": job.recipe.layout.replicas,
        "the commits on huggingface.co": job.about.commits,
        "the model's config": xxhash.xxh3_64_hexdigest(job.description.files["config.json"]),
        "the training data": job.about.data,
        "the evaluation data": {name: rows.fingerprint for name, rows in job.evaluation.items()},
        "the position to start from": repr(job.position),
        "whether the run is finished": job.finished,
    }


def _require_agreement(group: Group, facts: dict[str, Any]) -> None:
    """Collective. Raise an error that names the first fact on which ranks differ. Equal facts cost only a hash."""
    if len(set(group.gather(xxhash.xxh3_64_hexdigest(repr(facts).encode())))) > 1:
        with group.together(facts) as vote:
            pass
        vote.agreed_on_each()


def _report_start(job: Job, trainer: Trainer, group: Group, reporter: Reporter) -> None:
    recipe = job.recipe
    count = sum(math.prod(p.piece.shape) for p in trainer.model.placements.values() if p.dtype.is_floating_point)
    count += sum(math.prod(p.shape) for m in job.module.modules() for p in projections_of(m).values() if p.packing)
    ranks = f"{group.world} {group.device.type.upper()} rank{'s' if group.world > 1 else ''}"
    reporter.say(
        f"{recipe.model}: {count:,} parameters in {recipe.precision} on {ranks}; "
        f"{job.order.rows:,} rows, {recipe.batch.step_rows} a step, {job.about.steps} steps."
    )
    trained = sum(math.prod(p.piece.shape) for p in trainer.model.placements.values() if p.trainable)
    reporter.say(f"{trained:,} parameters ({trained / count:.2%}) are trained.")
    reporter.kernels(trainer.model.kernels)
    for notice in job.notices:
        reporter.say(notice)
    used = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * int(recipe.threads)
    if group.device.type == "cpu" and not job.checkpoint and used * 2 <= machine.cores():
        reporter.say(f"This uses {used} of {machine.cores()} cores. More ranks or `threads` would be faster.")
    if group.device.type == "cpu" and recipe.precision == "bf16" and lacks_a_compiler():
        reporter.say("Ductile's CPU kernels could not be compiled, so this runs slower. They need `cc`, with OpenMP.")
    if group.device.type == "cpu" and machine.emulates(recipe.precision):
        reporter.say(f"This CPU has no {recipe.precision} matmuls, so steps take several times as long as in fp32.")
    if group.device.type != "cpu" and "attention" not in trainer.model.kernels:
        reporter.say("Ductile's attention kernel does not serve this model, so the model's own code runs.")
    if job.checkpoint:
        reporter.say(f"Resuming {_describe_position(trainer)}, from {job.checkpoint}")
    reporter.progress(job.position.step, job.about.steps)


def _describe_position(trainer: Trainer) -> str:
    step, microbatches = trainer.position.step, trainer.window.totals.microbatches
    return f"inside step {step + 1}, after microbatch {microbatches}" if microbatches else f"after step {step}"
