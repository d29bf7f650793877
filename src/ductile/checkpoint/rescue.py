"""A checkpoint that ranks write without communicating, after other ranks have died.

Every replica holds the same bytes. So each survivor writes its shard file straight to its final name, and whichever
then finds all the files writes the manifest. A rescue reads the state from its own thread, and takes no lock, because
the training thread might never release it. Instead it checks afterwards whether an optimizer step began in the
meantime, and if so drops what it read.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ductile.checkpoint.history import mark_finished, mark_unfinished
from ductile.checkpoint.manifest import Manifest, shard_name
from ductile.checkpoint.save import describe, write_manifest
from ductile.errors import NonFiniteError, StateError
from ductile.files.durable import Location, names_in, new_file, remove_file
from ductile.files.header import CHECKSUMS
from ductile.files.reader import TensorFile
from ductile.files.sink import PARTIAL
from ductile.files.writer import Seal, TensorWriter
from ductile.optim.optimizer import Optimizer
from ductile.parallel.window import Window
from ductile.transport.device import side_stream


@dataclass(frozen=True, eq=False)
class RescuedShard:
    """One rank's part of a checkpoint of a single replica."""

    manifest: Manifest  # still without its files
    rank: int  # within the replica
    tensors: Mapping[str, Tensor]
    attachments: Mapping[str, bytes]

    def write(self, folder: Location, before_rename: Callable[[], None]) -> None:
        """Write the shard file. An exception from `before_rename` cancels that, once all tensors have been read."""
        mark_unfinished(folder, self.attachments)
        header = self.manifest.shard_header(self.rank)
        with new_file(folder / shard_name(self.rank)) as partial, TensorWriter(partial, header) as writer:
            for key in (key for key in header.entries if key != CHECKSUMS):
                tensor = self.tensors[key].cpu()
                checked = tensor.is_floating_point() and tensor.numel() and not key.startswith("buffers/")
                if checked and not torch.stack(torch.aminmax(tensor)).isfinite().all():
                    raise NonFiniteError(f"{key} holds an infinity or a NaN")
                writer.write(tensor)
            before_rename()
            writer.finish()

    def commit(self, folder: Location, before_commit: Callable[[], None]) -> bool:
        """Write the manifest if the folder has every shard file, and return whether it has."""
        ranks = range(self.manifest.ranks)
        if not {*map(shard_name, ranks)} <= {*names_in(folder)}:
            return False
        seals = tuple(self._seal_of(folder, rank) for rank in ranks)
        before_commit()
        write_manifest(folder, replace(self.manifest, shards=seals), self.attachments)
        mark_finished(folder)
        for name in names_in(folder):
            if name.startswith(".shard-") and name.endswith(PARTIAL):  # of a writer that was killed, or is too late
                remove_file(folder / name)
        return True

    def _seal_of(self, folder: Location, rank: int) -> Seal:
        file = TensorFile(folder / shard_name(rank))
        if file.header.raw != self.manifest.shard_header(rank).raw:
            raise StateError(f"{file.path} was written by a job of another layout")
        return Seal(file.header.file_bytes, file.digest)


class Rescue:
    """Reads a rank's weights and optimizer state from another thread than the one that trains."""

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

    @contextmanager
    def reading(self, extra: Mapping[str, Any]) -> Iterator[RescuedShard]:
        """Yield this rank's live state, with an empty window. Inside the block, its tensors can be copied to the host.

        The device's own stream may be waiting for a dead rank, so the copies use another. No kernel may run, because
        the first launch of a kernel loads it, which waits for all streams.
        """
        model = self._optimizer.model
        with torch.no_grad(), side_stream(model.group.device):
            buffers = {name: buffer.cpu() for name, buffer in model.saved_buffers().items() if not self._adapters_only}
            state = model, self._optimizer, self._window
            manifest, tensors = describe(*state, extra, self._adapters_only, one_replica=True, buffers=buffers)
            yield RescuedShard(manifest, model.grid.rank_in_replica(model.group.rank), tensors, self._attachments)
