"""Checks at a resume that `model` still names the run's model, and that its config and tokenizer are unedited."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from ductile.errors import some
from ductile.hub.address import Address
from ductile.internals import SAVED_FROM
from ductile.models.description import CONFIG, Description, refusing
from ductile.models.open import ADAPTATION
from ductile.models.score_head import SCORE_HEAD
from ductile.models.source.record import SOURCE
from ductile.recipe.keys import Recipe
from ductile.run.resume import About
from ductile.training.inputs.tokenizer import with_tokenizer

_SAMPLES, _SAMPLE_BYTES = 256, 256  # for each weight file
_SAVE_METADATA = ("transformers_version", SAVED_FROM)  # `save_pretrained` rewrites these keys
# Adding or removing one of these files counts as an edit. Others may be missing because an older release did not
# store them in its checkpoints.
_OPTIONAL = ("chat_template", "generation_config", "added_tokens", "special_tokens_map", "tokenizer_config")


@dataclass(frozen=True)
class ModelReview:
    description: Description  # the config and tokenizer to train with, provided that the user accepts any edit
    same: bool  # whether the recipe names the run's model, perhaps at a new path
    edit: str | None = None  # says which files were edited


def review_model(saved: About, recipe: Recipe, attachments: Mapping[str, bytes]) -> ModelReview:
    """Compare the model's folder with the checkpoint's copy of its config and tokenizer.

    If the model is not a local folder, or the folder is gone, the checkpoint's copy is used. Nothing is downloaded.
    """
    description = with_tokenizer(Description(saved.recipe.model, attachments), recipe)
    before, folder = (Path(os.path.realpath(os.path.expanduser(r.model))) for r in (saved.recipe, recipe))
    if not os.path.isfile(folder / CONFIG):
        # A run that recorded no commit may be given one.
        return ModelReview(description, before == folder or saved.recipe.model == Address.parse(recipe.model).name)
    found = with_tokenizer(Description.read(recipe.model, folder), recipe, check=False)
    edited = _differing(description.files, found.files)
    same = before == folder
    if not same:  # A base model and a fine-tune of it may differ only in their weights.
        weights = None if recipe.init == "random" else saved.weights or sample_weights(before)
        same = weights == sample_weights(folder) if weights else not edited
    if not edited:
        return ModelReview(description, same)
    own = {name: data for name, data in attachments.items() if name in (ADAPTATION, SCORE_HEAD, SOURCE)}
    edit = f"{some(edited)} of {recipe.model} {'differ' if edited[1:] else 'differs'} from the checkpoint's copy"
    return ModelReview(Description(recipe.model, {**found.files, **own}), same, edit)


def sample_weights(folder: Path) -> str | None:
    """Hash evenly spaced samples of the weight files. This identifies a model without reading all its weights."""
    digest, paths = xxhash.xxh3_128(), sorted(folder.glob("model*.safetensors"))
    for path in paths:
        with refusing(f"{path} cannot be read"), path.open("rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest() if paths else None


def _differing(saved: Mapping[str, bytes], found: Mapping[str, bytes]) -> list[str]:
    """Return the names of the files that were edited, added or removed."""
    one_sided = {name for name in saved.keys() ^ found.keys() if any(word in name for word in _OPTIONAL)}
    unequal = (name for name in saved.keys() & found.keys() if saved[name] != found[name])
    return sorted(one_sided | {name for name in unequal if _parsed(saved[name]) != _parsed(found[name])})


def _parsed(data: bytes) -> object:
    """Return a JSON file's values without its formatting and save metadata, or any other file's bytes."""
    with suppress(ValueError, AttributeError, RecursionError):
        return {key: value for key, value in json.loads(data).items() if key not in _SAVE_METADATA}
    return data
