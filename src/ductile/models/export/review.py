"""Checking, before a job trains, that its checkpoints can be exported."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ductile.checkpoint.diff import ABOUT
from ductile.errors import InputError
from ductile.models.description import Description, lasting_name
from ductile.models.export.chats import for_chats
from ductile.models.export.peft_names import PeftNames
from ductile.models.export.source import find_source
from ductile.models.open import Origin
from ductile.models.score_head import ScoreHead
from ductile.models.source.record import SourceRecord


def require_exportable(module: Any, description: Description, answer_ends: Sequence[str]) -> None:
    """At a run's start, make the edits that its export will make. Opening the model has checked its other files."""
    for_chats(description, {ABOUT: {"answer_ends": answer_ends}})
    if Origin.of(description):
        PeftNames.of(module, description)


def without_data(description: Description, paths: Iterable[str]) -> Description:
    """Data that is kept in the model's folder is no companion file, whatever its format."""
    if (record := SourceRecord.of(description)) is None:
        return description
    data = {os.path.realpath(os.path.expanduser(path)) for path in paths}
    names = {name for name in (*record.carried, *record.large) if os.path.realpath(Path(record.model, name)) in data}
    carried = {name: text for name, text in record.carried.items() if name not in names}
    large = {name: size for name, size in record.large.items() if name not in names}
    return replace(record, carried=carried, large=large).attached_to(description) if names else description


def follow_source(description: Description, model: str) -> tuple[Description, list[str]]:
    """At a resume, note where the model's folder is now, and warn if an export would not find there what it needs."""
    if (record := SourceRecord.of(description)) is None or not Path(record.model).is_absolute():
        return description, []  # A resume never asks the Hub.
    if Path(model).expanduser().is_dir():
        record = replace(record, model=lasting_name(model, None))
    try:
        if record.needs() and not ScoreHead.of(description):  # whose export has none of the untrained tensors
            find_source(record, record.model)
    except InputError as error:
        cause = str(error).rstrip(".")
        return description, [f"An export will need the model for {record.needs()}. At present, {cause}."]
    return record.attached_to(description), []
