"""Everything that can be checked and prepared before any rank communicates or any file is written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ductile.data.order import Order
from ductile.data.rows import Rows
from ductile.errors import InputError
from ductile.files.dtypes import PRECISIONS
from ductile.files.durable import Location, locate
from ductile.layout.copy import Fill
from ductile.layout.owners import Ownership
from ductile.models.build import build_on_meta
from ductile.models.deepseek_v4.indexers import Indexers
from ductile.models.description import Description, find_model
from ductile.models.lora.adaptation import describe
from ductile.models.moe.routers import Routers
from ductile.models.open import with_weights
from ductile.parallel.experts.discovery import count_experts, find_experts
from ductile.parallel.tensor import plan_split
from ductile.parallel.unit import default_units
from ductile.recipe.adapters import plan_adapters
from ductile.recipe.cautions import cautions, require_targets
from ductile.recipe.keys import Recipe
from ductile.recipe.ownership import describe_ownership, grid_of, resolve_owners
from ductile.recipe.roles import choose_roles, describe_roles, matching
from ductile.run.metrics import Metrics
from ductile.run.recovery import choose_checkpoint
from ductile.run.resume import About, Position, from_checkpoint, review_changes, review_rounding
from ductile.run.retention import spare_earlier
from ductile.run.stages import continue_run, describe_extension, require_steps_left
from ductile.state.options import Role
from ductile.training import machine
from ductile.training.callbacks.trackers import check_trackers
from ductile.training.datasets import (
    Watch,
    check_data_exists,
    order_of,
    read_data,
    rows_of,
    unwatched,
    with_chat_template,
)
from ductile.training.model_folder import review_model, sample_weights


@dataclass(frozen=True)
class Request:
    """What the command line asked for."""

    recipe: Recipe
    microbatches: int | None = None  # stop after this many more
    deadline: float | None = None  # stop at this time since the epoch
    accept_changes: bool = False
    grace: float = 600.0  # seconds from a signal, or a death, in which to save
    timeout: float = 1800.0  # seconds that a rank waits for another
    elastic: bool = False  # the launcher may bring any number of ranks, so the layout is fitted to them
    counted_from: int | None = None  # the row from which `microbatches` count, if this may be a restart


@dataclass(frozen=True, eq=False)
class Job:
    about: About
    position: Position
    checkpoint: Location | None  # to resume from
    finished: bool  # and saved in this run's own folder, so that there is nothing to do
    damaged: dict[str, str]  # what is wrong with each newer checkpoint, by its path
    description: Description
    module: Any  # on the meta device
    weights: Fill | None  # unless a checkpoint holds them all
    roles: dict[str, Role]
    ownership: Ownership
    order: Order
    train: Rows
    evaluation: Rows | None
    notices: list[str]
    saved: About | None  # as the checkpoint has it

    @property
    def recipe(self) -> Recipe:
        return self.about.recipe

    def with_kernels(self, kernels: str) -> "Job":
        """Which kernels run is known only once they have been tried on the ranks' devices."""
        about = replace(self.about, environment=self.about.environment | {"kernels": kernels})
        rounding = review_rounding(self.saved, about) if self.saved else []
        return replace(self, about=about, notices=[*self.notices, *rounding])


def prepare(
    request: Request,
    ranks: int,
    device: torch.device,
    watch: Watch = unwatched,
    damaged: Mapping[str, str] | None = None,
) -> Job:
    recipe = request.recipe
    grid_of(recipe.layout, ranks)
    check_trackers(recipe)
    check_data_exists(recipe)  # before a download, which may be long

    choice = choose_checkpoint(recipe, damaged or {})
    checkpoint = choice.checkpoint
    defaults: dict[str, object]
    folder = None
    if checkpoint:
        position, saved = from_checkpoint(checkpoint)
        model = review_model(saved, recipe, choice.attachments)
        description = model.description
        defaults = {"precision": saved.recipe.precision, "threads": saved.recipe.threads}
    else:
        position, folder = Position(), find_model(recipe.model)
        description = with_chat_template(Description.read(recipe.model, folder), recipe)
        defaults = {"precision": machine.default_precision(device), "threads": machine.default_threads()}
    recipe = recipe.model_copy(update={key: value for key, value in defaults.items() if getattr(recipe, key) == "auto"})
    if recipe.precision == "fp16" and not recipe.optimizer.masters:
        raise InputError("fp16 needs optimizer.masters: squared gradients underflow in it")

    dtype = PRECISIONS[recipe.precision]
    module = build_on_meta(description.config(), dtype, recipe.seed)
    plan = plan_adapters(recipe, description, module)
    freeze(module, recipe.freeze)
    experts = {n: count_experts(routing) for n, routing in find_experts([module, *default_units(module)]).items()}
    ownership = resolve_owners(recipe.layout, ranks, experts, position.loads)
    plan_split(module, default_units(module), recipe.layout.tensor)
    Routers(module).require(balance=recipe.moe.balance_loss > 0, bias=recipe.moe.bias_rate > 0)
    if recipe.indexer_loss:
        Indexers(module).require()
    data = read_data(recipe, description, module, watch, saved if checkpoint else None, choice.own)
    recipe, notices = data.recipe, data.notices()
    train, evaluation = rows_of(data.train), rows_of(data.evaluation) if data.evaluation else None
    require_targets(train, recipe)
    order = order_of(train, recipe)
    steps = recipe.steps or (recipe.epochs or 0) * order.steps_an_epoch
    about = About(
        recipe,
        steps,
        train.fingerprint,
        machine.environment(device),
        auto_length=data.auto_length,
        answer_ends=list(train.ends),
    )

    saved_roles = None
    if checkpoint:
        window, replicas = checkpoint.manifest.window, checkpoint.manifest.replicas
        inside = bool(window and window.totals.microbatches)
        position, about, changes = continue_run(position, saved, about, order, inside_window=inside)
        notices += review_changes(saved, about, request.accept_changes, same_model=model.same, edit=model.edit)
        require_steps_left(position, saved, about, own=choice.own)
        notices += [*changes, *describe_extension(position, saved, about)]
        if choice.own:
            about, spared = spare_earlier(checkpoint.folder, position, saved, about)
            notices += spared
        if window and window.present and replicas not in (1, recipe.layout.replicas):
            notices.append(
                f"The pending sums of {replicas} replicas are added up, in order, so equal only to rounding."
            )
        elif window and window.present and replicas != saved.recipe.layout.replicas:
            notices.append("The checkpoint was resharded to another replica count, which keeps a run only to rounding.")
        ends = list(dict.fromkeys([*train.ends, *(saved.answer_ends or ())]))
        about = replace(about, seconds=saved.seconds, answer_ends=ends, weights=saved.weights)
        saved_roles = checkpoint.manifest.optimizer.roles if checkpoint.manifest.optimizer else None
    opened = None
    random_seed = recipe.seed if recipe.init == "random" else None
    if plan:  # which changes the parameters that roles are chosen for; and a resume needs the base again
        opened = with_weights(module, description, recipe.model, dtype, random_seed, plan, recipe.seed, folder)
        notices += describe(plan.changed, plan.unreachable)
    Indexers(module).check_trained(recipe.indexer_loss > 0)
    if Indexers(module) and recipe.init == "random" and not recipe.indexer_loss:
        notices.append("The sparse attention's indexers stay random, since only indexer_loss trains them.")
    roles = choose_roles(module, recipe.optimizer, saved_roles)
    if choice.own and recipe.checkpoint.resume_from:
        notices.append("The run folder has a checkpoint of its own, so checkpoint.resume_from is not used.")
    notices += describe_ownership(ownership, grid_of(recipe.layout, ranks))
    if recipe.optimizer.name == "muon":
        notices += describe_roles(module, roles)
    if not checkpoint and not plan:
        opened = with_weights(module, description, recipe.model, dtype, random_seed, None, folder=folder)
    if folder and recipe.init == "pretrained":
        about = replace(about, weights=sample_weights(folder))
    notices += cautions(recipe, about.steps, module)
    weights = opened.weights if opened else None
    notices += opened.notices if opened else ()
    description = replace(description, files=opened.files) if opened else description
    resumed = checkpoint.folder if checkpoint else None
    finished = choice.own and position.step >= about.steps
    finished = finished and Metrics(locate(recipe.output)).is_complete(position.step, evaluated=bool(evaluation))
    return Job(
        about,
        position,
        resumed,
        finished,
        choice.damaged,
        description,
        module,
        weights,
        roles,
        ownership,
        order,
        train,
        evaluation,
        notices,
        saved if checkpoint else None,
    )


def freeze(module: Any, patterns: Sequence[str]) -> None:
    for pattern in patterns:
        for name in matching(module, pattern, "freeze"):
            module.get_parameter(name).requires_grad_(False)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("`freeze` leaves no parameter to train")
