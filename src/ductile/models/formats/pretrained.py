"""Reading pretrained weights, with each rank reading only its own pieces."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ductile.errors import InputError, some
from ductile.files.reader import TensorFile
from ductile.layout.copy import copy_from_whole, copy_overlap
from ductile.layout.piece import Box, Span
from ductile.models.description import refusing
from ductile.models.formats.conversion import plan_conversions
from ductile.models.formats.prequantized import assemble, find_published
from ductile.models.formats.quantize import Words
from ductile.models.formats.unread import describe_unread, require_no_lost_scales, require_plain_values
from ductile.models.matrices import Matrix
from ductile.nn.projection import QuantFormat, trained_in_full


class PretrainedWeights:
    """The `weights` argument of `shard` for a transformers model. The constructor reads only the files' headers."""

    def __init__(self, model: Any, paths: Sequence[Path], origin: str, quantization: Mapping[str, Any]) -> None:
        self._origin = origin
        files = [TensorFile(path, checked=False) for path in paths]
        self._files = {key: file for file in files for key in file.header.entries}
        self._published = find_published(self._files, quantization, origin)
        if self._published and not quantization:
            raise InputError(f"{origin} has packed weights, and its config has no quantization_config")
        # Conversions are planned as if each quantised matrix were one floating-point weight.
        stems = {key.removesuffix(".weight") for key in self._published}
        stands_for = {
            key: f"{stem}.weight"
            for key in self._files
            if (stem := re.sub(r"\.(weight\..*|qweight|qzeros|scales)$", "", key)) in stems
        }
        shapes = {key: f.header.entries[key].spec.shape for key, f in self._files.items() if key not in stands_for}
        with refusing(f"the weights of {origin} do not fit its config"):
            conversions = plan_conversions(model, shapes | {key: p.shape for key, p in self._published.items()})
        self._conversions = {name: conversion for conversion in conversions for name in conversion.shapes}
        # A score head starts at zero, unless the files hold one of its shape.
        shapes_of_head = {name: tuple(model.get_parameter(name).shape) for name in trained_in_full(model)}
        stored = {name: self._conversions[name].shapes[name] for name in shapes_of_head.keys() & self._conversions}
        self.fresh = {name for name, shape in shapes_of_head.items() if stored.get(name) != shape}
        conversions = [conversion for conversion in conversions if self.fresh.isdisjoint(conversion.shapes)]
        self._conversions = {name: c for name, c in self._conversions.items() if name not in self.fresh}
        self._packed = {name for name, c in self._conversions.items() if not self._published.keys().isdisjoint(c.keys)}

        tensors = model.state_dict(keep_vars=True)
        used = {key for conversion in conversions for key in conversion.keys}
        self.unread = tuple(sorted(key for key in self._files if stands_for.get(key, key) not in used))
        self.notices = describe_unread(origin, used, self.unread)
        found = {tensors[name] for name in self._conversions if name in tensors}
        missing = [
            name for name, parameter in model.named_parameters() if parameter not in found and name not in self.fresh
        ]
        require_plain_values(origin, self._dtypes_to_cast(model))
        require_no_lost_scales(origin, used, self.unread, whole=not missing)

        tied: dict[Tensor, list[str]] = defaultdict(list)
        for name, tensor in tensors.items():
            if name in self._conversions:
                tied[tensor].append(name)
                if (saved := self._conversions[name].shapes[name]) != tuple(tensor.shape) and name not in self._packed:
                    raise InputError(
                        f"{name} of {origin} has the shape {saved}, and its config needs {tuple(tensor.shape)}"
                    )
        self._shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self._saved_as = {name: tied[tensor] for name, tensor in tensors.items()}
        if missing:
            raise InputError(". ".join([f"the weights of {origin} lack {some(missing)}", *self.notices]))

    def _dtypes_to_cast(self, model: Any) -> dict[str, torch.dtype]:
        floating = {name for name, p in model.named_parameters(remove_duplicate=False) if p.is_floating_point()}
        keys = (key for name, conversion in self._conversions.items() if name in floating for key in conversion.keys)
        return {key: self._files[key].header.entries[key].spec.dtype for key in keys if key not in self._published}

    def __call__(self, name: str, span: Span, out: Tensor) -> None:
        if name in self.fresh:
            out[: len(span)] = 0
            return
        first, *others = self._saved_as[name]
        self._read(first, span, out)
        for other in others:
            again = torch.empty_like(out[: len(span)])
            self._read(other, span, again)
            if not torch.equal(again, out[: len(span)]):
                raise InputError(
                    f"the config of {self._origin} ties {first} and {other}, but their weights differ. "
                    "Set tie_word_embeddings to false in it"
                )

    def packed(self, matrices: Mapping[str, Matrix]) -> dict[str, tuple[QuantFormat, Words]]:
        """The matrices that stay quantised as stored. Any other quantised weight, such as a router's, is decoded."""
        by_weight = {matrix.full(matrix.projection.weight): matrix for matrix in matrices.values() if not matrix.tied}
        for name in sorted(self._packed - by_weight.keys()):
            if self._conversions[name].shapes[name] != self._shapes[name] or len(self._shapes[name]) != 2:
                raise InputError(f"{name} of {self._origin} is packed, and is no matrix that can be read so")
        return {
            matrix.name: assemble(matrix, self._conversions[name], self._published)
            for name, matrix in by_weight.items()
            if name in self._packed
        }

    def load_buffers(self, model: Any) -> None:
        for name, buffer in model.named_buffers():
            if self._saved_as.get(name):
                self(name, Span.of(Box.whole(tuple(buffer.shape))), buffer.view(-1))

    def _read(self, name: str, span: Span, out: Tensor) -> None:
        conversion = self._conversions[name]
        if conversion.boxes is None or name in self._packed:
            copy_from_whole(conversion.run({key: self._whole(key) for key in conversion.keys})[name], span, out)
            return
        for key, box in conversion.boxes.items():
            if any(box.intersect(wanted) for wanted in span.boxes):
                copy_overlap(Span.of(box), functools.partial(self._files[key].read, key), span, out)

    def _whole(self, key: str) -> Tensor:
        return self._published[key].decoded() if key in self._published else self._files[key].tensor(key)
