"""Planning and writing an exported model: the published one, with the trained tensors in it."""

import functools
import logging
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ductile.checkpoint.reader import Checkpoint, Progress
from ductile.errors import InputError
from ductile.files.header import Spec
from ductile.files.location import Location
from ductile.files.sink import PART_BYTES, open_sink
from ductile.layout.copy import Fill
from ductile.models.description import CONFIG, Description
from ductile.models.export.config import built_config, exported_config
from ductile.models.export.shards import index_of, into_shards, new_path, write_shards
from ductile.models.export.source import SourceFiles, open_source
from ductile.models.export.tensors import ExportedTensors, exported_values, rounded_keys
from ductile.models.score_head import ScoreHead
from ductile.models.source.record import SourceRecord


class ExportedModel:
    """The constructor finds everything that the export needs, so that a refusal comes before any file is written."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        description: Description,
        model: Any,
        weights: Fill,
        record: SourceRecord | None,
        *,
        dtype: torch.dtype,
        base: str | None,
        trained_only: bool,
        shard_bytes: int,
    ) -> None:
        # A model with a new score head is of another class, which the published names need not fit.
        by_file = record.tensors if record and not ScoreHead.of(description) else {}
        published = {key: Spec(key, *spec) for specs in by_file.values() for key, spec in specs.items()}
        self._tensors = ExportedTensors(model, weights, published)
        kept = [] if trained_only else self._tensors.kept
        self.large = list(record.large) if record and not trained_only else []
        """The companion files that `write` copies from the source."""

        saved = {} if checkpoint.manifest.base else checkpoint.manifest.parameters
        frozen = {name: entry.dtype for name, entry in saved.items() if not entry.trainable}
        self._rounded = rounded_keys(self._tensors, published.values(), frozen)
        self._source = None
        if record and (kept or self.large):
            self._source = open_source(record, base)
        elif record and self._rounded and not trained_only:
            self._source = _open_if_there(record, base)
        self._stored = self._source.stored if self._source else None

        decoded = self._stored.quantised if self._stored else {}
        specs = {key: replace(published[key], dtype=dtype) if key in decoded else published[key] for key in kept}
        specs |= self._tensors.replaced
        homes = {key: name for name, keys in by_file.items() for key in keys}
        self.shards = into_shards([specs[key] for key in published | specs if key in specs], homes, shard_bytes)
        self._config = description.files[CONFIG] if published else built_config(model, description)
        self._dtype, self._whole = dtype, bool(published) and kept == self._tensors.kept

    def small_files(self, others: Mapping[str, bytes]) -> dict[str, bytes]:
        """Add the config and the index to the export's other small files."""
        config = exported_config(self._config, self._dtype, [*others, *self.large], whole=self._whole)
        return {**others, **index_of(self.shards), CONFIG: config}

    def write(self, folder: Location, progress: Progress) -> None:
        values = functools.partial(exported_values, self._tensors, self._stored, self._rounded)
        write_shards(folder, self.shards, values, progress)
        for name in self.large:
            assert self._source
            _copy(self._source.folder / name, new_path(folder, name))


def _open_if_there(record: SourceRecord, base: str | None) -> SourceFiles | None:
    try:
        return open_source(record, base)
    except InputError:
        logging.getLogger("ductile").warning(
            "%s cannot be read, so the frozen weights are exported as training rounded them. "
            "Give its place with --base to have them unchanged.",
            base or record.model,
        )
    return None


def _copy(source: Path, target: Location) -> None:
    with source.open("rb") as file, closing(open_sink(target, source.stat().st_size)) as sink:
        while data := file.read(PART_BYTES):
            sink.write(data)
        sink.finish()
