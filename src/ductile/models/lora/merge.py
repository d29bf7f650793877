"""Merging LoRA adapters and trained token rows into their dequantised base weights, one matrix at a time."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ductile.checkpoint.manifest import Manifest
from ductile.errors import InputError
from ductile.layout.copy import Fill, copy_overlap
from ductile.layout.piece import Box, Shape, Span
from ductile.models.description import CONFIG, Description, edit_json
from ductile.models.formats.quantize import box_of
from ductile.models.lora.full import first_names
from ductile.models.matrices import Matrix
from ductile.models.tokens.tables import TokenTable, tables_of
from ductile.nn.projection import TOKEN_ROWS
from ductile.state.adapter_record import base_term, identity_of

_PART_ELEMENTS = 1 << 22


class Merged:
    """A `Fill` of merged weights under the base model's names, made from a `Fill` of the adapted `module`.

    Each name of a tied weight gives the matrix that its own module computes with, so an adapter on a tied head does not
    reach the embedding.
    """

    def __init__(self, module: nn.Module, matrices: Sequence[Matrix], weights: Fill) -> None:
        self._matrices = {matrix.full(matrix.projection.weight): matrix for matrix in matrices}
        self._tables = {f"{t.path}.weight": t for t in tables_of(module) if hasattr(t.module, TOKEN_ROWS)}
        self.unties = any(matrix.tied for matrix in matrices)
        """Whether the merged model needs a description that is `untied`."""
        first = first_names(module)
        self.unmerged: Fill = lambda name, span, out: weights(first.get(name, name), span, out)
        self._last: tuple[Matrix, Shape, Tensor] | None = None

    def __call__(self, name: str, span: Span, out: Tensor) -> None:
        if (matrix := self._matrices.get(name)) is None:
            self.unmerged(name, span, out)
            if table := self._tables.get(name):
                copy_overlap(table.span_of(table.module.token_ids.tolist()), self._rows(table).view(-1), span, out)
            return
        shape = matrix.projection.shape
        for expert in itertools.product(*map(range, shape[:-2])):
            box = box_of(expert, (0, 0), shape[-2:])
            if any(box.intersect(wanted) for wanted in span.boxes):
                copy_overlap(Span.of(box), functools.partial(self._read, matrix, expert), span, out)

    def require_untied(self, model: nn.Module) -> None:
        """Refuse a model to merge into that shares an adapted weight, whatever its config says."""
        first = first_names(model)
        shared = {name for alias, own in first.items() if alias != own for name in (alias, own)}
        for name in sorted(shared & self._matrices.keys()):
            raise InputError(f"this model always ties {name} to another weight, so its adapter cannot be merged")

    def _rows(self, table: TokenTable) -> Tensor:
        rows = torch.empty(len(table.module.token_ids), table.width, dtype=torch.float32, device="cpu")
        self.unmerged(f"{table.path}.{TOKEN_ROWS}", Span.of(Box.whole(tuple(rows.shape))), rows.view(-1))
        return rows

    def _read(self, matrix: Matrix, expert: Shape, offset: int, out: Tensor) -> None:
        if self._last is None or self._last[:2] != (matrix, expert):
            self._last = None
            self._last = matrix, expert, self._merge(matrix, expert).reshape(-1)
        out.copy_(self._last[2][offset : offset + len(out)])

    def _merge(self, matrix: Matrix, expert: Shape) -> Tensor:
        def slice_of(name: str) -> Tensor:
            shell = matrix.module.get_parameter(name)
            shape = tuple(shell.shape[len(expert) :])
            values = torch.empty(shape, dtype=torch.float32 if shell.is_floating_point() else shell.dtype, device="cpu")
            self.unmerged(matrix.full(name), Span.of(box_of(expert, (0,) * len(shape), shape)), values.view(-1))
            return values

        projection = matrix.projection
        base = {name: slice_of(name) for name in projection.words.values() or [projection.weight]}
        merged = projection.matrix(base, torch.float32)
        if table := self._tables.get(matrix.full(projection.weight)):
            merged[table.module.token_ids] = self._rows(table)
        for adapter in projection.adapters:
            a, b = map(slice_of, projection.names_of(adapter))
            merged[projection.outputs_of(adapter)].addmm_(b, a, alpha=adapter.scale)
        return merged.T if projection.transposed else merged


def untied(description: Description) -> Description:
    """Return the description of the same model with a head of its own, into which an adapter can be merged."""
    files = dict(description.files)

    def untie(fields: dict[str, Any]) -> None:
        for part in filter(None, (fields, fields.get("text_config"))):
            part["tie_word_embeddings"] = False

    edit_json(files, CONFIG, untie)
    return replace(description, files=files)


def base_identity(manifest: Manifest, module: nn.Module, weights: Fill) -> str:
    """The hash of the frozen weights that the ranks compute as they load, here in one process and a few megabytes."""

    def parts(name: str, box: Box) -> Iterator[Tensor]:
        for offset in range(0, box.numel, _PART_ELEMENTS):
            span = Span.of(box).part(offset, _PART_ELEMENTS)
            weights(name, span, out := torch.empty(len(span), dtype=manifest.parameters[name].dtype, device="cpu"))
            yield out

    saved = module.state_dict(keep_vars=True)
    terms = [base_term(name, None, [b]) for name, b in module.named_buffers(remove_duplicate=False) if name in saved]
    for name, entry in manifest.parameters.items():
        if entry.trainable:
            continue
        if entry.layer is None:
            terms.append(base_term(name, None, parts(name, Box.whole(entry.shape))))
        else:
            origin, size = (0,) * len(entry.shape[1:]), entry.shape[1:]
            terms += [base_term(name, e, parts(name, box_of((e,), origin, size))) for e in range(entry.shape[0])]
    return identity_of(terms)
