"""What a checkpoint records about its run, and which changes to the recipe a resume allows."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ductile.checkpoint.diff import ABOUT
from ductile.checkpoint.manifest import Manifest
from ductile.checkpoint.reader import Checkpoint
from ductile.errors import InputError
from ductile.optim.schedule import LossScale
from ductile.recipe.keys import Recipe
from ductile.redaction import redact_all
from ductile.run.evaluations import Evaluations
from ductile.run.stall import Stall
from ductile.state.fixed_point import Forecast
from ductile.state.schema import from_json, to_json

# Keys that may change at any resume. The run's length and data are compared by step count and fingerprint instead.
_FREE = (
    "output",
    "revision",  # It is compared as a part of `model`.
    "layout",
    "checkpoint",
    "logging",
    "best",
    "early_stopping",
    "recompute",
    "offload",
    "prefetch",
    "keep_gathered",
    "device",
    "steps",
    "epochs",
    "data.train",
    "data.eval",
    "data.holdout",
    "objective.reference",  # A frozen model is compared by its weights.
    "objective.teacher",
    "data.cache",
    "data.bad_rows",
    "data.long_chats",
    "data.chat_template",
    "tokens.as_text",
    "data.template_variables",
    "data.allow_dropped",
    "optimizer.non_finite",
)
# Keys that determine what the saved state holds, so not even --accept-changes allows them to change.
_FIXED: tuple[str, ...] = (
    "model",
    "init",
    "freeze",
    "lora",
    "quantize",
    "tokens.add",
    "tokens.eos",
    "tokens.pad",
    "objective.labels",
    "optimizer.name",
    "optimizer.masters",
    "optimizer.amsgrad",
    "optimizer.roles",
    "optimizer.muon.form",
)
# Keys that are compared as a whole, because their own keys vary or they may be null.
_WHOLE = (
    "config",
    "roles",
    "owners",
    "lora",
    "quantize",
    "template_variables",
    "class_weights",
    "samples",
    "early_stopping",
)
# Keys whose change alters the result only by floating-point rounding.
_ROUNDING = ("batch.micro_rows", "threads", "exact", "sums")
TENSOR_SPLIT = "the tensor split"
"""The key under which a checkpoint's environment records what tensor ranks split."""


@dataclass(frozen=True)
class Position:
    """How far a run has come. Together with the open window's totals, it is all that the loop needs to resume."""

    step: int = 0  # finished steps
    row: int = 0  # rows used, over all epochs
    loss_scale: LossScale = field(default_factory=LossScale)
    spoiled: bool = False  # the open window met a non-finite gradient and will be skipped; its sums were dropped
    complete: bool = False  # the open window has all its microbatches, and waits for its optimizer step
    loads: dict[int, list[int]] = field(default_factory=dict)  # a decaying token count per expert, by layer
    stall: Stall | None = None  # set if the last step made no update
    forecast: Forecast | None = None  # with fixed sums: for the grid of the next window to open
    first_row: int | None = None  # with fixed sums: where the open window began, in case it must run again


@dataclass(frozen=True)
class About:
    """The facts about a run that its checkpoints record, and that a resume compares with its own."""

    recipe: Recipe  # with every `auto` that affects the bits resolved
    steps: int
    data: str  # the fingerprint of the training rows
    environment: dict[str, str]
    seconds: float = 0.0  # spent on the open window
    answer_ends: list[str] | None = None  # the tokens that end trained chat answers; an export's stop tokens
    auto_length: bool = False  # the recipe's data.max_length was resolved from `auto`
    data_after: int = 0  # how many steps were trained before the data last changed
    weights: str | None = None  # a digest of samples of the weights that the run started from
    kept: tuple[str, ...] = ()  # checkpoints retained under an earlier, larger `keep`, which are not pruned
    finals: tuple[str, ...] = ()  # checkpoints that ended the run before it was extended
    objective: str | None = None  # the class of a user's own objective
    frozen: str | None = None  # a hash of the weights of the objective's second model
    evaluations: Evaluations = field(default_factory=Evaluations)
    callbacks: dict[str, str] = field(default_factory=dict)  # each callback's state, as JSON
    commits: dict[str, str] = field(default_factory=dict)  # what the Hub's branches and tags were resolved to


def to_extra(position: Position, about: About) -> dict[str, Any]:
    # A callback's state must come back as it was given, so it is not redacted.
    return {"position": to_json(position), ABOUT: redact_all(to_json(about)) | {"callbacks": about.callbacks}}


def from_checkpoint(checkpoint: Checkpoint) -> tuple[Position, About]:
    try:
        position, about = from_json(Position, checkpoint.extra["position"]), from_json(About, checkpoint.extra[ABOUT])
    except (KeyError, ValueError) as error:
        raise InputError(f"{checkpoint.folder} was not written by `ductile train` ({error})") from None
    if about.recipe.sums == "auto":  # The run is older than the key.
        about = replace(about, recipe=about.recipe.model_copy(update={"sums": "float"}))
    return position, about


def require_same_objective(saved: Recipe, now: Recipe) -> None:
    if saved.objective.name != now.objective.name:
        raise InputError(
            f"the checkpoint was trained with objective.name: {saved.objective.name}, and cannot go on with "
            f"{now.objective.name}. Export it, and start a run with the export as its `model` and a new `output`"
        )


def review_changes(saved: About, now: About, accept: bool, *, same_model: bool, edit: str | None) -> list[str]:
    """Raise if the recipe or data changed in a way that alters the result, unless `accept`. Return notices to print.

    `same_model` says whether the recipe still names the run's model, perhaps at another path. `edit` describes a change
    to the model's config or tokenizer files.
    """
    before, after = flat_keys(saved.recipe), flat_keys(now.recipe)
    if same_model:
        before["model"] = after["model"]
    for lora in (before["lora"], after["lora"]):
        if lora and lora["adapter"]:
            lora["adapter"] = os.path.relpath(os.path.expanduser(lora["adapter"]))
    changes = {
        key: f"{key} was {before[key]} and is now {after[key]}"
        for key in after
        if before[key] != after[key] and key not in _FREE and key.partition(".")[0] not in _FREE
    }
    if now.recipe.sums == "fixed":  # A run may always change to these.
        changes.pop("sums", None)
    fixed_keys = _FIXED
    if saved.recipe.lora and now.recipe.lora:  # A hash identifies the base model, so it may move but not change dtype.
        changes.pop("model", None)
        fixed_keys += ("precision",)
    if fixed := [changes[key] for key in fixed_keys if key in changes]:
        raise InputError(f"the saved state cannot serve this recipe: {'; '.join(fixed)}. Use a new `output`")
    if now.objective != saved.objective:
        changes["objective"] = (
            f"the objective was {saved.objective or 'built in'} and is now {now.objective or 'built in'}"
        )
    if edit:
        changes["files"] = edit
    if now.steps < saved.steps:
        changes["steps"] = f"the run had {saved.steps} steps and now has {now.steps}"
    if now.data != saved.data:
        changes["data"] = f"the rows of {now.recipe.data.name} are not those that the run has used"
    if changes and not accept:
        raise InputError(
            f"the run cannot resume as it was: {'; '.join(changes.values())}. "
            "Undo that, use a new `output`, or pass --accept-changes"
        )
    accepted = [change for key, change in changes.items() if key not in _ROUNDING]
    return [f"Accepted: {'; '.join(accepted)}."] if accepted else []


def review_rounding(saved: About, now: About) -> list[str]:
    """Return a notice if a change means that the run matches an uninterrupted one only up to rounding."""
    degrees = "layout.tensor", "layout.context", *(["layout.replicas"] if now.recipe.sums == "float" else [])
    keys = (*_ROUNDING, *degrees)
    unrecorded = {"kernels": "torch"} | ({TENSOR_SPLIT: "transformers' plan"} if saved.recipe.layout.tensor > 1 else {})
    before = flat_keys(saved.recipe) | unrecorded | saved.environment
    after = {key: flat_keys(now.recipe)[key] for key in keys} | now.environment
    # An older checkpoint records fewer facts.
    changes = [f"{key} was {before[key]} and is now {new}" for key, new in after.items() if before.get(key, new) != new]
    return [f"From here the run equals an unbroken one only to rounding: {'; '.join(changes)}."] if changes else []


def review_pending_sums(manifest: Manifest, saved: About, now: Recipe) -> list[str]:
    """Return notices about an open window of floating sums, whose bits depend on the replica count."""
    window, replicas = manifest.window, manifest.replicas
    if not window or not window.present or window.fixed:
        return []
    notices = ["The open step is finished with float sums, and later ones are fixed."] if now.sums == "fixed" else []
    if replicas not in (1, now.layout.replicas):
        notices.append(f"The pending sums of {replicas} replicas are added up, in order, so equal only to rounding.")
    elif replicas != saved.recipe.layout.replicas:
        notices.append("The checkpoint was resharded to another replica count, which keeps a run only to rounding.")
    return notices


def flat_keys(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe's values by dotted key, with credentials redacted."""
    return dict(_flatten(recipe.shown()))


def _flatten(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(value, dict) and key not in _WHOLE:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            # Later patterns win, so these maps are compared as ordered lists.
            yield (
                prefix + key,
                list(value.items()) if key in ("roles", "quantize") and isinstance(value, dict) else value,
            )
