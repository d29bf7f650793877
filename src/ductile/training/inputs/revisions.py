"""Pinning everything that a recipe takes from the Hub to a commit, which is the same at every start of a run."""

from contextlib import nullcontext, suppress
from dataclasses import replace

from ductile.checkpoint.reader import Checkpoint
from ductile.errors import InputError
from ductile.hub.address import Address, is_hub_name, split_url
from ductile.hub.commits import Pins
from ductile.models.open import guess_base
from ductile.objectives.objective import Frozen
from ductile.recipe.data_keys import SourceKeys, Sources
from ductile.recipe.keys import Recipe
from ductile.run.resume import from_checkpoint


def pin_recipe(recipe: Recipe, checkpoint: Checkpoint | None = None) -> tuple[Recipe, Pins]:
    """Return the recipe with each Hub name as `owner/name@commit`, and the commits that its branches and tags gave.

    `checkpoint` is the one to resume from. The commits that it records are used, wherever their branches are now.
    """
    saved = from_checkpoint(checkpoint)[1] if checkpoint else None
    pins, data, objective = Pins(saved.commits if saved else {}), recipe.data, recipe.objective
    sources = {key: _pin_sources(getattr(data, key), pins) for key in ("train", "eval") if getattr(data, key)}
    frozen = {
        key: _pin_name(name, "model", pins) for key in ("reference", "teacher") if (name := getattr(objective, key))
    }
    changes: dict[str, object] = {
        "data": data.model_copy(update=sources),
        "objective": objective.model_copy(update=frozen),
    }
    if model := _pin_model(recipe, checkpoint, pins):
        changes |= {"model": str(model), "revision": model.revision}
    if (lora := recipe.lora) and lora.adapter:
        # A resume does not read the adapter again, so it need not exist any more.
        unchanged = saved and saved.recipe.lora and saved.recipe.lora.adapter == lora.adapter
        with suppress(InputError) if saved else nullcontext():
            adapter = lora.adapter if unchanged else _pin_name(lora.adapter, "adapter", pins)
            changes["lora"] = lora.model_copy(update={"adapter": adapter})
    return recipe.model_copy(update=changes), pins


def pin_frozen(frozen: Frozen, pins: Pins) -> Frozen:
    """Pin an objective's second model, which a user's own objective names outside the recipe."""
    return replace(frozen, model=_pin_name(frozen.model, "model", pins)) if frozen.model else frozen


def _pin_name(name: str, what: str, pins: Pins) -> str:
    return str(pins.pin(Address.parse(name), what)) if is_hub_name(name) else name


def _pin_model(recipe: Recipe, checkpoint: Checkpoint | None, pins: Pins) -> Address | None:
    if not is_hub_name(recipe.model):
        if recipe.revision:
            raise InputError(f"`revision` is for a model on huggingface.co, and {recipe.model} is a local path")
        return None
    address = Address.parse(recipe.model)
    address = address.at(recipe.revision or address.revision)
    before = from_checkpoint(checkpoint)[1].recipe if checkpoint else None
    if checkpoint and before and not (before.revision or address.revision):
        # The model is a folder that has gone, or the run has recorded no commit. Only a LoRA run still needs it.
        if not (recipe.lora and recipe.init == "pretrained"):
            return None
        if before.model == recipe.model and (guess := guess_base(address, checkpoint)):
            pins.commits[address.key] = guess
    return pins.pin(address, "model")


def _pin_sources(written: Sources, pins: Pins) -> Sources:
    if isinstance(written, str):
        return _pin_url(written, None, pins)
    return tuple(source.model_copy(update=_pin_source(source, pins)) for source in written)


def _pin_source(source: SourceKeys, pins: Pins) -> dict[str, str | None]:
    name = source.path.removeprefix("hf://datasets/").rstrip("/")
    if source.format == "datasets" and is_hub_name(name) and "/" in name:
        address = Address.parse(name, "dataset")
        address = address.at(source.revision or address.revision)
        # Without the Hub, `datasets` may still find the data in its own cache. If not, loading it gives the reason.
        with nullcontext() if address.revision else suppress(InputError):
            address = pins.pin(address, "data set")
        return {"path": str(address), "revision": address.revision}
    path = _pin_url(source.path, source.revision, pins)
    if source.revision and not split_url(path):
        raise InputError(f"a source's `revision` is for data on huggingface.co, and {source.path} is not there")
    return {"path": path, "revision": found[0].revision if (found := split_url(path)) else None}


def _pin_url(url: str, revision: str | None, pins: Pins) -> str:
    if not (found := split_url(url)):
        return url
    address = pins.pin(
        found[0].at(revision or found[0].revision), "data set" if found[0].kind == "dataset" else "model"
    )
    return f"hf://{address.repo}@{address.revision}{found[1]}"
