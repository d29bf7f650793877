"""Whether a run is finished, for scripts that decide whether to start another job."""

from contextlib import suppress
from dataclasses import dataclass

import yaml

from ductile.checkpoint.history import History
from ductile.checkpoint.reader import Checkpoint
from ductile.errors import DuctileError, InputError
from ductile.files.durable import Location, PathLike, exists, locate, read_file, replace_file
from ductile.recipe.keys import Recipe
from ductile.run.folder import FINISHED, RECIPE
from ductile.run.metrics import Metrics
from ductile.run.resume import from_checkpoint

_LENGTH_KEYS = "steps", "epochs", "early_stopping"


@dataclass(frozen=True)
class RunStatus:
    finished: bool
    progress: str  # how far the newest checkpoint has come, in words

    def __str__(self) -> str:
        return f"{'finished' if self.finished else 'unfinished'}: {self.progress}"


def status_of(output: PathLike) -> RunStatus:
    """Read the status from the run's newest checkpoint, so that it is right however the last job ended."""
    run = locate(output)
    if (newest := History(run).newest()) is None:
        if not exists(run / RECIPE):
            raise InputError(f"{run} is not a run folder: it has no {RECIPE}")
        return RunStatus(False, "no checkpoint")
    position, about = from_checkpoint(checkpoint := Checkpoint(newest))
    recipe, window = about.recipe, checkpoint.manifest.window
    evaluated = bool(recipe.data.eval or recipe.data.holdout or recipe.logging.samples)
    finished = position.step >= about.steps or about.evaluations.out_of_patience(recipe)
    finished = finished and Metrics(run).is_complete(position.step, evaluated=evaluated)
    progress = f"step {position.step} of {about.steps}"
    if window and window.totals.microbatches:
        progress += f", and microbatch {window.totals.microbatches} of the next"
    finished = finished and not _is_being_extended(run, recipe)
    return RunStatus(finished or read_file(run / FINISHED) == newest.name.encode(), progress)


def confirm_finished(output: PathLike) -> None:
    """Call it when a job finds nothing left to do. If its recipe has shortened the run, no checkpoint shows that."""
    with suppress(DuctileError):
        if not status_of(output).finished and (newest := History(output).newest()):
            replace_file(locate(output) / FINISHED, newest.name.encode())


def _is_being_extended(run: Location, saved: Recipe) -> bool:
    """Whether a job has started with another length since the checkpoint."""
    with suppress(yaml.YAMLError):
        if isinstance(latest := yaml.safe_load(read_file(run / RECIPE) or b""), dict):
            before = saved.shown()
            return any(latest.get(key) != before.get(key) for key in _LENGTH_KEYS)
    return False
