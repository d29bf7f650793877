"""Which of a run's earlier checkpoints a job must not prune."""

from dataclasses import replace

from ductile.checkpoint.history import History
from ductile.files.location import Location
from ductile.run.resume import About, Position


def spare_earlier(checkpoint: Location, position: Position, saved: About, now: About) -> tuple[About, list[str]]:
    """Return `now` with the checkpoints to protect from pruning, and notices to print.

    Call it when a run resumes from its own `checkpoint`. Later checkpoints store the result, so the protection lasts.
    """
    settings, before, notices = now.recipe.checkpoint, saved.recipe.checkpoint.keep, []
    finals, kept = saved.finals, () if settings.prune_earlier else saved.kept
    if saved.steps <= position.step < now.steps:
        finals = (*finals, checkpoint.name)
        notices.append(f"{checkpoint} ended the run, and is never pruned.")
    if settings.keep < before and not settings.prune_earlier:
        names = [path.name for path in History(now.recipe.output).all()]
        kept = tuple(sorted({*kept, *names[-before:]} & {*names}))
        notices.append(
            f"checkpoint.keep was {before} and is now {settings.keep}, for new checkpoints. The {len(kept)} that are "
            f"there stay, unless you pass checkpoint.keep={settings.keep} on the command line."
        )
    return replace(now, kept=kept, finals=finals), notices
