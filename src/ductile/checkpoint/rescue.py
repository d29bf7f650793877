"""A checkpoint that the surviving ranks write without communicating, after other ranks have died.

Every replica holds the same bytes. So each survivor writes its shard file straight to its final name, and whichever
then finds all the files writes the manifest. The rescue runs on its own thread, and takes no lock, because the training
thread might never release it. Instead it checks afterwards whether an optimizer step began in the meantime, and if so
drops what it wrote.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ductile.checkpoint.history import mark_finished, mark_unfinished
from ductile.checkpoint.manifest import MANIFEST, Manifest, shard_name
from ductile.checkpoint.save import describe, write_manifest
from ductile.errors import NonFiniteError, StateError
from ductile.files.durable import Location, exists, names_in, new_file, remove_file, replace_file
from ductile.files.header import CHECKSUMS
from ductile.files.reader import TensorFile
from ductile.files.sink import PARTIAL
from ductile.files.writer import Seal, TensorWriter
from ductile.optim.optimizer import Optimizer
from ductile.parallel.window import Window
from ductile.transport.device import side_stream

_WRITERS = 2  # Each file has this many writers. A hundred would swamp the storage, and a single one might die too.
_STAGGER_SECONDS, _MOST_STAGGERED = 0.1, 20


class _Overtaken(Exception):
    """An optimizer step began while the state was being read."""


class Rescue:
    def __init__(
        self, optimizer: Optimizer, window: Window, attachments: Mapping[str, bytes], *, adapters_only: bool
    ) -> None:
        """Collective, so create it while all ranks are alive."""
        self._optimizer, self._window, self._attachments = optimizer, window, attachments
        self._adapters_only = adapters_only
        if adapters_only:
            optimizer.model.state.hash_base()

    def mark(self) -> int:
        """A number that changes just before the weights or the optimizer's state do."""
        return self._optimizer.updates_begun

    def write(self, folder: Location, mark: int, extra: Mapping[str, Any], before_commit: Callable[[], None]) -> bool:
        """Write this rank's state at `mark`, with an empty window. Returns whether that completed the checkpoint."""
        model = self._optimizer.model
        replica, rank = model.grid.replica_of(model.group.rank), model.grid.rank_in_replica(model.group.rank)
        time.sleep(min(replica, _MOST_STAGGERED) * _STAGGER_SECONDS)
        claims = [folder / f".{shard_name(rank)}.claim-{n}{PARTIAL}" for n in range(_WRITERS)]
        if exists(folder / MANIFEST) or not (claim := next((path for path in claims if not exists(path)), None)):
            return False
        mark_unfinished(folder, self._attachments)
        replace_file(claim, b"")
        # The device's own stream may be waiting for a dead rank. This only copies to the host, because the first launch
        # of a kernel loads it, which waits for all streams.
        with torch.no_grad(), side_stream(model.group.device):
            try:
                state = model, self._optimizer, self._window
                buffers = {
                    name: buffer.cpu() for name, buffer in model.saved_buffers().items() if not self._adapters_only
                }
                manifest, tensors = describe(*state, extra, self._adapters_only, one_replica=True, buffers=buffers)
                self._write_shard(folder / shard_name(rank), manifest, rank, tensors, mark)
            except _Overtaken:
                return False
        if not {*map(shard_name, range(manifest.ranks))} <= {*names_in(folder)}:
            return False
        seals = tuple(_seal_of(folder, manifest, other) for other in range(manifest.ranks))
        before_commit()
        write_manifest(folder, replace(manifest, shards=seals), self._attachments)
        for name in names_in(folder):
            if ".claim-" in name and name.count(PARTIAL) == 1:
                remove_file(folder / name)
        mark_finished(folder)
        return True

    def _write_shard(
        self, path: Location, manifest: Manifest, rank: int, tensors: Mapping[str, Tensor], mark: int
    ) -> None:
        header = manifest.shard_header(rank)
        with new_file(path) as partial, TensorWriter(partial, header) as writer:
            for key in (key for key in header.entries if key != CHECKSUMS):
                tensor = tensors[key].cpu()
                checked = tensor.is_floating_point() and tensor.numel() and not key.startswith("buffers/")
                if checked and not torch.stack(torch.aminmax(tensor)).isfinite().all():
                    raise NonFiniteError(f"{key} holds an infinity or a NaN")
                writer.write(tensor)
            if self.mark() != mark:
                raise _Overtaken
            writer.finish()


def _seal_of(folder: Location, manifest: Manifest, rank: int) -> Seal:
    file = TensorFile(folder / shard_name(rank))
    if file.header.raw != manifest.shard_header(rank).raw:
        raise StateError(f"{file.path} was written by a job of another layout")
    return Seal(file.header.file_bytes, file.digest)
