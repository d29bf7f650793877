"""Reading pretrained weights, with each rank reading only its own pieces."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ductile.errors import InputError, some
from ductile.layout.copy import copy_from_whole, copy_overlap
from ductile.layout.piece import Box, Shape, Span
from ductile.models.description import refusing
from ductile.models.formats.conversion import Conversion, plan_conversions, reversal
from ductile.models.formats.prequantized import Published, assemble
from ductile.models.formats.quantize import Words
from ductile.models.formats.scaled import ScaledTensor, assemble_scaled
from ductile.models.formats.stored import StoredTensors
from ductile.models.formats.unread import describe_unread, require_no_lost_scales, require_plain_values
from ductile.models.matrices import Matrix
from ductile.nn.projection import QuantFormat, trained_in_full


class PretrainedWeights:
    """The `weights` argument of `shard` for a transformers model. The constructor reads only the files' headers."""

    def __init__(self, model: Any, paths: Sequence[Path], origin: str, quantization: Mapping[str, Any]) -> None:
        self._origin = origin
        self.stored = StoredTensors(paths, origin, quantization)
        specs, quantised = self.stored.specs, self.stored.quantised
        self._published = {key: source for key, source in quantised.items() if isinstance(source, Published)}
        self._scaled = {key: source for key, source in quantised.items() if isinstance(source, ScaledTensor)}
        with refusing(f"the weights of {origin} do not fit its config"):
            conversions = plan_conversions(model, {key: spec.shape for key, spec in specs.items()})
            conversions = [self._without_transpose(conversion) for conversion in conversions]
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
        unused = [key for key in specs if key not in used]
        self.unread = tuple(sorted(part for key in unused for part in self.stored.keys_of(key)))
        self.notices = describe_unread(origin, used, self.unread)
        found = {tensors[name] for name in self._conversions if name in tensors}
        missing = [
            name for name, parameter in model.named_parameters() if parameter not in found and name not in self.fresh
        ]
        require_plain_values(origin, self._dtypes_to_cast(model))
        require_no_lost_scales(origin, used, unused, whole=not missing)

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
        for conversion in (conversion for conversion in conversions if conversion.boxes is None):
            reversal(model, conversion, {key: specs[key].shape for key in conversion.keys})  # An export will need it.

    def _without_transpose(self, conversion: Conversion) -> Conversion:
        """If transformers only transposes a scaled tensor, read it transposed, so that any part can be read alone."""
        (key, *others), source = conversion.keys, self._scaled.get(conversion.keys[0])
        if conversion.boxes is not None or others or not source or not _only_transposes(conversion, source.shape):
            return conversion
        self._scaled[key] = replace(source, transposed=not source.transposed)
        return replace(conversion, boxes={key: Box.whole(self._scaled[key].shape)})

    def _dtypes_to_cast(self, model: Any) -> dict[str, torch.dtype]:
        floating = {name for name, p in model.named_parameters(remove_duplicate=False) if p.is_floating_point()}
        keys = (key for name, conversion in self._conversions.items() if name in floating for key in conversion.keys)
        return {key: self.stored.specs[key].dtype for key in keys}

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
        kept = {matrix.name: self._as_stored(matrix, name) for name, matrix in by_weight.items()}
        return {name: found for name, found in kept.items() if found}

    def _as_stored(self, matrix: Matrix, name: str) -> tuple[QuantFormat, Words] | None:
        conversion = self._conversions.get(name)
        if conversion and name in self._packed:
            return assemble(matrix, conversion, self._published)
        if conversion and conversion.boxes and all(key in self._scaled for key in conversion.keys):
            return assemble_scaled(matrix.projection, [(self._scaled[k], box) for k, box in conversion.boxes.items()])
        return None

    def load_buffers(self, model: Any) -> None:
        for name, buffer in model.named_buffers():
            if self._saved_as.get(name):
                self(name, Span.of(Box.whole(tuple(buffer.shape))), buffer.view(-1))

    def _read(self, name: str, span: Span, out: Tensor) -> None:
        conversion = self._conversions[name]
        if conversion.boxes is None or name in self._packed:
            copy_from_whole(conversion.run({k: self.stored.tensor(k) for k in conversion.keys})[name], span, out)
            return
        for key, box in conversion.boxes.items():
            if any(box.intersect(wanted) for wanted in span.boxes):
                read = self._scaled[key].read if key in self._scaled else functools.partial(self.stored.read, key)
                copy_overlap(Span.of(box), read, span, out)


class _KeepViews(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.contiguous else func(*args, **(kwargs or {}))


def _only_transposes(conversion: Conversion, shape: Shape) -> bool:
    """Whether a conversion of one tensor of this shape swaps its last two dims, and does nothing else."""
    probe = torch.empty(shape, device="meta")
    with _KeepViews():
        result, *others = conversion.run({conversion.keys[0]: probe}).values()
    same_layout = (result.shape, result.stride()) == (probe.mT.shape, probe.mT.stride())
    return not others and same_layout and result.untyped_storage() is probe.untyped_storage()
