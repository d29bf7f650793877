"""The steps of the check, which every rank runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from ductile.check.recipes import built_in, sizes_for, write_inputs
from ductile.check.runs import STEPS, Interrupted, Runs
from ductile.errors import DuctileError, RankError
from ductile.recipe.keys import Recipe
from ductile.training.callbacks.reporter import Reporter
from ductile.training.outcome import Outcome
from ductile.training.watchdog import Guard
from ductile.transport.device import describe
from ductile.transport.group import Group


def check(
    recipe: Recipe | None, overrides: Sequence[str], folder: Path, group: Group, guard: Guard, reporter: Reporter
) -> Outcome:
    """Collective. Check `recipe`, or else the built-in recipes with `overrides`. `folder` is empty and shared."""
    facts = describe(group.device)
    processor, details = facts.pop("processor"), ", ".join(f"{key} {value}" for key, value in facts.items())
    reporter.say(f"Checking {_ranks(group.world)} on {processor}: {details}.")
    with group.together():
        recipes = {recipe.model: recipe} if recipe else built_in(folder, group.device, group.world, overrides)
        for name in recipes if group.rank == 0 and not recipe else ():
            write_inputs(folder, name, recipes[name], sizes_for(group.device))
    all_runs = {
        name: Runs(settings, folder / f"runs-{number}", group, guard, reporter)
        for number, (name, settings) in enumerate(recipes.items())
    }
    try:
        # The runs on all ranks come first. Once a subset has made process groups, ranks disagree on new groups' names.
        faults = _train_on_all(all_runs, group, reporter)
        faults = _repeat_on_fewer(all_runs, group, reporter) + faults
    except Interrupted as signal:
        return Outcome(128 + signal.args[0])
    if faults:
        return Outcome(1, f"the check failed: {'; '.join(faults)}")
    reporter.say("The check passed.")
    return Outcome()


def _train_on_all(all_runs: Mapping[str, Runs], group: Group, reporter: Reporter) -> list[str]:
    """Collective. Train each recipe with a stop and a resume. Returns a message for each kernel that failed."""
    verdicts: dict[str, str | None] = {}
    for name, runs in all_runs.items():
        early = " Until then it has recompute=selective." * runs.starts_selective
        reporter.say(f"{name}: training {STEPS} steps on {_ranks(group.world)}, with {runs.stop}.{early}")
        runs.train_with_a_stop()
        for kernel, fault in runs.stopped.verdicts.items():
            if kernel not in verdicts or (fault and not verdicts[kernel]):
                verdicts[kernel] = fault
                reporter.say(f"  kernel {kernel}: {f'FAILED: {fault}' if fault else 'passed'}")
        with group.together():
            if group.rank == 0:
                reporter.say(f"{name}: {runs.speed()}.")
    if not verdicts:
        reporter.say("No GPU kernel was used, so none was tried.")
    return [fault for fault in verdicts.values() if fault]


def _repeat_on_fewer(all_runs: Mapping[str, Runs], group: Group, reporter: Reporter) -> list[str]:
    """Collective. Train each recipe again without a stop. Returns the first difference of each that has one."""
    differences = []
    for name, runs in all_runs.items():
        if not runs.recipe.exact:
            reporter.say(f"{name}: the bits are not compared, because `exact` is false.")
            continue
        count = runs.fewer_ranks
        part = group.split([ranks for ranks in (range(count), range(count, group.world)) if ranks], connect=False)
        levels = f", with {other}" if (other := runs.other_levels()) else ""
        reporter.say(f"{name}: training again on {_ranks(count)}, without a stop{levels}.")
        _on_some_ranks(partial(runs.train_unbroken, part) if group.rank < count else None, group)
        compared = f"{_ranks(group.world)} with a stop and {_ranks(count)} without"
        if difference := runs.first_difference():
            differences.append(f"{name} differs between {compared}, first in {difference}")
            reporter.say(f"{name}: DIFFERENT bits on {compared}, first in {difference}.")
        else:
            reporter.say(f"{name}: the same bits on {compared}.")
    return differences


def _on_some_ranks(work: Callable[[], None] | None, group: Group) -> None:
    """Collective. Ranks without work wait for the others, and all ranks then raise any error or signal of theirs."""
    refusal, signal = None, 0
    try:
        if work:
            work()
    except Interrupted as interrupted:
        signal = interrupted.args[0]
    except DuctileError as error:
        if isinstance(error, RankError):  # Other ranks may be stuck, so the watchdog must handle it.
            raise
        refusal = error
    with group.together(signal) as vote:
        if refusal:
            raise refusal
    if signal := max(vote.values):
        raise Interrupted(signal)


def _ranks(count: int) -> str:
    return f"{count} rank{'s' * (count > 1)}"
