"""Running the check: as one rank, as one of torchrun's, or on local ranks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from ductile.check.procedure import check
from ductile.check.recipes import confined, settings_of
from ductile.check.scratch import Scratch
from ductile.errors import DuctileError
from ductile.launch.attempt import attempt
from ductile.launch.handover import handing_over, take_over
from ductile.launch.mailbox import Mailbox
from ductile.launch.start import check_rank_count, leaving_directly, once_a_host
from ductile.launch.watched import Watch
from ductile.launch.worker import quieten_libraries
from ductile.recipe.keys import Recipe
from ductile.recipe.ownership import grid_of
from ductile.training.callbacks.reporter import Reporter
from ductile.training.job import Request
from ductile.training.outcome import Outcome
from ductile.training.prepare import prepare
from ductile.training.signals import noting_signals
from ductile.training.watchdog import outcome_of
from ductile.transport.process import choose_device, own_device

_GRACE_SECONDS = 20  # The check has nothing to save, and torchrun kills its ranks after 30 s.


@dataclass(frozen=True)
class CheckRequest:
    """What the command line asked for."""

    recipe: Recipe | None
    overrides: tuple[str, ...]  # for the built-in recipes
    folder: str | None  # the parent of the scratch folder
    timeout: float

    @property
    def settings(self) -> Recipe:
        return self.recipe or settings_of(self.overrides)


def run(request: CheckRequest, ranks: int | None, reporter: Reporter) -> Outcome:
    """Run the check on `ranks` local ranks; or, with None, as the only rank or as one that torchrun started."""
    check_rank_count(ranks)
    if ranks is None:
        return once_a_host(_work(request, reporter, leaving_directly(reporter)))

    # Refuse bad input once, here, and download once, before there are several processes to do both.
    quieten_libraries()
    device = choose_device(request.settings.device, ranks)
    grid_of(request.settings.layout, ranks)
    with Scratch(request.folder) as scratch:
        folder = scratch.make()
        if request.recipe:
            prepare(Request(confined(request.recipe, folder)), ranks, device, reporter.watch)
        with handing_over(replace(request, folder=str(folder))) as path, noting_signals() as signals:
            outcome = attempt(ranks, path, _GRACE_SECONDS, signals, "check-rank")
        return Outcome(128 + signals[0]) if signals else outcome


def serve(request: Path, reporter: Reporter) -> None:
    """The main function of each rank that `--ranks` starts."""
    mailbox = Mailbox.of_launcher()
    mailbox.leave(_work(take_over(CheckRequest, request), reporter, mailbox.leave))


def _work(request: CheckRequest, reporter: Reporter, leave: Callable[[Outcome], NoReturn]) -> Outcome:
    def tidy_and_leave(outcome: Outcome) -> NoReturn:
        scratch.remove()
        leave(outcome)

    quieten_libraries()
    watch = Watch(request.timeout, _GRACE_SECONDS, tidy_and_leave, lambda topic, text: None)
    with Scratch(request.folder) as scratch:
        try:
            settings = request.settings
            device = own_device(settings.device)
            with watch.join(watch.meet(), device, exact=settings.exact) as (group, guard):
                reporter = reporter if group.rank == 0 else Reporter()
                return check(request.recipe, request.overrides, scratch.share(group), group, guard, reporter)
        except DuctileError as error:
            return outcome_of(error)
