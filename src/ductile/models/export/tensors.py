"""The tensors of an exported model: the published ones, of which those that the model reads have been replaced."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ductile.files.header import Spec
from ductile.layout.copy import Fill
from ductile.layout.piece import Box, Shape, Span
from ductile.models.formats.conversion import Conversion, on_disk_form, plan_conversions, reversal
from ductile.models.formats.stored import StoredTensors

_PART_ELEMENTS = 1 << 19


class ExportedTensors:
    """Which stored tensors each of a model's tensors replaces, and their values.

    Args:
        model: Has meta parameters in the export's dtypes, and the buffers that it was built with.
        weights: Gives the values of its parameters and buffers.
        published: The tensors of the source. Without any, the model is written as transformers would save it.
    """

    def __init__(self, model: Any, weights: Fill, published: Mapping[str, Spec]) -> None:
        self._model, self._weights = model, weights
        self._shells = model.state_dict(keep_vars=True)
        first = {parameter: name for name, parameter in model.named_parameters()}
        self._saved_as = {name: first.get(tensor, name) for name, tensor in self._shells.items()}
        self._reversed: tuple[Conversion | None, Mapping[str, Tensor]] = None, {}

        self._shapes = {key: spec.shape for key, spec in published.items()}
        self._conversions = self._plan(self._shapes)
        # Of two keys for one tensor only one is read, and the other must not keep the old values.
        self._conversions |= self._plan({k: shape for k, shape in self._shapes.items() if k not in self._conversions})
        self.kept = [key for key in published if key not in self._conversions]
        """The keys that the model does not read."""
        self.replaced = {
            key: Spec(key, self._dtype(conversion, published[key].dtype), self._shapes[key])
            for key, conversion in self._conversions.items()
        }
        if new := self._new_tensors(everything=not published):
            specs, conversions = on_disk_form(model, new)
            self._conversions |= conversions
            self._shapes |= {spec.name: spec.shape for spec in specs}
            self.replaced |= {spec.name: spec for spec in specs}

    def names_in(self, key: str) -> set[str]:
        """The names that a checkpoint has for the tensors that replace a key."""
        return {self._saved_as[name] for name in self._conversions[key].shapes}

    def values(self, key: str) -> Iterator[Tensor]:
        """Yield a replaced tensor in flat parts."""
        conversion = self._conversions[key]
        if conversion.boxes is not None:
            (name,), span = conversion.shapes, Span.of(conversion.boxes[key])
            for offset in range(0, len(span), _PART_ELEMENTS):
                yield self._read(name, span.part(offset, _PART_ELEMENTS))
            return
        if self._reversed[0] is not conversion:
            self._reversed = None, {}
            whole = {name: self._whole(name) for name in conversion.shapes}
            self._reversed = conversion, reversal(self._model, conversion, self._shapes)(whole)
        yield from self._reversed[1][key].flatten().split(_PART_ELEMENTS)

    def _plan(self, shapes: Mapping[str, Shape]) -> dict[str, Conversion]:
        """A tensor that is stored as it is takes the model's shape, which is larger if tokens were added."""
        conversions: dict[str, Conversion] = {}
        for conversion in plan_conversions(self._model, shapes):
            (name, shape), (key, *others) = next(iter(conversion.shapes.items())), conversion.keys
            if conversion.boxes and not others and shape == shapes[key] != tuple(self._shells[name].shape):
                self._shapes[key] = tuple(self._shells[name].shape)
                (conversion,) = plan_conversions(self._model, {key: self._shapes[key]})
            conversions |= dict.fromkeys(conversion.keys, conversion)
        return conversions

    def _new_tensors(self, *, everything: bool) -> dict[str, Tensor]:
        """What the source lacks: any parameter, and any buffer that a loader would not build with the same values."""
        present = {name for key in self._conversions for name in self.names_in(key)}
        buffers = dict(self._model.named_buffers(remove_duplicate=False))
        return {
            name: shell.detach()
            for name, shell in self._shells.items()
            if self._saved_as[name] == name and name not in present
            if everything or name not in buffers or not torch.equal(self._whole(name).to(shell.dtype), shell)
        }

    def _dtype(self, conversion: Conversion, stored: torch.dtype) -> torch.dtype:
        shell = self._shells[next(iter(conversion.shapes))]
        return shell.dtype if shell.is_floating_point() else stored

    def _whole(self, name: str) -> Tensor:
        shape = tuple(self._shells[name].shape)
        return self._read(name, Span.of(Box.whole(shape))).view(shape)

    def _read(self, name: str, span: Span) -> Tensor:
        shell = self._shells[name]
        dtype = torch.promote_types(shell.dtype, torch.float32) if shell.is_floating_point() else shell.dtype
        self._weights(self._saved_as[name], span, out := torch.empty(len(span), dtype=dtype, device="cpu"))
        return out


def exported_values(
    tensors: ExportedTensors, stored: StoredTensors | None, rounded: Mapping[str, torch.dtype], key: str
) -> Iterator[Tensor]:
    """Yield any tensor of the export in parts. `rounded` is the result of `rounded_keys`."""
    if key not in tensors.replaced:
        assert stored
        yield from _stored_parts(stored, key)
    elif stored and key in rounded and key in stored.specs and stored.specs[key].shape == tensors.replaced[key].shape:
        # A frozen weight need not be the source's: a user's own loop may have trained it before freezing it.
        for part, original in zip(tensors.values(key), _stored_parts(stored, key), strict=True):
            yield torch.where(original.to(rounded[key]) == part, original, part)
    else:
        yield from tensors.values(key)


def _stored_parts(stored: StoredTensors, key: str) -> Iterator[Tensor]:
    spec = stored.specs[key]
    for offset in range(0, size := math.prod(spec.shape), _PART_ELEMENTS):
        stored.read(
            key, offset, part := torch.empty(min(_PART_ELEMENTS, size - offset), dtype=spec.dtype, device="cpu")
        )
        yield part


def rounded_keys(
    tensors: ExportedTensors, published: Collection[Spec], frozen: Mapping[str, torch.dtype]
) -> dict[str, torch.dtype]:
    """The published tensors that were frozen in a dtype that cannot hold them, each with that dtype."""
    rounded = {}
    for spec in (spec for spec in published if spec.name in tensors.replaced and spec.dtype.is_floating_point):
        dtype, *others = {frozen.get(name) for name in tensors.names_in(spec.name)}
        if dtype and not others and dtype != torch.promote_types(dtype, spec.dtype):
            rounded[spec.name] = dtype
    return rounded
