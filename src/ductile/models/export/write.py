"""Writing a checkpoint's weights as a transformers folder or a PEFT adapter, a few megabytes at a time."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ductile.checkpoint.reader import Checkpoint, Progress, no_progress
from ductile.checkpoint.reshard import check_destination
from ductile.errors import InputError
from ductile.files.draft import Contents, Draft
from ductile.files.durable import write_synced
from ductile.files.header import Spec, plan_header
from ductile.files.location import Location, PathLike, locate
from ductile.files.writer import TensorWriter
from ductile.layout.copy import Fill, copy_from_whole
from ductile.layout.piece import Box, Span
from ductile.models.description import CONFIG, INDEX, SINGLE, Description, find_model
from ductile.models.export.chats import GENERATION_CONFIG, for_chats, with_padding_token
from ductile.models.formats.conversion import Conversion, on_disk_form
from ductile.models.lora.adapt import Plan
from ductile.models.lora.adaptation import install, new_parameters
from ductile.models.lora.merge import Merged, base_identity
from ductile.models.lora.peft_export import peft_config, peft_targets
from ductile.models.lora.peft_import import PEFT_CONFIG, PEFT_PREFIX, PEFT_WEIGHTS
from ductile.models.open import ADAPTATION, Origin, base_of, with_weights
from ductile.models.score_head import SCORE_HEAD, SCORE_MODULE, build_model
from ductile.nn.projection import adapters_of, trained_in_full
from ductile.state.placement import require_same_names

SHARD_BYTES = 5 * 10**9
_PART_ELEMENTS = 1 << 19

Values = Callable[[str], Iterable[Tensor]]
"""Yields, in consecutive chunks, the tensor to write under a key."""


def export(
    source: PathLike,
    destination: PathLike,
    dtype: torch.dtype = torch.float32,
    *,
    merge: bool = False,
    base: str | None = None,
    shard_bytes: int = SHARD_BYTES,
    progress: Progress = no_progress,
) -> Location:
    """Write the model of a `ductile train` checkpoint, with its tokenizer, as transformers would save it.

    A model with adapters is written as a PEFT adapter, or with `merge` as a floating-point model: the dequantised base
    plus the adapters. `base` is the folder or Hub name of the base model, if that has moved since training.
    """
    checkpoint, folder = Checkpoint(source), locate(destination)
    check_destination(folder, checkpoint)
    if CONFIG not in checkpoint.manifest.attachments:
        raise InputError(f"{checkpoint.folder} has no {CONFIG} attached, so it is not of a transformers model")
    checkpoint.check_files()
    description, added_stop = for_chats(Description(str(checkpoint.folder), checkpoint.attachments()), checkpoint.extra)
    description = with_padding_token(description)
    files = {name: data for name, data in description.files.items() if name != ADAPTATION}
    origin = Origin.of(description)
    if origin is None and (merge or base):
        raise InputError(f"{checkpoint.folder} has no adapters, so there is nothing to merge and no base")
    # The config is written last, because no loader accepts a folder without it.
    last = PEFT_CONFIG if origin and origin.adaptation.adapters and not merge else CONFIG
    written = (SINGLE, "model-*-of-*.safetensors", INDEX, PEFT_WEIGHTS, *files)
    with Draft(folder, Contents(last, written)) as draft:
        partial = draft.folder
        if origin and last == PEFT_CONFIG:
            base_files = (CONFIG,) if added_stop else (CONFIG, GENERATION_CONFIG)
            files = {name: data for name, data in files.items() if name not in base_files}
            files[PEFT_CONFIG] = _write_adapter(partial, checkpoint, description, origin, base, dtype, progress)
        else:
            model, config = build_model(description, dtype), description.config()
            files.pop(SCORE_HEAD, None)  # The config says the same.
            if origin:
                weights = _merged(checkpoint, description, origin, base)
            else:
                require_same_names(description.origin, checkpoint.manifest.parameters, dict(model.named_parameters()))
                weights = _saved(checkpoint, None)
            files |= _write_model(partial, model, config, weights, dtype, shard_bytes, progress)
        for name in sorted(files, key=lambda name: name == last):
            write_synced(partial / name, files[name])
    return folder


def _saved(checkpoint: Checkpoint, otherwise: Fill | None) -> Fill:
    """Reads a tensor from the checkpoint, or from `otherwise` if the checkpoint does not store it."""

    def fill(name: str, span: Span, out: Tensor) -> None:
        if key := next((key for key in (f"weights/{name}", f"buffers/{name}") if key in checkpoint.stored), None):
            checkpoint.read(key, span, out)
        elif otherwise:
            otherwise(name, span, out)
        else:
            raise InputError(f"{checkpoint.folder} lacks {name}, which the model has")

    return fill


def _rebuild(description: Description, origin: Origin) -> tuple[Any, Plan]:
    module = build_model(description, origin.dtype, origin.random_seed or 0)
    return module, Plan(module, saved=origin.adaptation)


def _merged(checkpoint: Checkpoint, description: Description, origin: Origin, base: str | None) -> Fill:
    module, plan = _rebuild(description, origin)
    manifest = checkpoint.manifest
    for matrix in (matrix for matrix in plan.changed if matrix.tied):
        raise InputError(f"{matrix.name} is tied to another weight, which merging its adapter would change too")
    if manifest.base is None:
        install(module, {matrix: new_parameters(matrix) for matrix in plan.changed})
        require_same_names(description.origin, manifest.parameters, dict(module.named_parameters()))
        return Merged(plan.changed, _saved(checkpoint, None))
    opened = with_weights(
        module, description, base or base_of(origin, checkpoint), origin.dtype, origin.random_seed, plan
    )
    require_same_names(description.origin, manifest.parameters, dict(module.named_parameters()))
    manifest.base.require_identity(base_identity(manifest, module, opened.weights))
    buffers = dict(module.named_buffers(remove_duplicate=False))

    def from_base(name: str, span: Span, out: Tensor) -> None:
        if name in buffers:
            copy_from_whole(buffers[name], span, out)
        else:
            opened.weights(name, span, out)

    return Merged(plan.changed, _saved(checkpoint, from_base))


def _write_adapter(
    folder: Location,
    checkpoint: Checkpoint,
    description: Description,
    origin: Origin,
    base: str | None,
    dtype: torch.dtype,
    progress: Progress,
) -> bytes:
    """Write the adapter's weights, and return the contents of its config file."""
    if origin.random_seed is not None:
        raise InputError("the adapters' base was drawn at random, and is in no folder. Export with --merge")
    if base and (local := Path(base).expanduser()).is_dir():
        base = str(local.absolute())
    elif base:
        find_model(base)
    module, plan = _rebuild(description, origin)
    install(module, {matrix: new_parameters(matrix) for matrix in plan.changed})
    require_same_names(description.origin, checkpoint.manifest.parameters, dict(module.named_parameters()))
    adapters, head = dict(adapters_of(module)), trained_in_full(module)
    for name in (name for name, entry in checkpoint.manifest.parameters.items() if entry.trainable):
        if name not in adapters and name not in head:
            raise InputError(f"{name} was trained and is no adapter, so only a merged export has the whole result")
    targets = peft_targets(plan.changed)
    specs = {spec.name: (spec, target) for target in targets for spec in target.specs(dtype)}

    whole = [Spec(PEFT_PREFIX + name, dtype, tuple(module.get_parameter(name).shape)) for name in head]

    def values(key: str) -> list[Tensor]:
        if key not in specs:
            return [checkpoint.tensor(f"weights/{key.removeprefix(PEFT_PREFIX)}")]
        return [specs[key][1].value(key, lambda name: checkpoint.tensor(f"weights/{name}"))]

    _write_files(folder, {PEFT_WEIGHTS: [*(spec for spec, _ in specs.values()), *whole]}, values, progress)
    return peft_config(targets, base or origin.model, SCORE_MODULE if head else None)


def _write_model(
    folder: Location, model: Any, config: Any, weights: Fill, dtype: torch.dtype, shard_bytes: int, progress: Progress
) -> dict[str, bytes]:
    """Write the model's weights, and return the contents of its config and index files by name."""
    names = {name for name, _ in (*model.named_parameters(), *model.named_buffers(remove_duplicate=False))}
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name in names}
    specs, conversions = on_disk_form(model, tensors)
    cut = _split_into_shards(specs, shard_bytes)
    shards = {f"model-{n + 1:05d}-of-{len(cut):05d}.safetensors" if cut[1:] else SINGLE: s for n, s in enumerate(cut)}
    _write_files(folder, shards, lambda key: _values(weights, model, tensors, conversions[key], key), progress)

    # A multimodal model gets the config of its text part, unless transformers cannot load that config on its own.
    if type(model.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        config = model.config
    config.architectures = [type(model).__name__]
    config.dtype = config.get_text_config().dtype = dtype
    files = {CONFIG: config.to_json_string().encode()}
    if len(shards) > 1:
        weight_map = {spec.name: name for name, shard in shards.items() for spec in shard}
        index = {"metadata": {"total_size": sum(spec.nbytes for spec in specs)}, "weight_map": weight_map}
        files[INDEX] = json.dumps(index, indent=2).encode()
    return files


def _write_files(folder: Location, shards: Mapping[str, Sequence[Spec]], values: Values, progress: Progress) -> None:
    done, total = 0, sum(spec.nbytes for shard in shards.values() for spec in shard)
    for name, shard in shards.items():
        header = plan_header(shard, {"format": "pt"}, checked=False)
        with TensorWriter(folder / name, header) as writer:
            for key, entry in header.entries.items():
                for part in values(key):
                    writer.write(_narrowed(part, entry.spec))
                done += entry.spec.nbytes
                progress(done, total)
            writer.finish()


def _values(
    weights: Fill, model: Any, shells: Mapping[str, Tensor], conversion: Conversion, key: str
) -> Iterator[Tensor]:
    def read(name: str, span: Span) -> Tensor:
        dtype = torch.promote_types(shell.dtype, torch.float32) if (shell := shells[name]).is_floating_point() else None
        weights(name, span, out := torch.empty(len(span), dtype=dtype or shell.dtype, device="cpu"))
        return out

    if conversion.boxes is None:
        whole = {name: read(name, Span.of(Box.whole(shape))).view(shape) for name, shape in conversion.shapes.items()}
        yield revert_weight_conversion(model, whole)[key]
    else:
        (name,), span = conversion.shapes, Span.of(conversion.boxes[key])
        yield from (read(name, span.part(offset, _PART_ELEMENTS)) for offset in range(0, len(span), _PART_ELEMENTS))


def _narrowed(part: Tensor, spec: Spec) -> Tensor:
    narrowed = part.to(spec.dtype)
    if spec.dtype == torch.float16 and (narrowed.isinf() != part.isinf()).any():
        raise InputError(f"{spec.name} has values too large for fp16. Export as bf16 or fp32")
    return narrowed


def _split_into_shards(specs: Sequence[Spec], shard_bytes: int) -> list[list[Spec]]:
    shards: list[list[Spec]] = []
    filled = math.inf
    for spec in specs:
        if filled + spec.nbytes > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(spec)
        filled += spec.nbytes
    return shards
