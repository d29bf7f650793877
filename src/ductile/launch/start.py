"""Running a job: as one rank, as one of torchrun's, or on local ranks that are started again if one of them fails."""

import os
import signal
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from ductile.checkpoint.history import History
from ductile.checkpoint.reader import Checkpoint
from ductile.errors import InputError
from ductile.launch.attempt import attempt, sentences
from ductile.launch.elastic import launcher_is_elastic
from ductile.launch.handover import handing_over, take_over
from ductile.launch.mailbox import Mailbox
from ductile.launch.worker import finished_line, quieten_libraries, work
from ductile.run.folder import RunFolder
from ductile.run.status import confirm_finished
from ductile.training.callbacks.reporter import Reporter
from ductile.training.job import Request
from ductile.training.outcome import Outcome
from ductile.training.prepare import prepare
from ductile.training.shortage import Shortage, levels_of
from ductile.training.signals import noting_signals
from ductile.transport.process import choose_device

MAX_LOCAL_RANKS = 256


def run(request: Request, ranks: int | None, max_restarts: int, make_reporter: Callable[[], Reporter]) -> Outcome:
    """Train on `ranks` local ranks; or, with None, as the only rank or as one that torchrun started."""
    check_rank_count(ranks)
    reporter = make_reporter()
    if ranks is None:
        request = replace(request, elastic=launcher_is_elastic())
        return once_a_host(work(request, make_reporter, leaving_directly(reporter)))

    # Refuse bad input once, here, and download once, before there are several processes to do both.
    quieten_libraries()
    with RunFolder(request.recipe.output) as folder:
        folder.claim(reporter.say)
        job = prepare(request, ranks, choose_device(request.recipe.device, ranks), reporter.watch)
    if job.finished and job.checkpoint and not Checkpoint(job.checkpoint).verify():
        confirm_finished(request.recipe.output)
        reporter.say(finished_line(job))
        return Outcome()
    request = replace(request, counted_from=job.position.row)
    del job
    return _keep_running(request, ranks, max_restarts, reporter)


def check_rank_count(ranks: int | None) -> None:
    if ranks is not None and "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError("torchrun has already started the ranks. Leave --ranks out")
    if ranks is not None and not 1 <= ranks <= MAX_LOCAL_RANKS:
        raise InputError(f"--ranks must be from 1 to {MAX_LOCAL_RANKS}, not {ranks}")


def leaving_directly(reporter: Reporter) -> Callable[[Outcome], NoReturn]:
    """Returns the watchdog's exit function for a rank under torchrun, which must print its own message."""

    def leave(outcome: Outcome) -> NoReturn:
        if line := sentences(outcome.message, outcome.rescued):
            reporter.warn(line)
        os._exit(outcome.code)

    return leave


def once_a_host(outcome: Outcome) -> Outcome:
    """Drop the message on all but the first rank of each host, so that a host prints it once."""
    return outcome if os.environ.get("LOCAL_RANK", "0") == "0" else Outcome(outcome.code)


def serve(request: Path, make_reporter: Callable[[], Reporter]) -> None:
    """The main function of each rank that `--ranks` starts."""
    mailbox = Mailbox.of_launcher()
    mailbox.leave(work(take_over(Request, request), make_reporter, mailbox.leave, mailbox.note))


def _keep_running(request: Request, ranks: int, max_restarts: int, reporter: Reporter) -> Outcome:
    """Start the ranks, and restart them after each fault that is worth a retry, or with leaner settings."""
    history = History(request.recipe.output)
    newest, restarts = history.newest(), 0
    with noting_signals() as signals:
        while not signals:
            with handing_over(request) as path:
                outcome = attempt(ranks, path, request.grace, signals)
            if not outcome.retry:
                return outcome
            # A long run may meet any number of faults. Only restarts in a row without a new checkpoint are limited.
            if saved := (now := history.newest()) != newest:
                newest, restarts = now, 0
            if (shortage := outcome.shortage) and shortage.settings:
                if leaner := _leaner(request, ranks, shortage, outcome.rescued):
                    request = leaner
                    reporter.warn(request.shortages[-1])
                    continue
                # Settings that have got as far as a checkpoint may have met fragmentation, a leak or another process.
                if not saved:
                    return Outcome(1, outcome.message)
            if restarts == max_restarts:
                tried = f". That was after {restarts} restart{'s' * (restarts > 1)}" if restarts else ""
                return Outcome(1, f"{outcome.message}{tried}. Run the same command to go on from the newest checkpoint")
            restarts += 1
            reporter.warn(f"{outcome.message}. Starting again, {restarts} of {max_restarts}")
    return Outcome(128 + signal.Signals(signals[0]))


def _leaner(request: Request, ranks: int, shortage: Shortage, rescued: str | None) -> Request | None:
    """The request for a start with the next levels that `auto` chooses, or None if none of them would help."""
    used = shortage.settings
    assert used
    if not shortage.leaner_levels().keys() & used.automatic or (used.recompute, used.offload) in request.too_large:
        return None
    request = replace(request, too_large=(*request.too_large, *shortage.too_large()))
    try:
        levels = levels_of(prepare(request, ranks, choose_device(request.recipe.device, ranks)).recipe)
    except InputError:  # By the plan, nothing that is left needs less.
        return None
    line = sentences(shortage.what_happened(), rescued, f"Starting again with {used.describe(levels)}")
    return replace(request, shortages=(*request.shortages, line))
