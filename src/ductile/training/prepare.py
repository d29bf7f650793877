"""Everything that can be checked and prepared before any rank communicates or any file is written."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, get_args

import torch

from ductile.data.order import Order
from ductile.data.rows import Rows
from ductile.data.source import RowKind
from ductile.errors import DuctileError, InputError
from ductile.estimates.cost import Cost, cost_of
from ductile.files.dtypes import PRECISIONS
from ductile.files.durable import locate
from ductile.layout.copy import Fill
from ductile.layout.hosts import Hosts
from ductile.models.context.probe import require_sliceable
from ductile.models.deepseek_v4.indexers import Indexers
from ductile.models.description import Description, find_model
from ductile.models.export.review import follow_source, require_exportable, without_data
from ductile.models.formats.stored import require_decodable
from ductile.models.lora.adapt import Plan
from ductile.models.lora.adaptation import describe
from ductile.models.moe.routers import Routers
from ductile.models.open import with_weights
from ductile.models.score_head import ScoreHead, build_model
from ductile.objectives.choose import objective_of
from ductile.objectives.objective import Objective
from ductile.parallel.experts.discovery import count_experts, find_experts
from ductile.parallel.tensor.split import plan_split
from ductile.parallel.unit import default_units
from ductile.recipe.adapters import plan_adapters
from ductile.recipe.cautions import cautions, require_targets
from ductile.recipe.keys import Recipe
from ductile.recipe.ownership import describe_ownership, grid_of, resolve_owners
from ductile.recipe.replicas import describe_replicas, with_replica_count
from ductile.recipe.roles import choose_roles, describe_roles, freeze
from ductile.run.metrics import Metrics
from ductile.run.recovery import Choice, choose_checkpoint
from ductile.run.resume import About, Position, from_checkpoint
from ductile.state.options import Role
from ductile.training import machine
from ductile.training.callbacks.trackers import check_trackers
from ductile.training.fitting.demand import demand_of
from ductile.training.fitting.room import room_before_start
from ductile.training.fitting.settle import settle_levels
from ductile.training.inputs.data_files import select_data
from ductile.training.inputs.datasets import Watch, read_data, unwatched
from ductile.training.inputs.frozen import is_the_base, open_second
from ductile.training.inputs.head import with_score_head
from ductile.training.inputs.mixture import RecipeData, order_of, rows_of
from ductile.training.inputs.model_folder import sample_weights
from ductile.training.inputs.prompts import read_prompts
from ductile.training.inputs.revisions import pin_frozen, pin_recipe
from ductile.training.inputs.token_rows import choose_token_rows, describe_token_rows
from ductile.training.inputs.tokenizer import describe_tokens, with_tokenizer
from ductile.training.job import Job, Request
from ductile.training.starting_point import StartingPoint, find_starting_point


def prepare(
    request: Request,
    ranks: int,
    device: torch.device,
    watch: Watch = unwatched,
    damaged: Mapping[str, str] | None = None,
    own_objective: Objective | None = None,
) -> Job:
    """The weights come last, so that a job which is refused has downloaded none."""
    objective = choose_objective(request.recipe, own_objective)
    grid_of(request.recipe.layout, ranks)
    check_trackers(request.recipe)
    start = find_starting_point(request, objective, device, damaged or {})
    recipe, model = _build(start, objective, ranks, request.hosts)

    data = read_data(recipe, start.description, model.module, watch, start.saved, start.choice.own, objective.rows)
    train, evaluation = rows_of(data.train), data.evaluation_rows()
    require_targets(train, data.recipe)
    order = order_of(train, data.recipe)
    about = _about(data, train, order, device, own_objective)
    position, about, changes = start.continued(about, order, request.accept_changes)
    rows = " ".join([train.fingerprint, *(f"{name}:{each.fingerprint}" for name, each in evaluation.items())])
    about = replace(about, evaluations=replace(about.evaluations, data=rows))
    prompts = read_prompts(data.recipe, start.description, about.answer_ends or ())
    notices = [*describe_tokens(start.description), *data.notices(), *changes]

    frozen = objective.frozen and pin_frozen(objective.frozen, start.pins)
    steps_left = _steps_left(about, position)
    demand = demand_of(data, start.description, model.module, objective, frozen, device, order, steps_left)
    room = request.room or room_before_start(device, ranks)
    recipe, levels = settle_levels(about.recipe, request, demand, ranks, room, start.position.loads)
    about = replace(about, recipe=recipe, commits=start.pins.commits)
    ownership = resolve_owners(recipe.layout, ranks, model.experts, start.position.loads)

    second, cost = None, model.cost
    if is_the_base(objective, recipe):
        cost = cost.with_forward_of(cost)
    elif frozen:
        second = open_second(frozen, recipe, start.description, model.experts, ownership, ranks, data.longest)
        cost, notices = cost.with_forward_of(second.cost), [*notices, *second.notices]
    opened = _open(start, recipe, model, train, compared=frozen is not None)
    notices = [*start.pins.notices(), *notices, *opened.notices]
    notices += describe_replicas(request.recipe, recipe, ranks)
    notices += describe_ownership(ownership, grid_of(recipe.layout, ranks))
    notices += [*levels, *cautions(recipe, about.steps, model.module)]
    if start.folder and recipe.init == "pretrained":
        about = replace(about, weights=sample_weights(start.folder))
    return Job(
        about,
        position,
        start.checkpoint.folder if start.checkpoint else None,
        start.choice.own and _is_finished(about, position, evaluated=bool(evaluation or prompts)),
        start.choice.damaged,
        opened.description,
        model.module,
        opened.weights,
        opened.roles,
        ownership,
        order,
        train,
        evaluation,
        prompts,
        objective,
        second,
        cost,
        request.accept_changes,
        notices,
        start.saved,
    )


@dataclass(frozen=True, eq=False)
class _Model:
    module: Any  # on the meta device, and without its adapters until `_open`
    plan: Plan | None
    cost: Cost
    experts: dict[int, int]


def _build(start: StartingPoint, objective: Objective, ranks: int, hosts: Hosts | None) -> tuple[Recipe, _Model]:
    """Return the recipe with its replica count, and the model, if that has what the layout and the loss terms need."""
    recipe = start.recipe
    module = build_model(start.description, PRECISIONS[recipe.precision], recipe.seed)
    objective.check(module)
    plan = plan_adapters(recipe, start.description, module)
    if start.folder and recipe.init == "pretrained":
        require_decodable(start.description, start.folder, trained=plan is None)
    freeze(module, recipe.freeze)
    recipe = with_replica_count(recipe, module, ranks, hosts)
    experts = {n: count_experts(routing) for n, routing in find_experts([module, *default_units(module)]).items()}
    resolve_owners(recipe.layout, ranks, experts, start.position.loads)
    plan_split(module, default_units(module), recipe.layout.tensor)
    require_sliceable(module, recipe.layout.context)
    Routers(module).require(balance=recipe.moe.balance_loss > 0, bias=recipe.moe.bias_rate > 0)
    if recipe.indexer_loss:
        Indexers(module).require()
    return recipe, _Model(module, plan, cost_of(module, adapted=plan is not None), experts)


def _about(data: RecipeData, train: Rows, order: Order, device: torch.device, own: Objective | None) -> About:
    return About(
        data.recipe,
        data.recipe.length(order.steps_an_epoch),
        train.fingerprint,
        machine.environment(device),
        auto_length=data.auto_length,
        answer_ends=list(train.ends),
        objective=type(own).__name__ if own else None,
    )


@dataclass(frozen=True, eq=False)
class _Opened:
    description: Description
    weights: Fill | None  # unless a checkpoint holds them all
    roles: dict[str, Role]
    notices: list[str]


def _open(start: StartingPoint, recipe: Recipe, model: _Model, train: Rows, *, compared: bool) -> _Opened:
    """Find the weights, downloading them if need be, and give the module its adapters."""
    module, plan, description, checkpoint = model.module, model.plan, start.description, start.checkpoint
    random_seed = recipe.seed if recipe.init == "random" else None
    source = module, description, recipe.model, PRECISIONS[recipe.precision], random_seed
    opened, notices = None, []
    if plan:  # which changes the parameters that roles are chosen for; and a resume needs the base again
        if start.folder:
            choose_token_rows(plan, recipe, description, start.folder, train.rows, compared=compared)
        opened = with_weights(*source, plan, recipe.seed, start.folder)
        notices += describe(plan.changed, plan.unreachable, plan.adaptation.modules)
        notices += describe_token_rows(plan, description)
    Indexers(module).check_trained(recipe.indexer_loss > 0)
    if Indexers(module) and recipe.init == "random" and not recipe.indexer_loss:
        notices.append("The sparse attention's indexers stay random, since only indexer_loss trains them.")
    saved_optimizer = checkpoint.manifest.optimizer if checkpoint else None
    roles = choose_roles(module, recipe.optimizer, saved_optimizer.roles if saved_optimizer else None)
    if start.choice.own and recipe.checkpoint.resume_from:
        notices.append("The run folder has a checkpoint of its own, so checkpoint.resume_from is not used.")
    if recipe.optimizer.name == "muon":
        notices += describe_roles(module, roles)
    if not checkpoint and not plan:
        opened = with_weights(*source, None, folder=start.folder)
    if opened:
        description = without_data(replace(description, files=opened.files), start.data_paths)
        notices += opened.notices
    if not checkpoint:
        require_exportable(module, description, train.ends)
    elif not opened:
        description, warnings = follow_source(description, recipe.model)
        notices += warnings
    return _Opened(description, opened.weights if opened else None, roles, notices)


def _steps_left(about: About, position: Position) -> int:
    return 0 if about.evaluations.out_of_patience(about.recipe) else max(about.steps - position.step, 0)


def _is_finished(about: About, position: Position, *, evaluated: bool) -> bool:
    ended = not _steps_left(about, position)
    return ended and Metrics(locate(about.recipe.output)).is_complete(position.step, evaluated=evaluated)


def choose_objective(recipe: Recipe, own: Objective | None) -> Objective:
    if own is None:
        return objective_of(recipe.objective)
    if not isinstance(own, Objective) or type(own).loss is Objective.loss:
        raise InputError("the objective must be an object of a subclass of ductile.Objective that implements `loss`")
    if own.rows not in get_args(RowKind):
        raise InputError(f"an objective's `rows` is one of {', '.join(get_args(RowKind))}, not {own.rows!r}")
    if own.rows in ("classes", "numbers") and not own.scores:
        raise InputError(f"an objective with the rows `{own.rows}` needs a score head. Set its `scores` attribute")
    if recipe.objective.name != "causal":
        raise InputError(f"the recipe has objective.name: {recipe.objective.name}, and another objective was passed")
    return own


def preview_data(recipe: Recipe, objective: Objective, watch: Watch = unwatched) -> tuple[Description, RecipeData]:
    """Return the data as `prepare` would have it now. That says what is wrong with a checkpoint, and this does not."""
    choice, saved = Choice(None, {}, False, {}), None
    with suppress(DuctileError):
        if (found := choose_checkpoint(recipe, {})).checkpoint:
            choice, saved = found, from_checkpoint(found.checkpoint)[1]
    recipe = pin_recipe(recipe, choice.checkpoint)[0]
    select_data(recipe)
    description = with_tokenizer(Description.read(recipe.model, find_model(recipe.model)), recipe, check=not saved)
    if objective.scores and (head := ScoreHead.of(Description(recipe.output, choice.attachments))):
        description = head.attached_to(description)
    description = with_score_head(description, recipe, objective)
    module = build_model(description, torch.float32)
    return description, read_data(recipe, description, module, watch, saved, choice.own, objective.rows)
