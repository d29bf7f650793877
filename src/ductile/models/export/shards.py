"""Streaming tensors into safetensors files, with the index that transformers reads."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ductile.checkpoint.reader import Progress
from ductile.errors import InputError
from ductile.files.header import Spec, plan_header
from ductile.files.location import Location
from ductile.files.writer import TensorWriter
from ductile.models.description import INDEX, SINGLE

SHARD_BYTES = 5 * 10**9

Shards = Mapping[str, Sequence[Spec]]
Values = Callable[[str], Iterable[Tensor]]
"""Yields, in consecutive chunks, the tensor to write under a key."""


def into_shards(specs: Sequence[Spec], homes: Mapping[str, str], shard_bytes: int) -> Shards:
    """Put each tensor in the file that `homes` names, or a new one in the last. If a file grows too large, cut anew."""
    shards: dict[str, list[Spec]] = {}
    last = max(homes.values(), default=SINGLE)
    for spec in specs:
        shards.setdefault(homes.get(spec.name, last), []).append(spec)
    if all(sum(spec.nbytes for spec in shard) <= shard_bytes for shard in shards.values()):
        return shards
    cut: list[list[Spec]] = []
    filled = math.inf
    for spec in specs:
        if filled + spec.nbytes > shard_bytes:
            cut.append([])
            filled = 0
        cut[-1].append(spec)
        filled += spec.nbytes
    return {f"model-{n + 1:05d}-of-{len(cut):05d}.safetensors" if cut[1:] else SINGLE: s for n, s in enumerate(cut)}


def index_of(shards: Shards) -> dict[str, bytes]:
    """The index file by its name, if the shards need one."""
    if shards.keys() == {SINGLE}:
        return {}
    weight_map = {spec.name: name for name, shard in shards.items() for spec in shard}
    size = sum(spec.nbytes for shard in shards.values() for spec in shard)
    return {INDEX: json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2).encode()}


def write_shards(folder: Location, shards: Shards, values: Values, progress: Progress) -> None:
    done, total = 0, sum(spec.nbytes for shard in shards.values() for spec in shard)
    for name, shard in shards.items():
        header = plan_header(shard, {"format": "pt"}, checked=False)
        with TensorWriter(new_path(folder, name), header) as writer:
            for key, entry in header.entries.items():
                for part in values(key):
                    writer.write(_narrowed(part, entry.spec))
                done += entry.spec.nbytes
                progress(done, total)
            writer.finish()


def new_path(folder: Location, name: str) -> Location:
    """The path of a file to write, whose folder now exists."""
    if isinstance(path := folder / name, Path):
        path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _narrowed(part: Tensor, spec: Spec) -> Tensor:
    narrowed = part.to(spec.dtype)
    if spec.dtype == torch.float16 and (narrowed.isinf() != part.isinf()).any():
        raise InputError(f"{spec.name} has values too large for fp16. Export as bf16 or fp32")
    return narrowed
