"""Finding the published model again at export, for what a checkpoint does not hold."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ductile.checkpoint.reader import Checkpoint
from ductile.errors import InputError
from ductile.models.description import CONFIG, Description, find_model, find_weights
from ductile.models.export.card import recipe_of
from ductile.models.formats.pretrained import PretrainedWeights
from ductile.models.formats.stored import StoredTensors
from ductile.models.open import Origin, base_of
from ductile.models.source.companions import find_companions
from ductile.models.source.record import SourceRecord, record_source


@dataclass(frozen=True, eq=False)
class SourceFiles:
    folder: Path
    stored: StoredTensors | None


def open_source(record: SourceRecord, base: str | None, *, tensors: bool) -> SourceFiles:
    """The model that the run began with, at `base` or where it was. Its weights are opened only for `tensors`."""
    try:
        return find_source(record, base or record.model, tensors=tensors)
    except InputError as error:
        if not (tensors and record.needs()):
            raise
        raise InputError(
            f"{str(error).rstrip('.')}. The export needs that model for what was not trained: {record.needs()}. "
            "Give its place with --base, or leave those out with --trained-only"
        ) from None


def find_source(record: SourceRecord, name: str, *, tensors: bool = True) -> SourceFiles:
    folder = find_model(name)
    if record.large:
        find_companions(name, folder)  # which downloads them
    stored = StoredTensors(*_weights_of(name, folder)) if tensors else None
    if stored:
        record.require_same(name, stored)
    return SourceFiles(folder, stored)


def recover_record(
    model: Any, checkpoint: Checkpoint, description: Description, base: str | None
) -> SourceRecord | None:
    """The record that an older checkpoint lacks, made from `base`, or from the model's folder if it is unchanged."""
    origin, recipe = Origin.of(description), recipe_of(checkpoint.extra)
    random = origin.random_seed is not None if origin else recipe.get("init") == "random"
    name = base or (base_of(origin, checkpoint) if origin else recipe.get("model"))

    def record(name: str) -> SourceRecord:
        folder = find_model(name)
        if random:
            return record_source(name, folder, None)
        weights = PretrainedWeights(model, *_weights_of(name, folder))
        return record_source(name, folder, weights.stored, weights.unread)

    if base:
        return record(base)
    with suppress(InputError, OSError, ValueError):
        # A merge has checked the weights of its base. Otherwise nothing says which revision a name on the Hub had.
        if name and (origin or _has_config(Path(name).expanduser(), description)):
            return record(name)
    if not random:
        logging.getLogger("ductile").warning(
            "The checkpoint does not list its model's files, so the export has only what was trained, under "
            "transformers' own names. For the whole model, name it with --base."
        )
    return None


def _weights_of(name: str, folder: Path) -> tuple[list[Path], str, Mapping[str, Any]]:
    return find_weights(name, folder), name, Description.read(name, folder).quantization()


def _has_config(folder: Path, description: Description) -> bool:
    return bool(json.loads((folder / CONFIG).read_bytes()) == json.loads(description.files[CONFIG]))
