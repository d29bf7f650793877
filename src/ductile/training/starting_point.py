"""Where a job starts: from its model's files or from a checkpoint, and with which of the run's settled values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ductile.checkpoint.reader import Checkpoint
from ductile.data.order import Order
from ductile.errors import InputError
from ductile.hub.commits import Pins
from ductile.models.description import Description, find_model
from ductile.objectives.objective import Objective
from ductile.recipe.keys import Recipe
from ductile.recipe.replicas import sums_at_first_start
from ductile.run.recovery import Choice, choose_checkpoint
from ductile.run.resume import (
    About,
    Position,
    from_checkpoint,
    require_same_objective,
    review_changes,
    review_pending_sums,
)
from ductile.run.retention import spare_earlier
from ductile.run.stages import continue_run, describe_extension, require_steps_left
from ductile.training import machine
from ductile.training.inputs.data_files import select_data
from ductile.training.inputs.head import with_score_head
from ductile.training.inputs.model_folder import ModelReview, review_model
from ductile.training.inputs.revisions import pin_recipe
from ductile.training.inputs.tokenizer import with_tokenizer
from ductile.training.job import Request


@dataclass(frozen=True, eq=False)
class StartingPoint:
    recipe: Recipe  # pinned to commits, and with the `auto`s that a run keeps settled
    pins: Pins
    choice: Choice
    model: ModelReview
    position: Position
    saved: About | None  # as the checkpoint has it
    folder: Path | None  # of the model's files, at a first start
    data_paths: list[str]

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.choice.checkpoint

    @property
    def description(self) -> Description:
        return self.model.description

    def continued(self, about: About, order: Order, accept: bool) -> tuple[Position, About, list[str]]:
        """Review what has changed since any checkpoint, and carry over what the run remembers. Also return notices."""
        checkpoint, saved, own = self.checkpoint, self.saved, self.choice.own
        if not (checkpoint and saved):
            return self.position, about, []
        window = checkpoint.manifest.window
        inside = bool(window and window.totals.microbatches)
        position, about, changes = continue_run(self.position, saved, about, order, inside_window=inside)
        notices = review_changes(saved, about, accept, same_model=self.model.same, edit=self.model.edit)
        require_steps_left(position, saved, about, own=own)
        notices += [*changes, *describe_extension(position, saved, about)]
        if own:
            about, spared = spare_earlier(checkpoint.folder, position, saved, about)
            notices += spared
        notices += review_pending_sums(checkpoint.manifest, saved, about.recipe)
        ends = list(dict.fromkeys([*(about.answer_ends or ()), *(saved.answer_ends or ())]))
        about = replace(about, seconds=saved.seconds, answer_ends=ends, weights=saved.weights)
        return position, replace(about, evaluations=saved.evaluations, callbacks=saved.callbacks), notices


def find_starting_point(
    request: Request, objective: Objective, device: torch.device, damaged: Mapping[str, str]
) -> StartingPoint:
    choice = choose_checkpoint(request.recipe, damaged)
    recipe, pins = pin_recipe(request.recipe, choice.checkpoint)
    selection = select_data(recipe)  # before a download, which may be long
    folder, saved = None, None
    if choice.checkpoint:
        position, saved = from_checkpoint(choice.checkpoint)
        model = review_model(saved, recipe, choice.attachments)
        require_same_objective(saved.recipe, recipe)
    else:
        position, folder = Position(), find_model(recipe.model)
        description = with_tokenizer(Description.read(recipe.model, folder), recipe)
        model = ModelReview(with_score_head(description, recipe, objective), same=True)
    recipe = _settled(recipe, saved, request, device)
    return StartingPoint(recipe, pins, choice, model, position, saved, folder, [*selection.paths()])


def _settled(recipe: Recipe, saved: About | None, request: Request, device: torch.device) -> Recipe:
    """Replace each `auto` that is settled at a run's first start, and then kept."""
    defaults: dict[str, object]
    if saved:
        defaults = {"precision": saved.recipe.precision, "threads": saved.recipe.threads, "sums": saved.recipe.sums}
    else:
        defaults = {"precision": machine.default_precision(device), "threads": machine.default_threads()}
        defaults["sums"] = "fixed" if request.fitted_to_one_replica else sums_at_first_start(recipe)
    recipe = recipe.model_copy(update={key: value for key, value in defaults.items() if getattr(recipe, key) == "auto"})
    if recipe.precision == "fp16" and not recipe.optimizer.masters:
        raise InputError("fp16 needs optimizer.masters: squared gradients underflow in it")
    return recipe
