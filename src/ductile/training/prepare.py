"""Everything that can be checked and prepared before any rank communicates or any file is written."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

import torch

from ductile.data.order import Order
from ductile.data.source import RowKind
from ductile.errors import DuctileError, InputError
from ductile.files.dtypes import PRECISIONS
from ductile.files.durable import locate
from ductile.models.context.probe import require_sliceable
from ductile.models.deepseek_v4.indexers import Indexers
from ductile.models.description import Description, find_model
from ductile.models.export.review import follow_source, require_exportable, without_data
from ductile.models.formats.stored import require_decodable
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
from ductile.recipe.replicas import describe_replicas, sums_at_first_start, with_replica_count
from ductile.recipe.roles import choose_roles, describe_roles, matching
from ductile.run.metrics import Metrics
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
from ductile.training.callbacks.trackers import check_trackers
from ductile.training.flops import cost_of
from ductile.training.inputs.data_files import select_data
from ductile.training.inputs.datasets import Watch, read_data, unwatched
from ductile.training.inputs.frozen import is_the_base, open_second
from ductile.training.inputs.head import with_score_head
from ductile.training.inputs.mixture import RecipeData, order_of, rows_of
from ductile.training.inputs.model_folder import ModelReview, review_model, sample_weights
from ductile.training.inputs.prompts import read_prompts
from ductile.training.inputs.revisions import pin_frozen, pin_recipe
from ductile.training.inputs.token_rows import choose_token_rows, describe_token_rows
from ductile.training.inputs.tokenizer import describe_tokens, with_tokenizer
from ductile.training.job import Job, Request


def prepare(
    request: Request,
    ranks: int,
    device: torch.device,
    watch: Watch = unwatched,
    damaged: Mapping[str, str] | None = None,
    own_objective: Objective | None = None,
) -> Job:
    recipe = request.recipe
    objective = choose_objective(recipe, own_objective)
    grid_of(recipe.layout, ranks)
    check_trackers(recipe)

    choice = choose_checkpoint(recipe, damaged or {})
    checkpoint = choice.checkpoint
    recipe, pins = pin_recipe(recipe, checkpoint)
    selection = select_data(recipe)  # before a download, which may be long
    folder, saved = None, None
    if checkpoint:
        position, saved = from_checkpoint(checkpoint)
        model = review_model(saved, recipe, choice.attachments)
        description = model.description
        require_same_objective(saved.recipe, recipe)
    else:
        position, folder = Position(), find_model(recipe.model)
        description = with_tokenizer(Description.read(recipe.model, folder), recipe)
        description = with_score_head(description, recipe, objective)
    recipe = _settled(recipe, saved, request, device)

    dtype = PRECISIONS[recipe.precision]
    module = build_model(description, dtype, recipe.seed)
    objective.check(module)
    plan = plan_adapters(recipe, description, module)
    if folder and recipe.init == "pretrained":
        require_decodable(description, folder, trained=plan is None)
    freeze(module, recipe.freeze)
    recipe = with_replica_count(recipe, module, ranks, request.hosts)
    cost = cost_of(module, adapted=plan is not None)
    experts = {n: count_experts(routing) for n, routing in find_experts([module, *default_units(module)]).items()}
    ownership = resolve_owners(recipe.layout, ranks, experts, position.loads)
    _require_fitting_model(module, recipe)
    data = read_data(recipe, description, module, watch, saved, choice.own, objective.rows)
    recipe, notices = data.recipe, [*describe_tokens(description), *data.notices()]
    train, evaluation = rows_of(data.train), data.evaluation_rows()
    require_targets(train, recipe)
    order = order_of(train, recipe)
    steps = recipe.length(order.steps_an_epoch)
    about = About(
        recipe,
        steps,
        train.fingerprint,
        machine.environment(device),
        auto_length=data.auto_length,
        answer_ends=list(train.ends),
        objective=type(own_objective).__name__ if own_objective else None,
    )

    if saved:
        position, about, changes = _continued(choice, position, saved, about, order, model, request.accept_changes)
        notices += changes
    rows = " ".join([train.fingerprint, *(f"{name}:{each.fingerprint}" for name, each in evaluation.items())])
    about = replace(about, evaluations=replace(about.evaluations, data=rows))
    prompts = read_prompts(recipe, description, about.answer_ends or ())
    second = None
    if is_the_base(objective, recipe):
        cost = cost.with_forward_of(cost)
    elif objective.frozen:
        frozen = pin_frozen(objective.frozen, pins)
        second = open_second(frozen, recipe, description, experts, ownership, ranks, data.longest)
        cost, notices = cost.with_forward_of(second.cost), [*notices, *second.notices]
    about, notices = replace(about, commits=pins.commits), [*pins.notices(), *notices]
    opened = None
    random_seed = recipe.seed if recipe.init == "random" else None
    if plan:  # which changes the parameters that roles are chosen for; and a resume needs the base again
        if folder:
            choose_token_rows(plan, recipe, description, folder, train.rows, compared=objective.frozen is not None)
        opened = with_weights(module, description, recipe.model, dtype, random_seed, plan, recipe.seed, folder)
        notices += describe(plan.changed, plan.unreachable, plan.adaptation.modules)
        notices += describe_token_rows(plan, description)
    Indexers(module).check_trained(recipe.indexer_loss > 0)
    if Indexers(module) and recipe.init == "random" and not recipe.indexer_loss:
        notices.append("The sparse attention's indexers stay random, since only indexer_loss trains them.")
    saved_optimizer = checkpoint.manifest.optimizer if checkpoint else None
    roles = choose_roles(module, recipe.optimizer, saved_optimizer.roles if saved_optimizer else None)
    if choice.own and recipe.checkpoint.resume_from:
        notices.append("The run folder has a checkpoint of its own, so checkpoint.resume_from is not used.")
    notices += describe_replicas(request.recipe, recipe, ranks)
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
    if opened:
        description = without_data(replace(description, files=opened.files), selection.paths())
    if not checkpoint:
        require_exportable(module, description, train.ends)
    elif not opened:
        description, warnings = follow_source(description, recipe.model)
        notices += warnings
    resumed = checkpoint.folder if checkpoint else None
    finished = choice.own and (position.step >= about.steps or about.evaluations.out_of_patience(recipe))
    evaluated = bool(evaluation or prompts)
    finished = finished and Metrics(locate(recipe.output)).is_complete(position.step, evaluated=evaluated)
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
        prompts,
        objective,
        second,
        cost,
        request.accept_changes,
        notices,
        saved,
    )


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


def _require_fitting_model(module: Any, recipe: Recipe) -> None:
    """Refuse a model that lacks what the layout or a loss term needs."""
    plan_split(module, default_units(module), recipe.layout.tensor)
    require_sliceable(module, recipe.layout.context)
    Routers(module).require(balance=recipe.moe.balance_loss > 0, bias=recipe.moe.bias_rate > 0)
    if recipe.indexer_loss:
        Indexers(module).require()


def _continued(
    choice: Choice, position: Position, saved: About, about: About, order: Order, model: ModelReview, accept: bool
) -> tuple[Position, About, list[str]]:
    """Review what has changed since the checkpoint, and carry over what the run remembers. Also return the notices."""
    checkpoint = choice.checkpoint
    assert checkpoint
    window = checkpoint.manifest.window
    inside = bool(window and window.totals.microbatches)
    position, about, changes = continue_run(position, saved, about, order, inside_window=inside)
    notices = review_changes(saved, about, accept, same_model=model.same, edit=model.edit)
    require_steps_left(position, saved, about, own=choice.own)
    notices += [*changes, *describe_extension(position, saved, about)]
    if choice.own:
        about, spared = spare_earlier(checkpoint.folder, position, saved, about)
        notices += spared
    notices += review_pending_sums(checkpoint.manifest, saved, about.recipe)
    ends = list(dict.fromkeys([*(about.answer_ends or ()), *(saved.answer_ends or ())]))
    about = replace(about, seconds=saved.seconds, answer_ends=ends, weights=saved.weights)
    about = replace(about, evaluations=saved.evaluations, callbacks=saved.callbacks)
    return position, about, notices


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


def freeze(module: Any, patterns: Sequence[str]) -> None:
    for pattern in patterns:
        for name in matching(module, pattern, "freeze"):
            module.get_parameter(name).requires_grad_(False)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("`freeze` leaves no parameter to train")
