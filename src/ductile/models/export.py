"""Writing a checkpoint's weights as a transformers folder, a few megabytes at a time."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ductile.checkpoint.reader import Checkpoint, Progress, no_progress
from ductile.checkpoint.reshard import require_outside
from ductile.errors import InputError, some
from ductile.files.durable import PathLike, local_path, new_folder, write_synced
from ductile.files.header import Spec, plan_header
from ductile.files.writer import TensorWriter
from ductile.layout.piece import Span
from ductile.models.build import build_on_meta
from ductile.models.conversion import Conversion, plan_conversions
from ductile.models.source import CONFIG, INDEX, SINGLE, Description
from ductile.state.placement import require_same_names

SHARD_BYTES = 5 * 10**9


def export(
    source: PathLike,
    destination: PathLike,
    dtype: torch.dtype = torch.float32,
    *,
    shard_bytes: int = SHARD_BYTES,
    progress: Progress = no_progress,
) -> Path:
    """Write the model of a `ductile train` checkpoint, with its tokenizer, in its published on-disk form."""
    checkpoint, folder = Checkpoint(source), local_path(destination)
    require_outside(folder, checkpoint)
    if CONFIG not in checkpoint.manifest.attachments:
        raise InputError(f"{checkpoint.folder} has no {CONFIG} attached, so it is not of a transformers model")
    checkpoint.check_files()
    description = Description(str(checkpoint.folder), checkpoint.attachments())
    config = description.config()
    model = build_on_meta(config, dtype)
    require_same_names(description.origin, checkpoint.manifest.parameters, dict(model.named_parameters()))
    keys = {key.partition("/")[2]: key for key in checkpoint.stored if key.startswith(("weights/", "buffers/"))}
    specs, conversions = _on_disk_form(model, keys)

    shards = _cut(specs, shard_bytes)
    names = (
        [SINGLE]
        if len(shards) == 1
        else [f"model-{n + 1:05d}-of-{len(shards):05d}.safetensors" for n in range(len(shards))]
    )
    done, total = 0, sum(spec.nbytes for spec in specs)
    with new_folder(folder) as partial:
        for name, shard in zip(names, shards, strict=True):
            header = plan_header(shard, {"format": "pt"}, checked=False)
            with TensorWriter(partial / name, header) as writer:
                for key, entry in header.entries.items():
                    for part in _values(checkpoint, keys, model, conversions[key], key):
                        writer.write(_narrowed(part, entry.spec))
                    done += entry.spec.nbytes
                    progress(done, total)
                writer.finish()
        # The text part of a multimodal model is written alone, unless transformers finds it only through the whole.
        if type(model.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            config = model.config
        config.architectures = [type(model).__name__]
        config.dtype = config.get_text_config().dtype = dtype
        files = {**description.files, CONFIG: config.to_json_string().encode()}
        if len(shards) > 1:
            weight_map = {spec.name: name for name, shard in zip(names, shards, strict=True) for spec in shard}
            files[INDEX] = json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2).encode()
        for name, data in files.items():
            write_synced(partial / name, data)
    return folder


def _on_disk_form(model: Any, names: Mapping[str, str]) -> tuple[list[Spec], dict[str, Conversion]]:
    """The files' tensors, and for each how loading would use it, which also says where its values come from."""
    shells = {name: tensor.to("meta") for name, tensor in model.state_dict().items() if name in names}
    saved = revert_weight_conversion(model, shells)
    conversions = plan_conversions(model, {key: tuple(tensor.shape) for key, tensor in saved.items()})
    if lost := shells.keys() - {name for conversion in conversions for name in conversion.shapes}:
        raise InputError(f"transformers would not load {some(sorted(lost))} back from this model's on-disk form")
    by_key = {key: conversion for conversion in conversions for key in conversion.keys}
    return [Spec(key, saved[key].dtype, tuple(saved[key].shape)) for key in by_key], by_key


def _values(
    checkpoint: Checkpoint, keys: Mapping[str, str], model: Any, conversion: Conversion, key: str
) -> Iterator[Tensor]:
    if conversion.boxes is None:
        whole = {name: checkpoint.tensor(keys[name]) for name in conversion.shapes}
        yield revert_weight_conversion(model, whole)[key]
    else:
        (name,) = conversion.shapes
        yield from checkpoint.stream(keys[name], Span.of(conversion.boxes[key]))


def _narrowed(part: Tensor, spec: Spec) -> Tensor:
    narrowed = part.to(spec.dtype)
    if spec.dtype == torch.float16 and (narrowed.isinf() != part.isinf()).any():
        raise InputError(f"{spec.name} has values too large for fp16. Export as bf16 or fp32")
    return narrowed


def _cut(specs: Sequence[Spec], shard_bytes: int) -> list[list[Spec]]:
    shards: list[list[Spec]] = []
    filled = math.inf
    for spec in specs:
        if filled + spec.nbytes > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(spec)
        filled += spec.nbytes
    return shards
