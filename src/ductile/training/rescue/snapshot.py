"""A copy of a rank's last finished step in an anonymous in-memory file, which another process can inherit.

The file has no name, so the operating system frees it when the last process that has it open ends. It holds the
tensors' bytes, then an index in JSON, and then the index's offset.
"""

import base64
import json
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil
import torch
from torch import Tensor

from ductile.checkpoint.manifest import Manifest
from ductile.checkpoint.rescue import RescuedShard
from ductile.state.schema import DType, from_json, to_json
from ductile.training.rescue.last_step import LastStep

_ALIGNMENT, _OFFSET_BYTES = 64, 8
# For cgroups of version 2 and 1: the mount, the files with the limit and the usage, and a prefix of the statistics.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


@dataclass(frozen=True)
class _Index:
    step: int
    rank: int
    manifest: Manifest
    shard: int
    tensors: dict[str, tuple[int, DType, int]]  # each one's offset, dtype and length
    attachments: dict[str, str]  # in base64
    metrics: str  # as JSON, which may hold infinities


def new_memory_file() -> IO[bytes]:
    return open(os.memfd_create("ductile-snapshot"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def write_snapshot(file: IO[bytes], last: LastStep, require_unchanged: Callable[[], None]) -> None:
    """Copy the step into an empty file. `require_unchanged` is called after each tensor, and may raise."""
    shard, places, end = last.shard, {}, _ALIGNMENT  # An empty file cannot be mapped.
    for key, tensor in shard.tensors.items():
        places[key] = end, tensor.dtype, tensor.numel()
        end += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    file.truncate(end)
    pages = mmap.mmap(file.fileno(), end)
    for key, tensor in shard.tensors.items():
        _view(pages, *places[key]).copy_(tensor)
        require_unchanged()
    attachments = {name: base64.b64encode(data).decode() for name, data in shard.attachments.items()}
    index = _Index(last.step, last.rank, shard.manifest, shard.rank, places, attachments, json.dumps(last.metrics))
    file.seek(end)
    file.write(json.dumps(to_json(index)).encode() + end.to_bytes(_OFFSET_BYTES, "little"))
    file.flush()


def read_snapshot(descriptor: int) -> LastStep:
    """The tensors are views of the file."""
    pages = mmap.mmap(descriptor, 0)
    index = from_json(_Index, json.loads(pages[int.from_bytes(pages[-_OFFSET_BYTES:], "little") : -_OFFSET_BYTES]))
    tensors = {key: _view(pages, *place) for key, place in index.tensors.items()}
    attachments = {name: base64.b64decode(text) for name, text in index.attachments.items()}
    metrics: list[dict[str, Any]] = json.loads(index.metrics)
    return LastStep(index.step, index.rank, RescuedShard(index.manifest, index.shard, tensors, attachments), metrics)


def _view(pages: mmap.mmap, offset: int, dtype: torch.dtype, length: int) -> Tensor:
    if not length:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(pages, dtype=dtype, count=length, offset=offset)


def free_memory() -> int:
    """The bytes that this process can still take on its host, within the limit of its container or its Slurm job."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, own = line.split(":", 2)
            if controller not in _CGROUPS:
                continue
            mount, limit, usage, prefix = _CGROUPS[controller]
            for group in (Path(mount + str(path)) for path in (Path(own), *Path(own).parents)):
                with suppress(OSError, ValueError, KeyError):  # A group without a limit has "max", or no such file.
                    counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                    # The kernel gives back either kind of page cache. A file that was read twice is in the active one.
                    cached = sum(int(counts[f"{prefix}{kind}_file"]) for kind in ("inactive", "active"))
                    yield int((group / limit).read_text()) - int((group / usage).read_text()) + cached
