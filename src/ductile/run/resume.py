"""What a checkpoint remembers of its run, and which changes a resume allows."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ductile.checkpoint.diff import ABOUT
from ductile.checkpoint.reader import Checkpoint
from ductile.errors import InputError
from ductile.optim.schedule import LossScale
from ductile.recipe.keys import Recipe
from ductile.redaction import redact_all
from ductile.run.stall import Stall
from ductile.state.schema import from_json, to_json

# The length and the data are compared by what they come to, not by how they are written.
_FREE = (
    "output",
    "layout",
    "checkpoint",
    "logging",
    "recompute",
    "prefetch",
    "keep_gathered",
    "device",
    "steps",
    "epochs",
    "data.train",
    "data.eval",
    "data.cache",
    "data.bad_rows",
    "data.long_chats",
    "data.chat_template",
    "data.template_variables",
    "data.allow_dropped",
    "optimizer.non_finite",
)
_FIXED: tuple[str, ...] = (
    "model",
    "init",
    "freeze",
    "lora",
    "quantize",
    "optimizer.name",
    "optimizer.masters",
    "optimizer.amsgrad",
    "optimizer.roles",
    "optimizer.muon.form",
)
_ROUNDING = ("batch.micro_rows", "threads", "exact")


@dataclass(frozen=True)
class Position:
    """With the window's own totals, all that says where a run is."""

    step: int = 0  # finished steps
    row: int = 0  # rows used, over all epochs
    loss_scale: LossScale = field(default_factory=LossScale)
    spoiled: bool = False  # the open window met a non-finite gradient and will be skipped; its sums were dropped
    complete: bool = False  # the open window takes no more microbatches, and has yet to be stepped
    loads: dict[int, list[int]] = field(default_factory=dict)  # each expert's recent tokens, by layer
    stall: Stall | None = None  # if the last step made no update


@dataclass(frozen=True)
class About:
    recipe: Recipe  # with nothing left `auto` that the bits depend on
    steps: int
    data: str  # the fingerprint of the training rows
    environment: dict[str, str]
    seconds: float = 0.0  # spent on the open window
    answer_ends: list[str] | None = None  # the tokens that end the learned answers of chats, for an export to stop at
    auto_length: bool = False  # the recipe's data.max_length was settled from `auto`
    data_after: int = 0  # the steps that were trained on earlier data
    weights: str | None = None  # a digest of samples of the weights that the run started from
    kept: tuple[str, ...] = ()  # checkpoints that an earlier, larger `keep` had kept
    finals: tuple[str, ...] = ()  # checkpoints that ended the run before it was extended


def to_extra(position: Position, about: About) -> dict[str, Any]:
    return {"position": to_json(position), ABOUT: redact_all(to_json(about))}


def from_checkpoint(checkpoint: Checkpoint) -> tuple[Position, About]:
    try:
        return from_json(Position, checkpoint.extra["position"]), from_json(About, checkpoint.extra[ABOUT])
    except (KeyError, ValueError) as error:
        raise InputError(f"{checkpoint.folder} was not written by `ductile train` ({error})") from None


def review_changes(saved: About, now: About, accept: bool, *, same_model: bool, edit: str | None) -> list[str]:
    """Refuse what would change the result, unless it is accepted. Returns the lines to tell the user.

    `same_model` and `edit` are what was found in the model's folder.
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
    fixed_keys = _FIXED
    if saved.recipe.lora and now.recipe.lora:  # Its base is known by a hash, so it may move but not be cast.
        changes.pop("model", None)
        fixed_keys += ("precision",)
    if fixed := [changes[key] for key in fixed_keys if key in changes]:
        raise InputError(f"the saved state cannot serve this recipe: {'; '.join(fixed)}. Use a new `output`")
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
    """The line to tell the user, if anything has changed that keeps a run only to rounding."""
    keys = (*_ROUNDING, "layout.tensor", "layout.replicas")
    before = flat_keys(saved.recipe) | {"kernels": "torch"} | saved.environment
    after = {key: flat_keys(now.recipe)[key] for key in keys} | now.environment
    # An older checkpoint records fewer facts.
    changes = [f"{key} was {before[key]} and is now {new}" for key, new in after.items() if before.get(key, new) != new]
    return [f"From here the run equals an unbroken one only to rounding: {'; '.join(changes)}."] if changes else []


def flat_keys(recipe: Recipe) -> dict[str, Any]:
    return dict(_flatten(recipe.shown()))


def _flatten(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(value, dict) and key not in ("roles", "owners", "lora", "quantize", "template_variables"):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            # Later patterns win, so their order counts.
            yield (
                prefix + key,
                list(value.items()) if key in ("roles", "quantize") and isinstance(value, dict) else value,
            )
