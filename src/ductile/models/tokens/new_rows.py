"""The first values of new tokens' rows: the mean of the old rows, and a little noise."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ductile.errors import InputError
from ductile.layout.copy import Fill, copy_overlap
from ductile.layout.overlap import overlaps
from ductile.layout.piece import Box, Span
from ductile.models.tokens.tables import TokenTable, tables_of
from ductile.models.tokens.vocabulary import NewTokens
from ductile.nn.seeds import derive_seed

NOISE = 0.1
"""The noise, as a share of each column's deviation. A new token's logit is then near the average, and never likely."""

_BLOCKS, _BLOCK_ROWS = 128, 16


def sample_rows(table: TokenTable, weights: Fill, tokens: int) -> NDArray[np.float32]:
    """Return evenly spaced blocks of the first `tokens` rows. Every rank may need them, so they are few."""
    if tokens <= _BLOCKS * _BLOCK_ROWS:
        return table.read(weights, range(tokens)).numpy()
    starts = (tokens * block // _BLOCKS for block in range(_BLOCKS))
    return table.read(weights, [start + row for start in starts for row in range(_BLOCK_ROWS)]).numpy()


def draw_rows(old: NDArray[np.float32], role: str, ids: Sequence[int], noise: float) -> Tensor:
    """Keeps the bits: numpy adds the rows one by one on any processor, and each token has its own generator."""
    mean, deviation = old.mean(axis=0, dtype=np.float64), old.std(axis=0, dtype=np.float64)
    generators = (np.random.default_rng(derive_seed("new token", role, id_)) for id_ in ids)
    rows = [mean + noise * deviation * generator.standard_normal(len(mean)) for generator in generators]
    return torch.from_numpy(np.array(rows, np.float32))


@contextmanager
def as_stored(model: Any, new: NewTokens | None) -> Iterator[None]:
    """Inside this context, a model on the meta device has the shapes of its weight files."""
    grown = {}
    if new and model.config.get_text_config().vocab_size > new.stored_rows:
        tables = tables_of(model)
        _require_no_other_table(model, tables, new.stored_rows)
        grown = {p: p.data for table in tables for p in table.module.parameters(recurse=False)}
        for parameter, whole in grown.items():
            parameter.data = whole[: new.stored_rows]
    try:
        yield
    finally:
        for parameter, whole in grown.items():
            parameter.data = whole


def _require_no_other_table(model: Any, tables: list[TokenTable], stored_rows: int) -> None:
    sizes = (stored_rows, model.config.get_text_config().vocab_size)
    others = [name for name, buffer in model.named_buffers() if buffer.ndim == 2 and len(buffer) == sizes[1]]
    for path, module in model.named_modules():
        if isinstance(module, nn.Embedding) and "token" in path and module.num_embeddings in sizes:
            others += [] if any(module.weight is table.module.weight for table in tables) else [path]
    if others:
        raise InputError(
            f"tokens.add: this model's vocabulary cannot grow past {stored_rows:,}, because {others[0]} also has an "
            "entry for each token. Use tokens that its tokenizer has in reserve"
        )


class WithNewRows:
    """The `weights` of a model with new tokens, made from the `stored` weights of the original."""

    def __init__(self, model: Any, new: NewTokens, stored: Fill) -> None:
        self.stored, self._new = stored, new
        tables = tables_of(model)
        self._tables = {f"{table.path}.weight": table for table in tables}
        self._biases = {f"{t.path}.bias": t for t in tables if getattr(t.module, "bias", None) is not None}
        self._drawn: dict[str, Tensor] = {}
        self.grown = {table.path for table in tables if table.rows > new.stored_rows}
        """The modules that have more rows than the files."""

    def __call__(self, name: str, span: Span, out: Tensor) -> None:
        rows = self._new.stored_rows
        if table := self._tables.get(name):
            self._read(name, Box.whole((min(rows, table.rows), table.width)), span, out)
            if any(overlaps(new := table.span_of(self._new.ids), span)):
                copy_overlap(new, self._draw(table).view(-1), span, out)
        elif (table := self._biases.get(name)) and table.rows > rows:
            self._read(name, Box.whole((rows,)), span, out)
            self.stored(name, Span.of(Box.whole((rows,))), old := torch.empty(rows, dtype=torch.float32, device="cpu"))
            # As in transformers' own resize, so that an adapter need not carry the bias.
            mean = old.new_full([table.rows - rows], float(old.numpy().mean(dtype=np.float64)))
            copy_overlap(Span.of(Box((rows,), (len(mean),))), mean, span, out)
        else:
            self.stored(name, span, out)

    def _read(self, name: str, stored: Box, span: Span, out: Tensor) -> None:
        copy_overlap(Span.of(stored), functools.partial(self._read_flat, name, Span.of(stored)), span, out)

    def _read_flat(self, name: str, stored: Span, offset: int, out: Tensor) -> None:
        self.stored(name, stored.part(offset, len(out)), out)

    def _draw(self, table: TokenTable) -> Tensor:
        if table.name not in self._drawn:
            old = sample_rows(table, self.stored, self._new.old_tokens)
            role = "embedding" if isinstance(self._tables[table.name].module, nn.Embedding) else "head"
            self._drawn[table.name] = draw_rows(old, role, self._new.ids, NOISE)
        return self._drawn[table.name]
