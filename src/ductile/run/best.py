"""Finding a run's best checkpoint."""

from ductile.checkpoint.history import History
from ductile.checkpoint.manifest import MANIFEST
from ductile.checkpoint.reader import Checkpoint
from ductile.errors import InputError
from ductile.files.durable import Location, PathLike, exists, locate
from ductile.run.evaluations import is_evaluated
from ductile.run.metrics import Metrics
from ductile.run.resume import from_checkpoint


def best_checkpoint(run: PathLike) -> Location:
    """Return the checkpoint of the evaluated step that is best by the recipe's `best.metric`."""
    history = History(run)
    if (newest := history.newest()) is None:
        raise InputError(f"{locate(run)} is not a run folder with checkpoints, so it has no best one")
    position, about = from_checkpoint(Checkpoint(newest))
    evaluations, line = about.evaluations, Metrics(locate(run)).line_of(position.step)
    if line and is_evaluated(line) and evaluations.step != position.step:  # A later job finished the evaluation.
        evaluations = evaluations.after(position.step, newest.name, line, about.recipe)
    if (best := evaluations.best_for(about.recipe)) is None:
        raise InputError(f"no step of {locate(run)} has been evaluated for {about.recipe.best.metric}")
    if not exists(history.folder / best.checkpoint / MANIFEST):
        advice = "To keep one, train with checkpoint.keep_best=true"
        if source := about.recipe.checkpoint.resume_from:
            advice += f". If the step was trained before this run branched off, look in {source}"
        raise InputError(
            f"the best step of {locate(run)} is {best.step}, with {about.recipe.best.metric} {best.value:.6g}, and "
            f"it has no checkpoint there. {advice}"
        )
    return history.folder / best.checkpoint
