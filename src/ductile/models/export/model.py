"""Planning and writing an exported model: the published one, with the trained tensors in it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ductile.checkpoint.reader import Checkpoint, Progress
from ductile.errors import InputError, some
from ductile.files.header import Spec
from ductile.files.location import Location
from ductile.files.sink import PART_BYTES, open_sink
from ductile.layout.copy import Fill
from ductile.models.description import CONFIG, Description
from ductile.models.export.config import built_config, exported_config
from ductile.models.export.prediction_layers import rows_to_append
from ductile.models.export.shards import index_of, into_shards, new_path, write_shards
from ductile.models.export.source import SourceFiles, open_source
from ductile.models.export.tensors import ExportedTensors, exported_values, rounded_keys
from ductile.models.score_head import ScoreHead
from ductile.models.source.record import SourceRecord
from ductile.models.tokens.vocabulary import NewTokens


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

        saved = {} if checkpoint.manifest.base else checkpoint.manifest.parameters
        frozen = {name: entry.dtype for name, entry in saved.items() if not entry.trainable}
        self._rounded = rounded_keys(self._tensors, published.values(), frozen)
        self._source = None
        self.large: list[str] = []
        """The companion files that `write` copies from the source."""
        if record and not trained_only:
            self._source = _open(record, base, kept, rounded=bool(self._rounded))
            self.large = record.large_in(self._source.folder) if self._source else []
            if lacking := record.large.keys() - self.large:
                _warn(f"The export lacks {some(sorted(lacking), 3)}, which {base or record.model} no longer has")
        self._stored = self._source.stored if self._source else None
        kept = kept if self._stored else []

        decoded = self._stored.quantised if self._stored else {}
        specs = {key: replace(published[key], dtype=dtype) if key in decoded else published[key] for key in kept}
        self._appended = rows_to_append(model, weights, NewTokens.of(description), specs.values())
        for key, rows in self._appended.items():
            specs[key] = replace(specs[key], shape=(specs[key].shape[0] + len(rows), rows.shape[1]))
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
        write_shards(folder, self.shards, self._values, progress)
        for name in self.large:
            assert self._source
            _copy(self._source.folder / name, new_path(folder, name))

    def _values(self, key: str) -> Iterator[Tensor]:
        yield from exported_values(self._tensors, self._stored, self._rounded, key)
        if key in self._appended:
            yield self._appended[key].flatten()


def _open(record: SourceRecord, base: str | None, kept: list[str], *, rounded: bool) -> SourceFiles | None:
    """The source, if the export has a use for it. It may be gone, unless it has weights that the export would lack."""
    if not (kept or rounded or record.large):
        return None
    try:
        return open_source(record, base, tensors=bool(kept or rounded))
    except InputError:
        if base or (kept and record.needs()):
            raise
    if rounded:
        _warn(f"{record.model} cannot be read, so the frozen weights are exported as training rounded them")
    return None


def _warn(problem: str) -> None:
    logging.getLogger("ductile").warning("%s. If the model has moved, give its place with --base.", problem)


def _copy(source: Path, target: Location) -> None:
    with source.open("rb") as file, closing(open_sink(target, source.stat().st_size)) as sink:
        while data := file.read(PART_BYTES):
            sink.write(data)
        sink.finish()
