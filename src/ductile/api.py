"""Running a recipe from Python, and reading its data for a loop of one's own."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from ductile.cli.display import TrainingDisplay, byte_progress
from ductile.data.microbatch import Microbatch, collate
from ductile.data.order import Order
from ductile.data.rows import Rows
from ductile.errors import InputError
from ductile.launch import worker
from ductile.objectives.objective import Objective
from ductile.recipe.keys import Recipe
from ductile.recipe.parser import read_recipe, validate, with_overrides
from ductile.training.callbacks.hooks import check_callbacks
from ductile.training.callbacks.reporter import Reporter
from ductile.training.callbacks.trackers import with_trackers
from ductile.training.inputs.mixture import order_of, rows_of
from ductile.training.job import Request
from ductile.training.outcome import Result
from ductile.training.prepare import choose_objective, preview_data
from ductile.transport.meeting import meet
from ductile.transport.process import join, own_device, restoring_settings

RecipeLike = str | os.PathLike[str] | Mapping[str, Any]


def train(
    recipe: RecipeLike,
    objective: Objective | None = None,
    callbacks: Sequence[object] = (),
    *,
    overrides: Sequence[str] = (),
    stop_after_microbatches: int | None = None,
    time_limit: float | None = None,
    accept_changes: bool = False,
    grace: float = 600.0,
) -> Result:
    """Start or resume a run in this process, as `ductile train` does. It raises on an error, and never exits.

    Under torchrun, or with a process group of your own, it is collective. Otherwise this process is the only rank.

    Args:
        recipe: A recipe's path, or its keys as a mapping.
        objective: Your own, in place of the recipe's `objective`.
        callbacks: Objects with any of `on_start(run)`, `on_step(run, metrics)`, `on_evaluation(run, metrics)`,
            `on_save(run, path)` and `on_end(run)`; and with `state_dict` and `load_state_dict` if they have state.
        overrides: As on the command line, such as "optimizer.lr=1e-5".
        time_limit: In seconds, as is `grace`. These and the other arguments are the command's flags.
    """
    settings, callbacks = _read(recipe, overrides), [*callbacks]
    check_callbacks(callbacks)
    if stop_after_microbatches is not None and stop_after_microbatches < 0:
        raise InputError(f"stop_after_microbatches must not be negative, and is {stop_after_microbatches}")
    deadline = None if time_limit is None else time.time() + time_limit
    if not 0 < grace < 1e8:
        raise InputError(f"grace must be a positive number of seconds, under 1e8, and is {grace}")
    request = Request(settings, stop_after_microbatches, deadline, accept_changes, grace)
    device = own_device(settings.device)
    verbosity, deterministic = transformers.logging.get_verbosity(), settings.exact or device.type == "cpu"
    with restoring_settings(device), join(meet(), device, deterministic=deterministic) as group:
        reporter, code = with_trackers(TrainingDisplay(), settings) if group.rank == 0 else Reporter(), 1
        worker.quieten_libraries()
        try:
            with torch.enable_grad():
                result = worker.train(request, group, reporter, objective=objective, callbacks=callbacks)
            code = result.exit_code
        finally:
            transformers.logging.set_verbosity(verbosity)
            reporter.close(code)
    return result


@dataclass(frozen=True, eq=False)
class RecipeRows:
    """A recipe's tokenised rows, with their masks and weights, and the order in which `train` takes them."""

    train: Rows
    evaluation: Mapping[str, Rows]  # by the source's name, which is "" for those that have none
    order: Order
    steps: int

    def window(self, step: int) -> list[range]:
        """Return the microbatches of a step, counted from 1, each as the positions of its rows in the run."""
        if step < 1:
            raise InputError(f"steps are counted from 1, so there is no step {step}")
        epoch, offset = divmod(step - 1, self.order.steps_an_epoch)
        return self.order.rest_of_window(epoch * self.order.rows + offset * self.order.step_rows)

    def microbatch(self, positions: Sequence[int]) -> Microbatch:
        return collate([self.train.rows[self.order.row_at(position)] for position in positions])


def open_data(recipe: RecipeLike, objective: Objective | None = None, *, overrides: Sequence[str] = ()) -> RecipeRows:
    """Read and tokenise a recipe's data, as `train` would. It loads no weights, and does not communicate."""
    settings = _read(recipe, overrides)
    data = preview_data(settings, choose_objective(settings, objective), byte_progress)[1]
    order = order_of(rows := rows_of(data.train), settings)
    return RecipeRows(rows, data.evaluation_rows(), order, settings.length(order.steps_an_epoch))


def _read(recipe: RecipeLike, overrides: Sequence[str]) -> Recipe:
    if not isinstance(recipe, Mapping):
        return read_recipe(Path(recipe).expanduser(), overrides)
    try:
        fields = json.loads(
            json.dumps(recipe, default=lambda value: dict(value) if isinstance(value, Mapping) else os.fspath(value))
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"a recipe holds only numbers, strings, paths, lists and mappings: {error}") from None
    return validate(Recipe, with_overrides(fields, overrides), "the recipe")
