"""How the tensors in a transformers model's files become its parameters, found from transformers' own mappings."""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from ductile.errors import InputError, some
from ductile.files.header import Spec
from ductile.layout.piece import Box, Shape


@dataclass(frozen=True, eq=False)
class Conversion:
    """How the stored tensors in `keys` become the model's tensors in `shapes`.

    Most conversions only rename, stack or concatenate. Then `boxes` says where each stored tensor lies in the single
    result, so that any part can be read alone. Otherwise `boxes` is None, and `run` converts whole tensors.
    """

    keys: tuple[str, ...]
    shapes: Mapping[str, Shape]
    boxes: Mapping[str, Box] | None
    run: Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


class _BoxTracer(TorchFunctionMode):
    """Tracks where meta tensors end up after `stack` and `cat`. The result of any other operation is not tracked."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.boxes = {tensor: {key: Box.whole(tuple(tensor.shape))} for key, tensor in inputs.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.stack, torch.cat) and all(part in self.boxes for part in args[0]):
            dim = (args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)) % result.ndim
            placed, offset = {}, 0
            for part in args[0]:
                for key, box in self.boxes[part].items():
                    start, size = list(box.start), list(box.size)
                    if func is torch.stack:
                        start.insert(dim, 0)
                        size.insert(dim, 1)
                    start[dim] += offset
                    placed[key] = Box(tuple(start), tuple(size))
                offset += 1 if func is torch.stack else part.shape[dim]
            self.boxes[result] = placed
        return result


def plan_conversions(model: Any, shapes: Mapping[str, Shape]) -> list[Conversion]:
    """The conversions for the stored keys and their shapes. Keys that the model does not use are left out."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    wanted = model.state_dict(keep_vars=True)
    groups: dict[str, dict[str, str | None]] = {}
    for key in sorted(shapes, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name in wanted and (pattern is not None or name not in groups):  # Of two keys for one name, one is read.
            groups.setdefault(name, {})[key] = pattern
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    return [_plan_group(model, name, patterns, by_pattern, shapes) for name, patterns in groups.items()]


def on_disk_form(model: Any, tensors: Mapping[str, Tensor]) -> tuple[list[Spec], dict[str, Conversion]]:
    """The tensors that transformers would save, and for each key the conversion that would load it again."""
    saved = revert_weight_conversion(model, {name: tensor.to("meta") for name, tensor in tensors.items()})
    conversions = plan_conversions(model, {key: tuple(tensor.shape) for key, tensor in saved.items()})
    if lost := tensors.keys() - {name for conversion in conversions for name in conversion.shapes}:
        raise InputError(f"transformers would not load {some(sorted(lost))} back from this model's on-disk form")
    by_key = {key: conversion for conversion in conversions for key in conversion.keys}
    return [Spec(key, saved[key].dtype, tuple(saved[key].shape)) for key in by_key], by_key


def reversal(
    model: Any, conversion: Conversion, shapes: Mapping[str, Shape]
) -> Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]:
    """A function from the whole results of a conversion back to its stored tensors, whose shapes are in `shapes`."""
    stored = {key: shapes[key] for key in conversion.keys}
    with suppress(Exception):  # An operation on values may fail on integers in any way.
        places = _places(conversion, stored, "meta").values()
        if sum(p.numel() for p in places if not p.is_floating_point()) == sum(map(math.prod, stored.values())):
            return functools.partial(_put_back, conversion, stored)
    results = {name: torch.empty(shape, device="meta") for name, shape in conversion.shapes.items()}
    if {key: tuple(tensor.shape) for key, tensor in revert_weight_conversion(model, results).items()} != stored:
        raise InputError(f"transformers changes {conversion.keys[0]} as it loads, and an export could not undo that")
    return lambda tensors: revert_weight_conversion(model, dict(tensors))


def _places(conversion: Conversion, stored: Mapping[str, Shape], device: str) -> dict[str, Tensor]:
    """Convert tensors that count their own elements. Each element of a result then says where it came from."""
    sizes = [math.prod(shape) for shape in stored.values()]
    counting = torch.arange(sum(sizes), dtype=torch.int32 if sum(sizes) < 2**31 else torch.int64, device=device)
    return conversion.run(
        {key: part.view(stored[key]) for key, part in zip(stored, counting.split(sizes), strict=True)}
    )


def _put_back(conversion: Conversion, stored: Mapping[str, Shape], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    sizes, places = [math.prod(shape) for shape in stored.values()], _places(conversion, stored, "cpu")
    flat = next(iter(tensors.values())).new_empty(sum(sizes))
    for name, tensor in tensors.items():
        for index, values in zip(*(t.flatten().split(1 << 22) for t in (places.pop(name), tensor)), strict=True):
            flat[index] = values
    return {key: part.view(stored[key]) for key, part in zip(stored, flat.split(sizes), strict=True)}


def _plan_group(
    model: Any,
    name: str,
    patterns: Mapping[str, str | None],
    converters: Mapping[str, Any],
    shapes: Mapping[str, Shape],
) -> Conversion:
    first = next(iter(patterns))

    def run(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if (pattern := patterns[first]) is None:
            return {name: tensors[first]}
        converter = copy.deepcopy(converters[pattern])
        for key, tensor in tensors.items():
            converter.add_tensor(name, key, patterns[key], tensor)
        results = converter.convert(name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    inputs = {key: torch.empty(shapes[key], device="meta") for key in patterns}
    with _BoxTracer(inputs) as tracer:
        results = run(inputs)
    boxes = tracer.boxes.get(next(iter(results.values()))) if len(results) == 1 else None
    return Conversion(tuple(patterns), {key: tuple(value.shape) for key, value in results.items()}, boxes, run)
