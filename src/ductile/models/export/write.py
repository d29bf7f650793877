"""Writing a checkpoint as the published model with its trained tensors replaced, or as a PEFT adapter."""

import glob
import logging
from collections.abc import Mapping
from typing import Any

import torch

from ductile.checkpoint.reader import Checkpoint, Progress, no_progress
from ductile.checkpoint.reshard import check_destination
from ductile.errors import InputError
from ductile.files.draft import Contents, Draft
from ductile.files.durable import write_synced
from ductile.files.location import Location, PathLike, locate
from ductile.layout.copy import Fill
from ductile.models.description import CONFIG, MODELOPT, Description, is_described
from ductile.models.export.adapter import write_adapter
from ductile.models.export.card import BASE_CONFIG, BASE_CONFIG_ADVICE, model_card, recipe_of
from ductile.models.export.chats import for_chats, with_padding_token
from ductile.models.export.model import ExportedModel
from ductile.models.export.shards import SHARD_BYTES
from ductile.models.export.source import recover_record
from ductile.models.export.weights import merged_weights, saved_weights
from ductile.models.lora.merge import untied
from ductile.models.lora.peft_import import PEFT_CONFIG, PEFT_WEIGHTS
from ductile.models.open import Origin
from ductile.models.score_head import build_model
from ductile.models.source.companions import BASE_CARD, CARD
from ductile.models.source.overrides import OVERRIDES
from ductile.models.source.record import SourceRecord
from ductile.models.tokens.configs import GENERATION_CONFIG
from ductile.models.tokens.vocabulary import NEW_TOKENS, config_of_stored_rows
from ductile.state.placement import require_same_names


def export(
    source: PathLike,
    destination: PathLike,
    dtype: torch.dtype = torch.float32,
    *,
    merge: bool = False,
    base: str | None = None,
    trained_only: bool = False,
    shard_bytes: int = SHARD_BYTES,
    progress: Progress = no_progress,
) -> Location:
    """Write the model of a `ductile train` checkpoint: the published model, with the trained tensors replaced.

    A model with adapters is written as a PEFT adapter, or with `merge` as a floating-point model: the dequantised base
    plus the adapters. `base` is the folder or Hub name of the model that the run began with, if that has moved.
    `trained_only` leaves out the tensors and the large files that only that model has, and names an adapter's
    modules for the class that was trained.
    """
    checkpoint, folder = Checkpoint(source), locate(destination)
    check_destination(folder, checkpoint)
    if CONFIG not in checkpoint.manifest.attachments:
        raise InputError(f"{checkpoint.folder} has no {CONFIG} attached, so it is not of a transformers model")
    checkpoint.check_files()
    saved = Description(str(checkpoint.folder), checkpoint.attachments())
    description, added_stop = for_chats(saved, checkpoint.extra)
    description = with_padding_token(description)
    origin, record = Origin.of(description), SourceRecord.of(description)
    if origin is None and merge:
        raise InputError(f"{checkpoint.folder} has no adapters, so there is nothing to merge")

    files = {name: data for name, data in description.files.items() if is_described(name) and name != MODELOPT}
    if origin and origin.adaptation.adapters and not merge:
        for name in (CONFIG,) if added_stop or NEW_TOKENS in description.files else (CONFIG, GENERATION_CONFIG):
            files.pop(name, None)
        if OVERRIDES in description.files:
            files[BASE_CONFIG] = config_of_stored_rows(description)
            logging.getLogger("ductile").warning("%s", BASE_CONFIG_ADVICE)
        files = _with_companions(files, checkpoint, record, origin, adapter=True)
        with Draft(folder, Contents(PEFT_CONFIG, (PEFT_WEIGHTS, *map(glob.escape, files)))) as draft:
            files[PEFT_CONFIG] = write_adapter(
                draft.folder, checkpoint, description, origin, base, dtype, progress, published=not trained_only
            )
            _write_files(draft.folder, files, PEFT_CONFIG)
        return folder

    model = build_model(description, dtype)
    record = record or recover_record(model, checkpoint, saved, base)
    files = _with_companions(files, checkpoint, record, origin, adapter=False)
    if origin:
        merged = merged_weights(checkpoint, description, origin, base)
        weights: Fill = merged
        if merged.unties:
            model = build_model(description := untied(description), dtype)
            merged.require_untied(model)
    else:
        require_same_names(description.origin, checkpoint.manifest.parameters, dict(model.named_parameters()))
        weights = saved_weights(checkpoint, None)

    options: dict[str, Any] = {"dtype": dtype, "base": base, "trained_only": trained_only, "shard_bytes": shard_bytes}
    exported = ExportedModel(checkpoint, description, model, weights, record, **options)
    files = exported.small_files(files)
    with Draft(folder, Contents(CONFIG, [*map(glob.escape, (*exported.shards, *exported.large, *files))])) as draft:
        exported.write(draft.folder, progress)
        _write_files(draft.folder, files, CONFIG)
    return folder


def _with_companions(
    files: Mapping[str, bytes],
    checkpoint: Checkpoint,
    record: SourceRecord | None,
    origin: Origin | None,
    *,
    adapter: bool,
) -> dict[str, bytes]:
    """Add the companion files that the checkpoint carries, and a model card in the place of the source's."""
    companions = record.files() if record else {}
    files = {**companions, **({BASE_CARD: companions[CARD]} if CARD in companions else {}), **files}
    model = record.model if record else origin.model if origin else None
    random = not record.tensors if record else recipe_of(checkpoint.extra).get("init") == "random"
    return files | {CARD: model_card(checkpoint.extra, model, files, adapter=adapter, random=random)}


def _write_files(folder: Location, files: Mapping[str, bytes], last: str) -> None:
    """The config is written last, because no loader accepts a folder without it."""
    for name in sorted(files, key=lambda name: name == last):
        write_synced(folder / name, files[name])
