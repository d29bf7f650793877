"""Where a resumed run continues, and for how many steps, if its data, its batch size or its length has changed."""

from dataclasses import replace

from ductile.data.order import Order
from ductile.errors import InputError
from ductile.run.resume import About, Position


def continue_run(
    position: Position, saved: About, now: About, order: Order, *, inside_window: bool
) -> tuple[Position, About, list[str]]:
    """Return the position to resume at, `now` with its step count updated, and notices to print.

    New data starts at its first row, and `epochs` then counts passes over the new data only.
    """
    before, recipe, notices = saved.recipe, now.recipe, []
    new_data, new_windows = now.data != saved.data, recipe.batch.step_rows != before.batch.step_rows
    if inside_window and (new_data or new_windows) and not position.complete:
        position = replace(position, complete=True)
        notices.append(f"Step {position.step + 1} ends with the rows that it already has.")
    done = position.step + position.complete
    if new_data:
        position = replace(position, row=0)
    steps = now.steps
    if recipe.epochs == before.epochs and recipe.epochs and not (new_data or new_windows):
        steps = saved.steps
    elif recipe.epochs:
        epoch, offset = divmod(position.row, order.rows)
        passed = epoch * order.steps_an_epoch + offset // order.step_rows
        steps = max(1, done + recipe.length(order.steps_an_epoch) - passed)
    if new_data:
        notices.append(f"The new data starts at step {done + 1}, from its first row.")
    return position, replace(now, steps=steps, data_after=done if new_data else saved.data_after), notices


def require_steps_left(position: Position, saved: About, now: About, *, own: bool) -> None:
    """Raise if new data, or a new run folder, would get no training step."""
    new_data = now.data != saved.data
    if (new_data or not own) and now.steps <= (done := now.data_after if new_data else position.step):
        advice = "Raise `epochs`" if now.recipe.epochs else f"Set `steps` above {done}, or set `epochs`"
        raise InputError(
            f"there is nothing to train: the run has {now.steps} steps, counted from its first start, and its "
            f"checkpoint has done {done}. {advice}; or export the model, and start a new run from the export"
        )


def describe_extension(position: Position, saved: About, now: About) -> list[str]:
    """Return a notice if the run's length changed. The schedule depends on it, so the learning rate may jump."""
    if now.steps == saved.steps or not (step := position.step) < now.steps:
        return []

    def rate(about: About, step: int) -> str:
        settings = about.recipe.optimizer
        return f"{settings.lr * settings.schedule_over(about.steps)(step):.2e}"

    was = f"was {rate(saved, step)} at step {step}, " if step else ""
    return [
        f"The run is {'extended' if now.steps > saved.steps else 'shortened'} from {saved.steps} to {now.steps} steps. "
        f"The learning rate {was}is {rate(now, step + 1)} at step {step + 1}, and ends at {rate(now, now.steps)}."
    ]
