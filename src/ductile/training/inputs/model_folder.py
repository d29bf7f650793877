"""At a resume: whether `model` is still the run's model, and whether its config or tokenizer has been edited."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from ductile.errors import some
from ductile.internals import SAVED_FROM
from ductile.models.description import CONFIG, Description, refusing
from ductile.models.open import ADAPTATION
from ductile.models.score_head import SCORE_HEAD
from ductile.recipe.keys import Recipe
from ductile.run.resume import About
from ductile.training.inputs.datasets import with_chat_template

_SAMPLES, _SAMPLE_BYTES = 256, 256  # of each file
_NOTES = ("transformers_version", SAVED_FROM)  # which saving a model again rewrites
# Other files may be on one side only because another release attaches other ones.
_OPTIONAL = ("chat_template", "generation_config", "added_tokens", "special_tokens_map", "tokenizer_config")


@dataclass(frozen=True)
class ModelReview:
    description: Description  # to go on with, if any edit is accepted
    same: bool  # the recipe names the run's model, wherever it is now
    edit: str | None = None  # for a message


def review_model(saved: About, recipe: Recipe, attachments: Mapping[str, bytes]) -> ModelReview:
    """A resume needs no folder, and never asks the Hub. But a folder that is there must not be ignored."""
    description = with_chat_template(Description(saved.recipe.model, attachments), recipe)
    before, folder = (Path(os.path.realpath(os.path.expanduser(r.model))) for r in (saved.recipe, recipe))
    if not os.path.isfile(folder / CONFIG):
        return ModelReview(description, before == folder)
    found = with_chat_template(Description.read(recipe.model, folder), recipe)
    edited = _differing(description.files, found.files)
    same = before == folder
    if not same:  # A base model and its tuned form may differ only in their weights.
        weights = None if recipe.init == "random" else saved.weights or sample_weights(before)
        same = weights == sample_weights(folder) if weights else not edited
    if not edited:
        return ModelReview(description, same)
    own = {name: data for name, data in attachments.items() if name in (ADAPTATION, SCORE_HEAD)}
    edit = f"{some(edited)} of {recipe.model} {'differ' if edited[1:] else 'differs'} from the checkpoint's copy"
    return ModelReview(Description(recipe.model, {**found.files, **own}), same, edit)


def sample_weights(folder: Path) -> str | None:
    """A digest of bytes from all over the weights, which tells models apart without reading them."""
    digest, paths = xxhash.xxh3_128(), sorted(folder.glob("model*.safetensors"))
    for path in paths:
        with refusing(f"{path} cannot be read"), path.open("rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest() if paths else None


def _differing(saved: Mapping[str, bytes], found: Mapping[str, bytes]) -> list[str]:
    one_sided = {name for name in saved.keys() ^ found.keys() if any(word in name for word in _OPTIONAL)}
    unequal = (name for name in saved.keys() & found.keys() if saved[name] != found[name])
    return sorted(one_sided | {name for name in unequal if _meaning(saved[name]) != _meaning(found[name])})


def _meaning(data: bytes) -> object:
    with suppress(ValueError, AttributeError, RecursionError):
        return {key: value for key, value in json.loads(data).items() if key not in _NOTES}
    return data
